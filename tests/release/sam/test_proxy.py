"""An agent that serves only HTTP, reached through SAM's A2A proxy."""


def test_the_answer_comes_once_and_the_graph_sees_no_timestamp(gateway):
    chat = gateway.chat("Proxied")
    reply = chat.say("say one two three")

    assert "".join(reply.deltas) + reply.text == "one two three"
    assert "".join(chat.say("recall").deltas) == "You said ['say one two three']"


def test_an_approval_is_asked_for_and_carried_out(gateway, proxied):
    chat = gateway.chat("Proxied")
    asked = chat.say("refund P17")
    assert "P17" in asked.text and "refunded P17" not in proxied.log

    assert "".join(chat.say("yes").deltas) == "Order P17 is refunded."
    assert proxied.log.count("refunded P17") == 1


def test_the_orchestrator_gets_the_answer(gateway):
    reply = gateway.chat("OrchestratorAgent").say("ask Proxied: say four five")

    assert reply.text.count("four five") == 1 and "cannot follow" not in reply.text

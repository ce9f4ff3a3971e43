"""Run these with `pytest`. They need no key, broker or database."""

from agent import open_agent

from solace_agent_mesh_langgraph.testing import AgentClient, File, ScriptedModel, tool_call

SALES = File("sales.csv", "text/csv", b"item,total\nkettle,40\nteapot,25\nkettle,40\n")


def support(model):
    return AgentClient(lambda: open_agent(model))


def repeat(messages):
    """A reply that repeats the tool's result."""
    return messages[-1].text


def test_a_refund_waits_for_approval_even_through_a_restart():
    model = ScriptedModel(tool_call("refund_order", number=7), repeat)
    with support(model) as agent:
        chat = agent.chat()
        assert chat.send("Refund order 7").state == "input-required"
        assert chat.send("How long will that take?").state == "input-required"
        agent.restart()
        assert chat.send("approve").text == "Refunded 40 for order 7."


def test_a_rejected_refund_pays_nothing():
    refund, find = tool_call("refund_order", number=7), tool_call("find_order", number=7)
    with support(ScriptedModel(refund, find, repeat)) as agent:
        chat = agent.chat()
        chat.send("Refund order 7")
        assert "delivered" in chat.send("no").text


def test_a_wish_is_known_in_that_customers_next_chat_and_in_nobody_elses():
    model = ScriptedModel(tool_call("remember", topic="mail", wish="No post"), repeat)
    with support(model) as agent:
        for user in ("ada", "ada", "bob"):
            agent.chat(user).send("Hello")
    *_, adas, bobs = (prompt[0].text for prompt in model.prompts)
    assert "No post" in adas and "No post" not in bobs


def test_a_file_from_an_earlier_message_is_charted():
    model = ScriptedModel("Thanks.", tool_call("chart", labels="item", numbers="total"), "Here.")
    with support(model) as agent:
        chat = agent.chat()
        chat.send("My orders", files=[SALES])
        [chart] = chat.send("Now chart them").files
    assert chart.name == "chart.png" and chart.content.startswith(b"\x89PNG")

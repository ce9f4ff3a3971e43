"""A LangGraph agent as SAM's gateway and orchestrator see it."""

import uuid

import pytest

from tests.release.sam.kit import wait_for

STORY = " ".join(f"word{number}" for number in range(30))


@pytest.fixture(params=["direct", "through the orchestrator"])
def route(request, gateway):
    """A chat, and what to put before a message so that it reaches Clerk."""
    if request.param == "direct":
        return gateway.chat("Clerk"), ""
    return gateway.chat("OrchestratorAgent"), "ask Clerk: "


@pytest.fixture
def order():
    return uuid.uuid4().hex[:8]


def test_the_card_is_listed_with_the_graphs_tools(gateway):
    card = gateway.agents()["Clerk"]

    extensions = {e["uri"].rpartition("/")[2]: e for e in card["capabilities"]["extensions"]}
    assert card["description"] == "Looks up and refunds orders."
    assert extensions["display-name"]["params"] == {"display_name": "Clerk"}
    tools = {tool["name"] for tool in extensions["tools"]["params"]["tools"]}
    assert tools == {"find", "refund", "watch", "lose", "shout"}


def test_an_answer_arrives_whole_and_once(route):
    chat, to_clerk = route
    reply = chat.say(f"{to_clerk}say {STORY}")

    assert (reply.state, reply.text, "".join(reply.deltas)) == ("completed", STORY, STORY)


def test_an_answer_streams(gateway):
    reply = gateway.chat("Clerk").say(f"say {STORY}")

    assert reply.deltas[0] == "word0"
    assert len(reply.deltas) > 1


def test_tools_and_the_status_line_reach_the_user(route):
    chat, to_clerk = route
    reply = chat.say(f"{to_clerk}find A17")

    [start] = [s for s in reply.signals("tool_invocation_start") if s["tool_name"] == "find"]
    [result] = [s for s in reply.signals("tool_result") if s["tool_name"] == "find"]
    assert start["tool_args"] == {"order": "A17"}
    assert start["function_call_id"] == result["function_call_id"]
    assert "Order A17 has shipped." in str(result["result_data"])
    assert "Searching for A17" in reply.status_lines


def test_model_calls_and_tokens_are_counted(gateway):
    reply = gateway.chat("Clerk").say("find A17")

    assert [s["request"]["model"] for s in reply.signals("llm_invocation")] == ["obedient"] * 2
    assert [s["usage"]["input_tokens"] for s in reply.signals("llm_response")] == [7, 7]
    usage = reply.task["metadata"]["token_usage"]
    assert (usage["total_input_tokens"], usage["total_output_tokens"]) == (14, 6)


def test_only_a_clear_yes_approves(route, clerk, order):
    chat, to_clerk = route

    for message in (f"refund {order}", "hmm, what for?"):
        question = chat.say(to_clerk + message)
        assert order in question.text
        assert order in "".join(question.deltas)
        assert f"refunded {order}" not in clerk.log

    assert chat.say(f"{to_clerk}yes").text == f"Order {order} is refunded."
    assert clerk.log.count(f"refunded {order}") == 1


def test_a_no_rejects(route, clerk, order):
    chat, to_clerk = route
    chat.say(f"{to_clerk}refund {order}")

    assert "rejected" in chat.say(f"{to_clerk}no").text
    assert f"refunded {order}" not in clerk.log


def test_a_cancel_stops_the_tool_and_the_chat_goes_on(route, clerk, order):
    chat, to_clerk = route
    reply = chat.start(f"{to_clerk}watch {order}")
    reply.wait(until=lambda reply: f"Watching {order}" in reply.status_lines)

    assert reply.cancel().state == "canceled"
    wait_for(lambda: f"stopped watching {order}" in clerk.log, "the tool to stop")
    assert chat.say(f"{to_clerk}say still here").text == "still here"


def test_a_failure_says_so_and_keeps_its_details_in_the_log(route, clerk):
    chat, to_clerk = route
    reply = chat.say(f"{to_clerk}lose A17")

    # SAM shows a calling agent only the text, and that agent's own task completes.
    assert reply.state == ("completed" if to_clerk else "failed")
    assert "failed" in reply.text
    assert "hunter2" not in str([reply.task, reply.parts])
    assert "hunter2" in clerk.log
    assert chat.say(f"{to_clerk}say still here").text == "still here"


def test_a_chat_is_remembered_until_it_is_deleted(gateway):
    chat = gateway.chat("Clerk")
    chat.say("say my secret")
    assert chat.say("recall").text == "You said ['say my secret']"

    deleted = chat.id
    chat.delete()

    def forgotten(answer):
        return answer.startswith("You said") and "secret" not in answer

    wait_for(lambda: forgotten(chat.say("recall").text), "the history to go")
    assert chat.id == deleted


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Il dit « bonjour » et part", "Il dit « bonjour » et part"),
        ("an open « never closes", "an open \u2039\u2039 never closes"),
        ("no embed: «math:1 + 1» here", "no embed: «\u2060math:1 + 1» here"),
    ],
)
def test_guillemets_lose_no_text(gateway, text, shown):
    reply = gateway.chat("Clerk").say(f"say {text}")

    assert (reply.text, "".join(reply.deltas)) == (shown, shown)

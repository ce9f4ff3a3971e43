"""However a model stops, the user is told the truth, and no broken tool call runs."""

from typing import TypedDict

import pytest
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import AIMessage

from solace_agent_mesh_langgraph.graph.models.replies import ending_of
from tests.runtime.graph.models.providers import (
    Reply,
    anthropic_message,
    response,
    response_message,
)
from tests.support.deployment import Deployment, chain, say

APIS = ["chat", "responses", "anthropic", "bedrock"]
DOSE = "The dose is 2"


def first_then(first, then):
    replies = iter([first, then])
    return lambda body: next(replies)


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stop", ["done", "cut", "filtered"])
async def test_an_answer_that_broke_off_says_so(chat, provider, api, stop, streams):
    provider.script, chat.streams = lambda _: Reply(DOSE, stop), streams
    await chat.start(api)
    text = (await chat.ask("Dose?")).content.text
    assert text.startswith(DOSE) and ("is incomplete" in text) == (stop != "done")
    assert chat.heard == (text if streams else "")


async def test_a_cut_reply_is_marked_also_where_a_node_has_copied_it(provider):
    provider.script = lambda body: Reply(body["messages"][-1]["content"], "cut")
    model = provider.client("chat")

    def answer(state):
        model.invoke("is")  # a label of one token, which is no part of the answer
        return say(f"Doctor: {model.invoke(DOSE).text}" if "cut" in str(state) else DOSE)

    deployment = await Deployment.of(chain(answer))
    assert (await deployment.ask("whole")).content.text == DOSE
    assert "token limit" in (await deployment.ask("cut")).content.text


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize(("api", "stop"), [*((api, "cut") for api in APIS), ("chat", "done")])
async def test_a_tool_call_that_was_cut_off_never_runs(chat, provider, api, stop, streams):
    """Some servers that are like OpenAI's report no cut."""
    provider.script = first_then(Reply("Sending.", stop, '{"text": "Transfer 1'), Reply("fine"))
    chat.streams = streams
    await chat.start(api)
    failed, following = await chat.ask("Pay"), await chat.ask("Hello")
    assert (failed.state, chat.sent, following.content.text) == ("failed", [], "fine")
    assert "not run" in failed.content.text and "Transfer 1" not in str(provider.requests[1])


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("stop", "reason"), [("done", "empty"), ("cut", "token limit")])
async def test_an_empty_reply_fails_with_its_reason_and_leaves_a_note(
    chat, provider, api, stop, reason
):
    provider.script = first_then(Reply("", stop), Reply("fine"))
    await chat.start(api)
    failed, _ = await chat.ask("Hush"), await chat.ask("Hello")
    assert failed.state == "failed" and reason in failed.content.text
    assert "The model gave no reply" in str(provider.requests[1])


async def test_a_preamble_is_no_success_but_is_not_lost(chat, provider, caplog):
    provider.script = first_then(Reply("I am sending it.", call="{}"), Reply(""))
    await chat.start()
    failed = await chat.ask("Send")
    assert failed.state == "failed" and failed.content.text.endswith("I am sending it.")
    assert failed.usage["gpt"].problems == ("empty",) and "ended badly: empty" in caplog.text


class Essay(TypedDict):
    topic: str
    outline: str
    essay: str


@pytest.mark.parametrize(
    ("last", "state", "told"),
    [(Reply("", "filtered"), "failed", "blocked"), (Reply(DOSE, "cut"), "completed", "cut off")],
)
async def test_a_graph_with_no_messages_tells_how_its_model_ended(provider, last, state, told):
    provider.script, model = first_then(Reply("An outline"), last), provider.client("chat")
    plan = ("plan", lambda _: {"outline": model.invoke("Plan").text})
    write = ("write", lambda _: {"essay": model.invoke("Write").text.upper()})
    reply = await (await Deployment.of(chain(plan, write, state=Essay))).ask("cats")
    assert reply.state == state and told in reply.content.text


WORDS = "I cannot help with locks."
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("responses", response(response_message({"type": "refusal", "refusal": WORDS}))),
        ("chat", {"choices": [{"message": {"role": "assistant", "refusal": WORDS}}]}),
    ],
)
async def test_a_refusals_words_reach_the_user(chat, provider, api, body):
    provider.script, chat.streams = first_then(body, Reply("fine")), False
    await chat.start(api)
    refused, _ = await chat.ask("Pick this lock"), await chat.ask("Hello")
    assert refused.state == "failed" and WORDS in refused.content.text
    assert "Pick this lock" not in str(provider.requests[1])


async def test_a_search_that_the_provider_has_paused_is_no_answer(provider):
    blocks = [{"type": "text", "text": "I will search."}, SEARCH]
    provider.script = lambda body: anthropic_message(blocks, "pause_turn", body.get("stream"))
    model = provider.client("anthropic")
    graph = chain(("answer", lambda state: {"messages": [model.invoke(state["messages"])]}))
    assert (await (await Deployment.of(graph)).ask("Oslo?")).state == "failed"


@pytest.mark.parametrize(
    ("metadata", "ending"),
    [
        ({"finish_reason": "STOP", "prompt_feedback": {"block_reason": None}}, None),
        ({"finish_reason": "MAX_TOKENS"}, "cut"),
        ({"finish_reason": "SAFETY"}, "filtered"),
        ({"finish_reason": "RECITATION"}, "filtered"),
        ({"prompt_feedback": {"block_reason": "OTHER"}}, "filtered"),
        ({"finish_reason": "MALFORMED_FUNCTION_CALL"}, "malformed"),
        ({"finish_reason": "lengthlength"}, "cut"),  # from a server that sends it in two chunks
        ({"done_reason": "length"}, "cut"),
    ],
)
def test_the_endings_of_gemini_and_others(metadata, ending):
    assert ending_of(AIMessage("text", response_metadata=metadata)) == ending


@pytest.mark.parametrize("streams", [True, False])
async def test_blocks_stay_apart_and_sources_become_links(chat, provider, streams):
    source = {"type": "web_search_result_location", "url": "https://example.org/a (b)"}
    source |= {"title": "Oslo [map]", "cited_text": "x", "encrypted_index": "i"}
    blocks = [
        {"type": "text", "text": "I will search"},
        SEARCH,
        {"type": "text", "text": "Oslo has "},
        {"type": "text", "text": "700,000 people", "citations": [source]},
        {"type": "text", "text": "."},
    ]
    provider.script = lambda body: anthropic_message(blocks, "end_turn", body.get("stream"))
    chat.streams = streams
    await chat.start("anthropic")
    text = (await chat.ask("Oslo?")).content.text
    assert text == (
        "I will search\n\nOslo has 700,000 people.\n\n"
        "Sources:\n- [Oslo \\[map\\]](https://example.org/a%20%28b%29)"
    )
    assert chat.heard == (text if streams else "")


async def test_commentary_is_not_part_of_the_answer(chat, provider):
    said = [("Looking.", "commentary"), ("Noon.", "final_answer")]
    parts = [
        ({"type": "output_text", "text": text, "annotations": []}, phase) for text, phase in said
    ]
    provider.script = lambda _: response(*(response_message(p, phase=phase) for p, phase in parts))
    await chat.start("responses")
    assert (await chat.ask("When?")).content.text == "Noon."


@pytest.mark.parametrize("is_guarded", [False, True])
async def test_a_calling_agent_gets_all_that_the_model_said(chat, provider, is_guarded):
    @wrap_model_call
    async def own(request, handler):
        return await handler(request)

    provider.script = first_then(Reply("Sales rose.", call="{}"), Reply("All done."))
    chat.streams = False
    await chat.start(middleware=[own] * is_guarded)
    reply = await chat.ask("Report", delegator="Orchestrator", parent_task_id="p")
    assert reply.content.text == "Sales rose.\n\nAll done."

"""A chat outlives a turn that its model fails, and the user learns whether to try again."""

import base64
from typing import Annotated, TypedDict

import pytest
from langchain.agents.middleware import ModelRetryMiddleware
from langchain_core.messages import AIMessage
from langgraph.graph import add_messages

from solace_agent_mesh_langgraph.mesh.display import token_usage
from solace_agent_mesh_langgraph.storage import codec
from solace_agent_mesh_langgraph.tasks import Content, File
from tests.runtime.graph.models.providers import Refusal, Reply
from tests.support.deployment import Deployment, chain

TOO_LONG = Refusal(400, "This model's maximum context length is 5000 tokens.")


@pytest.mark.parametrize("api", ["chat", "anthropic", "bedrock"])
@pytest.mark.parametrize(
    ("status", "advice"),
    [
        (429, "Try again in a minute"),
        (401, "Trying again will not help"),
        (404, "does not have the model"),
        (503, "Try again in a while"),
    ],
)
async def test_the_user_is_told_the_kind_of_error_and_loses_nothing(
    chat, provider, api, status, advice
):
    provider.script = lambda _: Refusal(status, "No, with sk-hunter2.")
    await chat.start(api)
    failed = await chat.ask(Content("Sum it", files=[File("a.txt", "text/plain", b"one two")]))
    assert advice in failed.content.text and "hunter2" not in failed.content.text
    provider.script = lambda _: Reply("fine")
    await chat.ask("Try again")
    assert "one two" in str(provider.requests[-1])


async def test_an_error_of_a_tool_is_not_blamed_on_the_model():
    def fetch(state):
        raise ConnectionError("rate limit: status 429")

    failed = await (await Deployment.of(chain(fetch), show_errors=False)).ask("Go")
    assert "an error of its own" in failed.content.text


def with_window(body):
    last = body["messages"][-1]["content"]
    if len(str(body["messages"])) > 10_000:
        return TOO_LONG
    if "FLAGGED" in str(body):
        return Refusal(400, "Filtered by the content management policy.")
    return Reply(call="{}") if last == "fetch" else Reply("fine")


@pytest.mark.parametrize("bad", ["fetch", "word " * 3000, "FLAGGED"])
async def test_what_a_failed_turn_added_does_not_fail_the_next(chat, provider, bad):
    provider.script, chat.result = with_window, "row " * 3000
    await chat.start()
    _, failed, following = [await chat.ask(text) for text in ("I am Ada", bad, "Hello")]
    assert failed.state == "failed" and "left out of this chat" in failed.content.text
    assert following.content.text == "fine"
    history = str(provider.requests[-1]["messages"])
    assert "I am Ada" in history and "was left out" in history


class Notes(TypedDict):
    question: str
    history: Annotated[list, add_messages]
    answer: str


@pytest.mark.parametrize("bad", ["FLAGGED", "word " * 3000])
@pytest.mark.parametrize("has_messages", [True, False])
async def test_only_the_failed_turn_is_repaired_whatever_its_nodes_added(
    provider, bad, has_messages
):
    provider.script, model = with_window, provider.client("chat")

    def look(state):
        return {"messages": [AIMessage("Let me look."), ("system", state["messages"][-1].text)]}

    def respond(state):
        return {"messages": [AIMessage(model.invoke(state["messages"]).text)]}

    nodes = [
        ("note", lambda state: {"history": [("user", state["question"])]}),
        ("reply", lambda state: {"answer": model.invoke(state["history"]).text}),
    ]
    graph = chain(look, respond) if has_messages else chain(*nodes, state=Notes)
    deployment = await Deployment.of(graph)
    replies = [await deployment.ask(text) for text in ("I am Ada", bad, "Hello")]
    assert [reply.state for reply in replies] == ["completed", "failed", "completed"]
    assert "I am Ada" in str(provider.requests[-1])


async def test_a_chat_that_has_outgrown_the_model_says_so_and_keeps_its_history(chat, provider):
    provider.script = with_window
    await chat.start()
    replies = [await chat.ask(f"{number} " * 500) for number in range(11)]
    assert replies[-1].content.text.endswith("Please start a new one.")
    assert "left out" not in str(provider.requests[-1])


async def test_a_returned_file_does_not_go_back_to_the_model(provider):
    model = provider.client("chat")
    png = {"type": "image", "mime_type": "image/png", "base64": base64.b64encode(b"png").decode()}

    def respond(state):
        drawn = AIMessage([{"type": "text", "text": "Here."}, png])
        return {"messages": [model.invoke(state["messages"]) if state["messages"][1:] else drawn]}

    deployment = await Deployment.of(chain(respond))
    assert (await deployment.ask("Chart")).content.files[0].content == b"png"
    await deployment.ask("Thanks")
    assert provider.requests[0]["messages"][1]["content"] == "Here.\n\n[Files sent: image.png]"


@pytest.mark.parametrize("retries", [[], [ModelRetryMiddleware(initial_delay=0)]])
@pytest.mark.parametrize(
    ("limit", "name"),
    [({"max_model_calls": 5}, "SAM_MAX_MODEL_CALLS"), ({"max_tokens": 45}, "SAM_MAX_TOKENS")],
)
async def test_a_loop_ends_at_its_limit_and_the_chat_goes_on(chat, provider, limit, name, retries):
    provider.script = lambda _: Reply(call="{}")
    await chat.start(middleware=retries, **limit)
    failed = await chat.ask("Go")
    assert failed.state == "failed" and name in failed.content.text
    assert len(provider.requests) == 5 and failed.usage["gpt"].input_tokens == 35
    provider.script = lambda _: Reply("fine")
    assert (await chat.ask("Hello")).content.text == "fine"


async def test_sams_context_meter_gets_the_last_call_and_the_models_window(chat, provider):
    provider.script = lambda body: Reply("Done.") if body["messages"][1:] else Reply(call="{}")
    model = provider.client("chat", profile={"max_input_tokens": 9000})
    await chat.start(model=model.model_copy(update={"model_name": "small"}))
    outcome = codec.decode_outcome(codec.encode_outcome(await chat.ask("Go")))
    usage = token_usage(outcome.usage)
    assert (usage["total_input_tokens"], usage["last_input_tokens"]) == (14, 7)
    assert usage["by_model"]["small"]["max_input_tokens"] == 9000


async def test_a_model_that_reports_no_usage_is_named_once(chat, provider, caplog):
    piece = {"index": 0, "delta": {"role": "assistant", "content": "hi"}, "finish_reason": "stop"}
    provider.script = lambda body: [{"choices": [piece]}]
    await chat.start(model=provider.client("chat").model_copy(update={"model_name": "uncounted"}))
    for _ in range(2):
        assert (await chat.ask("hi")).state == "completed"
    assert caplog.text.count("'uncounted' reports no usage") == 1

"""Every turn ends, and a bad one spoils nothing."""

import asyncio
import operator
from dataclasses import replace
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import interrupt
from pydantic import BaseModel

from solace_agent_mesh_langgraph import jsontext
from solace_agent_mesh_langgraph.engine.turn import active_turn
from solace_agent_mesh_langgraph.errors import TaskError
from solace_agent_mesh_langgraph.tasks import Content, File
from tests.support.deployment import Deployment, Listener, chain, request, say


def fine(state):
    return say("fine")


@pytest.mark.parametrize(
    "error",
    [
        BaseException,
        GeneratorExit,
        pytest.param(asyncio.CancelledError, marks=pytest.mark.newer_langgraph),
    ],
)
async def test_any_exception_from_a_node_fails_only_its_turn(storage, error):
    async def node(state):
        if state["messages"][-1].text == "raise":
            raise error
        return say("fine")

    deployment = await Deployment.of(chain(node), storage)
    assert (await deployment.ask("raise")).state == "failed"
    assert (await deployment.ask("hello")).content.text == "fine"


class Checked(BaseModel):
    messages: Annotated[list, add_messages] = []
    notes: Annotated[list, operator.add] = []
    count: int = 0


@pytest.mark.parametrize(
    "writes",
    [[{"notes": "text"}], [{"messages": [42]}], [{"count": "many"}], [{"count": 1}, {"count": 2}]],
)
async def test_a_write_that_the_state_refuses_fails_only_its_turn(storage, writes):
    graph = StateGraph(Checked).add_node("count", lambda state: say(str(len(state.messages))))
    for name, write in zip("ab", writes, strict=False):
        graph.add_node(name, lambda s, write=write: write if s.messages[-1].text == "bad" else {})
        graph.add_edge(START, name).add_edge(name, "count")
    deployment = await Deployment.of(graph, storage)
    assert (await deployment.ask("hello")).content.text == "1"
    assert (await deployment.ask("bad")).state == "failed"
    assert int((await deployment.ask("hello")).content.text) >= 3


async def test_a_question_that_cannot_be_stored_is_failed_and_never_answered(storage):
    class Unstorable(Listener):
        async def prepare(self, outcome):
            data = [object()] if outcome.questions else []
            return replace(outcome, content=replace(outcome.content, data=data))

    deployment = await Deployment.of(chain(("ask", lambda _: say(interrupt("Sure?")))), storage)
    failed = await deployment.ask("go", Unstorable())
    assert failed.state == "failed" and "cannot be stored" in failed.content.text
    assert (await deployment.ask("yes")).content.text == "Sure?"


@pytest.mark.parametrize("failures", [1, 2])
async def test_a_reply_that_cannot_be_sent_still_settles_its_message(failures):
    class Breaking(Listener):
        tries = 0

        async def deliver(self, outcome, *, repeated):
            self.tries += 1
            if self.tries <= failures:
                raise RuntimeError("cannot encode")
            self.delivered = outcome

    channel = Breaking()
    notice = await (await Deployment.of(chain(fine))).ask("hi", channel)
    assert channel.answered
    assert notice is None if failures == 2 else "could not send" in notice.content.text


async def test_no_failure_holds_the_words_that_sams_web_ui_hides():
    def node(state):
        raise TaskError("The peer's Task Failed.")

    text = (await (await Deployment.of(chain(node))).ask("hi")).content.text
    assert text == "The agent failed. The peer's Task has Failed."


class Appended(TypedDict):
    messages: Annotated[list, operator.add]


class Replaced(TypedDict):
    messages: list


class Dicts(TypedDict):
    messages: Annotated[list[dict], operator.add]


@pytest.mark.parametrize("state", [MessagesState, Appended, Replaced, Dicts])
@pytest.mark.parametrize(
    "file", [File("a.png", "image/png", b"SECRET"), File("a.txt", "text/plain", b"SECRET")]
)
async def test_a_refused_upload_is_left_out_of_later_turns(state, file):
    def model(state):
        history = str(state["messages"])
        if "SECRET" in history or "U0VDUkVU" in history:
            raise ValueError("400")
        return say(f"{len(state['messages'])} {'what is this?' in history} {'removed' in history}")

    deployment = await Deployment.of(chain(model, state=state))
    assert (await deployment.ask(Content("what is this?", files=[file]))).state == "failed"
    assert (await deployment.ask("aside", delegator="Orchestrator")).content.text == "2 True True"
    assert (await deployment.ask("never mind")).content.text == "2 True True"
    assert (await deployment.ask("and now?")).state == "completed"


@pytest.mark.parametrize("failures", [1, 2])
async def test_an_upload_that_got_past_a_tool_call_is_left_out_at_the_second_failure(failures):
    def search(state):
        call = {"name": "search", "args": {}, "id": str(len(state["messages"]))}
        result = ToolMessage("found", tool_call_id=call["id"])
        return {"messages": [AIMessage("", tool_calls=[call]), result]}

    def model(state):
        if len(state["messages"]) <= 3 * failures:
            raise ValueError("400")
        return say(str("SECRET" in str(state["messages"])))

    deployment = await Deployment.of(chain(search, model))
    upload = Content("what is this?", files=[File("a.txt", "text/plain", b"SECRET")])
    replies = [await deployment.ask(each) for each in (upload, "again", "again")]
    assert replies[failures].content.text == str(failures == 1)


async def on_its_last_attempt(storage, text):
    """A request whose only earlier attempt died with its process."""
    sent = request(text, context=text)
    lease = await storage.claim(sent)
    await storage.database.execute("UPDATE turns SET attempts = 2 WHERE turn = ?", sent.turn_id)
    await lease.release()
    return sent


async def test_a_last_attempt_runs_with_nothing_beside_it():
    running, company = set(), {}

    async def node(state):
        running.add(name := state["messages"][-1].text)
        await asyncio.sleep(0.05)
        company[name] = running - {name}
        running.remove(name)
        return say("done")

    deployment = await Deployment.of(chain(node), max_attempts=2)
    last = [await on_its_last_attempt(deployment.storage, name) for name in ("last 1", "last 2")]
    sent = [request("before", "1"), *last, request("after 1", "2"), request("after 2", "3")]
    await asyncio.wait([deployment.send(each).finished for each in sent])
    assert list(company)[:3] == ["before", "last 1", "last 2"]
    assert company["last 1"] == company["last 2"] == set()
    assert company["after 1"] or company["after 2"]


async def test_a_call_from_a_last_attempt_gets_through_even_on_its_own_last_attempt():
    class Deeper(Listener):
        call_depth = 1

    async def node(state):
        if state["messages"][-1].text == "child":
            return say("from the child")
        async with active_turn.get().waiting_for_peer():
            return say((await deployment.ask(child, Deeper())).content.text)

    deployment = await Deployment.of(chain(node), max_attempts=2, max_concurrent=1)
    parent, child = [await on_its_last_attempt(deployment.storage, n) for n in ("parent", "child")]
    assert (await deployment.ask(parent)).content.text == "from the child"


def test_infinity_is_neither_read_nor_written():
    class Result(BaseModel):
        ratio: float = float("inf")

    with pytest.raises(jsontext.BeyondLimit, match="1e999"):
        jsontext.parse('{"n": [-1e999]}')
    assert jsontext.jsonable([Result(), float("nan")]) == [{"ratio": None}, None]

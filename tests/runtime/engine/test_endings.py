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
from solace_agent_mesh_langgraph.engine import admission
from solace_agent_mesh_langgraph.engine.turn import active_turn
from solace_agent_mesh_langgraph.errors import TaskError
from solace_agent_mesh_langgraph.tasks import Content, File, Requester
from tests.support.deployment import Deployment, Listener, OwnSaver, chain, request, say
from tests.support.exchange import until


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


async def after_two_crashes(storage, text):
    """A request whose two earlier attempts died with their process."""
    sent = request(text, context=text)
    lease = await storage.claim(sent)
    table = "sam_turns" if storage.shared else "turns"
    run = storage.database.run if storage.shared else storage.database.execute
    await run(f"UPDATE {table} SET attempts = 3 WHERE turn LIKE '%{sent.turn_id}'")
    await lease.release()
    return sent


class Gated:
    """Each turn runs until its text is in `opened`."""

    def __init__(self):
        self.running, self.opened, self.company = set(), {"quick"}, {}

    async def node(self, state):
        self.company[name := state["messages"][-1].text] = set(self.running)
        self.running.add(name)
        await until(lambda: name in self.opened)
        self.running.remove(name)
        return say("done")


@pytest.mark.parametrize(("max_attempts", "head_start"), [(3, 0), (5, 600)])
async def test_suspects_run_one_at_a_time_and_hold_up_no_other_turn(
    storage, max_attempts, head_start, monkeypatch
):
    """On their last attempts they do so however long each takes."""
    monkeypatch.setattr(admission, "HEAD_START_SECONDS", head_start)
    gated = Gated()
    deployment = await Deployment.of(chain(gated.node), storage, max_attempts=max_attempts)
    first, second, third = [await after_two_crashes(storage, name) for name in "abc"]
    turns = [deployment.send("slow", context="1"), deployment.send(first)]
    await until(lambda: gated.running == {"slow", "a"})
    turns.append(deployment.service.submit(second, Listener(), redelivered=True))
    turns.append(deployment.send("quick", context="c"))  # which has to finish `third` first
    await until(lambda: deployment.engine.admission.suspects.waiting == 2)
    assert (await deployment.ask("quick", context="2")).state == "completed"
    assert [(await storage.turns(each.task_id))[0].attempts for each in (second, third)] == [2, 2]
    gated.opened |= {*"abc"}
    await asyncio.wait([turn.finished for turn in turns[1:]])
    assert all(gated.company[name].isdisjoint("abc") for name in "abc")
    gated.opened.add("slow")
    await turns[0].finished


async def test_a_suspect_that_runs_on_lets_the_next_one_start(storage, monkeypatch):
    monkeypatch.setattr(admission, "HEAD_START_SECONDS", 0.05)
    gated = Gated()
    deployment = await Deployment.of(chain(gated.node), storage)
    slow = deployment.send(await after_two_crashes(storage, "slow"))
    await until(lambda: gated.running)
    assert (await deployment.ask(await after_two_crashes(storage, "quick"))).state == "completed"
    gated.opened.add("slow")
    await slow.finished


async def test_a_waiting_suspect_can_be_canceled(storage, monkeypatch):
    monkeypatch.setattr(admission, "HEAD_START_SECONDS", 600)
    gated = Gated()
    deployment = await Deployment.of(chain(gated.node), storage)
    running = deployment.send(await after_two_crashes(storage, "a"))
    await until(lambda: gated.running)
    sent = await after_two_crashes(storage, "b")
    waiting = deployment.service.submit(sent, Listener(), redelivered=True)
    await until(lambda: deployment.engine.admission.suspects.waiting)
    await deployment.service.cancel(sent.task_id, Requester("test", "ada"))
    await waiting.finished
    assert waiting.outcome.state == "canceled" and gated.running == {"a"}
    gated.opened.add("a")
    await running.finished


@pytest.mark.parametrize("owner", [Requester("test", "ada"), Requester("test", None)])
@pytest.mark.parametrize("other", ["cancels", "sends", "is running"])
async def test_another_user_with_the_same_task_id_does_not_undo_a_cancel(owner, other):
    gated = Gated()
    deployment, queued = await Deployment.of(chain(gated.node)), request("quick")
    service, theirs = deployment.service, replace(queued, user_id="eve", origin="elsewhere")
    if other == "is running":
        running = deployment.send(theirs)
    await service.cancel(queued.task_id, owner, may_be_queued=True)
    if other == "cancels":
        await service.cancel(queued.task_id, Requester("test", "eve"), may_be_queued=True)
    else:
        await (running := running if other == "is running" else deployment.send(theirs)).finished
        assert running.outcome.state == "completed"
    await (turn := deployment.send(queued)).finished
    assert turn.outcome.state == "canceled"


async def test_a_call_from_a_last_attempt_gets_through_even_on_its_own_last_attempt():
    class Deeper(Listener):
        call_depth = 1

    async def node(state):
        if state["messages"][-1].text == "child":
            return say("from the child")
        async with active_turn.get().ticket.waiting_for_peer():
            return say((await deployment.ask(child, Deeper())).content.text)

    deployment = await Deployment.of(chain(node), max_attempts=3, max_concurrent=1)
    parent, child = [await after_two_crashes(deployment.storage, n) for n in ("parent", "child")]
    assert (await deployment.ask(parent)).content.text == "from the child"


async def test_an_outage_while_a_branch_is_deleted_does_not_keep_the_caller_waiting():
    is_back, replies = asyncio.Event(), []

    class Stalling(OwnSaver):
        async def adelete_thread(self, thread_id):
            deployment.storage.ready = False
            await is_back.wait()

    class Caller(Listener):
        resumable = False

        async def deliver(self, outcome, *, repeated):
            replies.append(outcome.content.text)

    deployment = await Deployment.of(chain(fine).compile(Stalling()), task_timeout=1)
    watching = asyncio.create_task(deployment.engine._watch_database())
    turn = deployment.send("hello", Caller(), delegator="peer")
    try:
        await until(lambda: replies)
    finally:
        watching.cancel()
        is_back.set()
        await turn.finished
    assert replies == ["fine"]


def test_infinity_is_neither_read_nor_written():
    class Result(BaseModel):
        ratio: float = float("inf")

    with pytest.raises(jsontext.BeyondLimit, match="1e999"):
        jsontext.parse('{"n": [-1e999]}')
    assert jsontext.jsonable([Result(), float("nan")]) == [{"ratio": None}, None]

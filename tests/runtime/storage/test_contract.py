"""What every store promises about turns and leases."""

import asyncio
from dataclasses import replace

import pytest

from solace_agent_mesh_langgraph.errors import TaskError
from solace_agent_mesh_langgraph.storage.contract import PAGE_BYTES, LeaseLost
from solace_agent_mesh_langgraph.tasks import (
    Content,
    File,
    Outcome,
    PeerContext,
    PushConfig,
    Question,
    TurnRecord,
    Usage,
)
from tests.runtime.storage.tools import config, outcome, request, saved, until, write

AWKWARD_TEXT = "nul\0 lone\ud800 pair\ud83d\ude00 😀 '; -- %s $1 \\ /"
AWKWARD_DATA = [
    {"z": 1, "a": 1.0, "$": -0.0, 3: None, (1, 2): True},
    [float("nan"), float("inf"), -float("inf"), 2**64, -(10**400), 1e308, b"\0\xff", ("t",)],
    AWKWARD_TEXT,
]


async def test_a_repeat_of_a_finished_request_gets_its_outcome(store):
    message, ending = request(), outcome()
    lease = await store.claim(message)
    assert lease.turn == TurnRecord(message, None, 1)
    await lease.finish(ending)
    assert await store.claim(message) == TurnRecord(message, ending, 1)
    assert not lease.stopped.done()


async def test_a_task_counts_as_paused_until_its_answer_comes(store):
    for context, state in [("a", "input-required"), ("b", "input-required"), ("c", "completed")]:
        await (await store.claim(request(context))).finish(outcome(state))
    assert await store.count_paused() == 2
    await store.accept(request("a"))
    assert await store.count_paused() == 1


async def test_a_thread_has_one_holder_and_others_run_beside_it(store):
    first = await store.claim(request())
    second = request()
    assert await store.claim(second) is None
    assert await store.claim(first.turn.request) is None
    others = [request("other"), request(user_id="bob"), request(branch="b")]
    leases = [first, *[await store.claim(other) for other in others]]
    assert len({lease.thread_id for lease in leases}) == 4
    await first.finish(outcome())
    assert (await store.claim(second)).turn.request == second


async def test_thread_ids_are_readable_and_scoped(either_url, open_store):
    store = await open_store(either_url, "My Agent", "/acme/prod/")
    assert (await store.claim(request())).thread_id == "acme%2Fprod/My%20Agent/ann/chat"


async def test_a_released_turn_goes_first_and_its_attempt_is_not_counted(store):
    earlier, later = request(), request()
    await (await store.claim(earlier)).release()
    assert await store.abandoned(10) == [earlier]
    assert not await store.settle(earlier, outcome("canceled"))
    lease = await store.claim(later)
    assert lease.turn == TurnRecord(earlier, None, 1)
    assert await store.abandoned(10) == []
    await lease.finish(outcome())
    assert (await store.claim(later)).turn == TurnRecord(later, None, 1)


async def test_abandoned_turns_come_oldest_first(store):
    messages = [request(f"chat {n}") for n in range(3)]
    for message in messages:
        await (await store.claim(message)).release()
    await store.accept(request("accepted"))
    assert await store.abandoned(10) == messages
    assert await store.abandoned(2) == messages[:2]
    assert await store.abandoned(10, max_bytes=1) == messages[:1]


@pytest.mark.parametrize("ending", ["finish", "release"])
async def test_an_ended_lease_can_write_no_more(store, ending):
    lease = await store.claim(request())
    saver, keys = lease.checkpointer, await write(lease)
    await (lease.finish(outcome()) if ending == "finish" else lease.release())
    successor = await store.claim(request())
    for stale in (
        write(lease),
        saver.aput_writes(keys, [("log", 1)], "task"),
        saver.adelete_thread(lease.thread_id),
        lease.finish(outcome()),
    ):
        with pytest.raises(LeaseLost):
            await stale
    await lease.release()
    await successor.finish(outcome())


async def test_a_recorded_request_keeps_its_form(store):
    first = request(branch="one")
    again = replace(first, branch="two", content=Content("changed"))
    await store.accept(first)
    await store.accept(again)
    lease = await store.claim(again)
    assert lease.turn.request == first
    assert lease.thread_id.endswith("/ann/chat/one")


async def test_settle_ends_only_a_turn_that_never_ran(store):
    running, waiting, new = request(), request(), request()
    await store.claim(running)
    await store.claim(waiting)
    ending = outcome("canceled")
    assert not await store.settle(running, ending)
    for message in (waiting, new):
        assert await store.settle(message, ending)
        assert not await store.settle(message, ending)
        assert await store.claim(message) == TurnRecord(message, ending, 0)


async def test_cancel_reaches_the_holder_or_the_next_claim(store):
    lease, waiting = await store.claim(request()), request()
    await store.accept(waiting)
    await store.cancel(TurnRecord(waiting))
    assert not lease.stopped.done()
    await store.cancel(lease.turn)
    assert lease.stopped.result() == "canceled"
    await lease.finish(outcome("canceled"))
    assert (await store.claim(waiting)).stopped.result() == "canceled"


async def test_a_thread_is_paused_until_its_next_turn_finishes(store):
    main, branch = request(), request(branch="b")
    for message in (main, branch):
        await (await store.claim(message)).finish(outcome("input-required"))
    await store.settle(request(), outcome("rejected"))
    answer = await store.claim(request())
    assert [turn.request for turn in await store.paused(main.conversation)] == [main, branch]
    await answer.finish(outcome())
    assert [turn.request for turn in await store.paused(main.conversation)] == [branch]


@pytest.mark.parametrize(
    ("branch", "state", "kept"),
    [(None, "failed", True), ("b", "input-required", True), ("b", "completed", False)],
)
async def test_a_branch_keeps_checkpoints_only_while_paused(store, branch, state, kept):
    lease = await store.claim(request(branch=branch))
    await write(lease)
    await lease.finish(outcome(state))
    assert (await saved(store, request(branch=branch)) is not None) == kept


async def test_a_lease_can_clear_its_thread(store):
    lease = await store.claim(request())
    await write(lease)
    await lease.checkpointer.adelete_thread(lease.thread_id)
    assert await lease.checkpointer.aget_tuple(config(lease)) is None
    await lease.finish(outcome())


async def test_a_reader_sees_a_held_thread_and_cannot_write(store):
    lease = await store.claim(request())
    written = await write(lease)
    saver, thread_id = store.reader(lease.turn.request.conversation)
    assert (await saver.aget_tuple({"configurable": {"thread_id": thread_id}})).config == written
    with pytest.raises(LeaseLost):
        await saver.adelete_thread(thread_id)


async def test_turns_of_a_task_come_oldest_first(store):
    messages = [request(task="t"), request(task="t", user_id="bob", origin="http")]
    for message in (*messages, request()):
        await store.accept(message)
    assert await store.turns("t") == [TurnRecord(message) for message in messages]
    assert await store.turns("unknown") == []


async def test_tasks_are_listed_by_their_last_turns(store):
    await (await store.claim(request("a", "asked"))).finish(outcome("input-required", ended_at=9))
    await (await store.claim(request("a", "asked"))).finish(outcome(ended_at=2))
    await store.settle(request("b", "refused"), outcome("rejected", ended_at=1))
    await store.claim(request("b", "running", sent_at=3))
    await store.accept(request("b", "waiting", sent_at=4))
    await store.accept(request(user_id="bob"))
    await store.accept(request(origin="http"))

    async def listed(**filters):
        turns, total = await store.tasks("solace", "ann", **filters)
        return [turn.request.task_id for turn in turns], total

    assert await listed() == (["waiting", "running", "asked", "refused"], 4)
    assert await listed(offset=1, limit=2) == (["running", "asked"], 4)
    assert await listed(offset=10**30) == ([], 4)
    assert await listed(context_id="a") == (["asked"], 1)
    assert await listed(changed_after=3) == (["waiting", "running"], 2)
    assert await listed(state="submitted") == (["waiting"], 1)
    assert await listed(state="working") == (["running"], 1)
    assert await listed(state="input-required") == await listed(state=AWKWARD_TEXT) == ([], 0)


async def test_erase_removes_a_conversation_and_stops_its_running_turn(store):
    paused, kept = request(branch="b"), request("chat2")
    for message in (paused, kept):
        lease = await store.claim(message)
        await write(lease)
        await lease.finish(outcome("input-required"))
    running = await store.claim(request())
    await write(running)
    await store.erase(paused.conversation)
    assert await asyncio.wait_for(running.stopped, 30) == "lost"
    with pytest.raises(LeaseLost):
        await running.finish(outcome())
    assert await store.turns(paused.task_id) == await store.paused(paused.conversation) == []
    assert await saved(store, request()) is await saved(store, request(branch="b")) is None
    assert await saved(store, request("chat2"))


def push_config(name, url="https://example.com/hook"):
    return PushConfig(name, url, "token", "Bearer", "secret", "1.0")


async def test_push_configs_belong_to_one_task_of_one_user(store):
    task = request(task=AWKWARD_TEXT)
    for config_id in (AWKWARD_TEXT, "gone", "a"):
        await store.set_push_config(task, push_config(config_id))
    changed = push_config(AWKWARD_TEXT, "https://example.com/other")
    await store.set_push_config(task, changed)
    for _ in range(2):
        await store.delete_push_config(task, "gone")
    found = await store.push_configs(request(task=task.task_id))
    assert list(found.items()) == [(AWKWARD_TEXT, changed), ("a", push_config("a"))]
    assert await store.push_configs(request()) == {}
    assert await store.push_configs(replace(task, user_id="bob")) == {}
    assert await store.turns(task.task_id) == []
    await store.erase(task.conversation)
    assert await store.push_configs(task) == {}


async def test_erase_gives_the_peer_contexts_once(store):
    peers = [PeerContext("Zed", AWKWARD_TEXT), PeerContext("Abe", "c")]
    for peer in peers * 2:
        await store.add_peer_context(request(branch="b"), peer)
    await store.add_peer_context(request(user_id="bob"), PeerContext("Other", "c"))
    assert await store.erase("ann/chat") == peers
    assert await store.erase("ann/chat") == []


async def test_retention_keeps_only_unfinished_conversations(either_url, open_store):
    store = await open_store(either_url, retention_days=0.2 / 86400)
    paused, busy, old = request("paused"), request("busy"), request("old")
    never_sent = request("never sent")
    await store.set_push_config(never_sent, push_config("a"))
    await store.add_peer_context(old, PeerContext("Peer", "c"))
    await (await store.claim(paused)).finish(outcome("input-required"))
    await store.accept(request("busy"))
    for message in (busy, old):
        await (await store.claim(message)).finish(outcome())

    async def is_gone():
        return not await store.turns(old.task_id)

    await until(is_gone)
    assert await store.turns(busy.task_id)
    assert await store.turns(paused.task_id) == await store.paused(paused.conversation) == []
    assert await store.push_configs(never_sent) == {}
    assert await store.erase(old.conversation) == []


async def test_awkward_values_come_back_exactly(store):
    text = AWKWARD_TEXT
    files = [File(text, text, bytes(range(256)), text), File("empty", content=b""), File("none")]
    content = Content(text, AWKWARD_DATA, files)
    message = replace(
        request(text, text * 500, user_id=text, origin=text, content=content),
        metadata={text: AWKWARD_DATA},
        route={"to": text},
        delegator=text,
        parent_task_id=text,
        withdraws=True,
    )
    question = Question(text, AWKWARD_DATA, {"title": text})
    ending = Outcome("failed", content, [question], {text: Usage(1, 2, 3)})
    await (await store.claim(message)).finish(ending)
    [turn] = await store.turns(message.task_id)
    assert repr(turn) == repr(TurnRecord(message, ending, 1))
    assert turn.request.content.files == turn.outcome.content.files == files
    assert (await store.tasks(text, text, context_id=text))[1] == 1


async def test_a_page_of_tasks_is_bounded_by_all_their_records(store):
    large = Content("x" * (PAGE_BYTES // 3))
    for task in "abc":
        await store.settle(request(task=task, content=large), outcome(text=large.text))
        await store.accept(request(task=task))
    pages = [await store.tasks("solace", "ann", offset=offset) for offset in (0, 2)]
    assert [(len(turns), total) for turns, total in pages] == [(2, 3), (1, 3)]


async def test_an_outcome_that_cannot_be_stored_leaves_the_lease_usable(store):
    lease = await store.claim(request())
    with pytest.raises(TaskError, match="type object cannot be stored"):
        await lease.finish(Outcome("completed", Content(data=[object()])))
    await lease.finish(outcome("failed"))

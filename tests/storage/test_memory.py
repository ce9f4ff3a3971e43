"""Memory storage stays within its limit, and forgets in the stated order."""

import gc
import tracemalloc

from langgraph.types import Command

from solace_agent_mesh_langgraph.storage.memory.records import TURNS_PER_CONVERSATION
from solace_agent_mesh_langgraph.tasks import Content, File
from tests.storage.tools import ask, chain, config, note, outcome, request, run_turn, saved, write


async def add(store, context, state="completed", size=100_000):
    message = request(context, content=Content(files=[File("f", content=bytes(size))]))
    lease = await store.claim(message)
    await write(lease)
    await lease.finish(outcome(state))
    return message


async def kept(store, messages):
    return [message.context_id for message in messages if await store.turns(message.task_id)]


async def test_the_least_recently_used_go_first_and_never_a_busy_one(open_store, caplog):
    store = await open_store(memory_limit_mb=1)
    messages = [await add(store, name) for name in ("busy", "used", "old")]
    messages.insert(0, await add(store, "paused", "input-required"))
    await store.accept(request("busy"))
    for n in range(20):
        await add(store, str(n))
        await add(store, "used", size=1)
    assert await kept(store, messages) == ["paused", "busy", "used"]
    assert caplog.text.count("SAM_MEMORY_LIMIT_MB") == 1


async def test_paused_conversations_go_as_a_last_resort(open_store):
    store = await open_store(memory_limit_mb=1)
    messages = [await add(store, str(n), "input-required", 300_000) for n in range(5)]
    assert await kept(store, messages) == ["2", "3", "4"]


async def test_one_oversized_conversation_pushes_out_no_other(open_store):
    store = await open_store(memory_limit_mb=1)
    messages = [await add(store, "small"), await add(store, "huge", size=2_000_000)]
    assert await kept(store, messages) == ["small"]


async def test_an_endless_conversation_keeps_its_state_and_its_latest_turns(open_store):
    store = await open_store()
    paused = request(branch="b")
    await (await store.claim(paused)).finish(outcome("input-required"))
    messages = [await add(store, "chat", size=1) for _ in range(TURNS_PER_CONVERSATION + 50)]
    assert (await store.tasks("solace", "ann"))[1] == TURNS_PER_CONVERSATION
    assert await kept(store, [messages[0], messages[-1], paused]) == ["chat", "chat"]
    assert await saved(store, request())


async def test_superseded_checkpoints_and_finished_subgraph_calls_are_dropped(open_store):
    store, graph = await open_store(), chain(note, chain(ask).compile())
    for _ in range(3):
        await run_turn(store, graph, {"log": []})
        await run_turn(store, graph, Command(resume="yes"))
    lease = await store.claim(request())
    everywhere = {"configurable": {"thread_id": lease.thread_id}}
    latest = await lease.checkpointer.aget_tuple(config(lease))
    assert [found async for found in lease.checkpointer.alist(everywhere)] == [latest]
    assert len(lease.checkpointer.blobs) <= len(latest.checkpoint["channel_versions"])


async def test_the_limit_is_close_to_the_memory_really_used(open_store):
    store, graph = await open_store(memory_limit_mb=0.5), chain(note)
    await run_turn(store, graph, {"log": []})
    gc.collect()
    tracemalloc.start()
    try:
        for n in range(200):
            await run_turn(store, graph, {"log": ["hi"]}, request(str(n), user_id=f"user {n}"))
        gc.collect()
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.3 < used / 2**20 < 0.65

"""Real graphs behave alike on both stores, however much memory storage prunes."""

import asyncio
from typing import Any, TypedDict

from langgraph.checkpoint import base
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send

from tests.runtime.storage.tools import Log, ask, chain, config, invoke, note, request, run_turn


async def test_history_carries_from_turn_to_turn(store):
    for n in range(3):
        state = await run_turn(store, chain(note), {"log": [n]})
    assert state["log"] == [0, "noted", 1, "noted", 2, "noted"]


async def test_a_nested_subgraph_resumes_without_repeating_nodes(store):
    runs = []

    async def counted(state):
        runs.append(1)

    graph = chain(chain(chain(counted, ask, ask).compile()).compile())
    for _ in range(2):
        assert "__interrupt__" in await run_turn(store, graph, {"log": []})
        assert "__interrupt__" in await run_turn(store, graph, Command(resume="a"))
        assert (await run_turn(store, graph, Command(resume="b")))["log"][-2:] == ["a", "b"]
    assert len(runs) == 2


async def test_a_subgraph_with_its_own_memory_keeps_it(store):
    inner = chain(note).compile(checkpointer=True)

    async def outer(state):
        return {"log": [len((await inner.ainvoke({"log": []}))["log"])]}

    for _ in range(3):
        state = await run_turn(store, chain(outer), {"log": []})
    assert state["log"] == [1, 2, 3]


async def test_a_finished_sibling_of_a_paused_node_is_not_run_again(store):
    runs = []

    async def counted(number):
        runs.append(number)
        return {"log": [number]}

    graph = StateGraph(Log).add_node("ask", ask).add_node("back\\slash é", counted)
    graph.add_conditional_edges(
        START, lambda _: ["ask", *(Send("back\\slash é", n) for n in (1, 2))]
    )
    await run_turn(store, graph, {"log": []})
    assert (await run_turn(store, graph, Command(resume="yes")))["log"] == ["yes", 1, 2]
    assert sorted(runs) == [1, 2]


async def test_a_turn_that_was_cut_short_goes_on_from_its_last_node(store):
    runs, stuck = [], asyncio.Event()

    async def first(state):
        runs.append("first")

    async def second(state):
        if not stuck.is_set():
            stuck.set()
            await asyncio.Future()
        return {"log": ["second"]}

    message, graph = request(), chain(first, second)
    lease = await store.claim(message)
    running = asyncio.create_task(invoke(lease, graph, {"log": ["in"]}))
    await stuck.wait()
    running.cancel()
    await asyncio.wait([running])
    await lease.release()
    assert (await run_turn(store, graph, None, message))["log"] == ["in", "second"]
    assert runs == ["first"]


async def test_state_and_metadata_are_kept_as_langgraph_keeps_them_in_memory(store):
    lone = "lone\ud800" if hasattr(base, "DeltaChannelHistory") else ""  # 1.0 refuses it
    values = ["nul\0", lone, float("nan"), float("inf"), -0.0, 1.0, 1e300, 2**64 - 1]
    values += [b"\0\xff", b"", None, True, {"z": 1, "a": {2: "\0"}}, {1}]
    state = {f"v{n}": value for n, value in enumerate(values)}
    builder = chain(lambda _: None, state=TypedDict("State", dict.fromkeys(state, Any)))
    lease = await store.claim(request())
    keys = {
        "configurable": {"thread_id": lease.thread_id},
        "metadata": {"z": lone + "\0", "nul\0": float("nan"), "b": -0.0, "a": 1e22},
    }
    kept = []
    for saver in (InMemorySaver(), lease.checkpointer):
        graph = builder.compile(checkpointer=saver)
        await graph.ainvoke(state, keys)
        snapshot = await graph.aget_state(keys)
        kept.append(repr((snapshot.values, snapshot.metadata)))
    assert kept[0] == kept[1]
    assert "'v0': 'nul\\x00'" in kept[1] and "'b': -0.0" in kept[1]


async def test_checkpoints_are_listed_newest_first_with_filters(store):
    lease = await store.claim(request())
    await invoke(lease, chain(*[note] * 22), {"log": []})

    async def steps(**options):
        return [
            s.metadata["step"] async for s in lease.checkpointer.alist(config(lease), **options)
        ]

    latest = await lease.checkpointer.aget_tuple(config(lease))
    assert await steps() == list(range(22, -2, -1))
    assert await steps(before=latest.config, limit=2) == [21, 20]
    assert await steps(filter={"source": "input"}) == [-1]
    assert (await lease.checkpointer.aget_tuple(latest.parent_config)).metadata["step"] == 21

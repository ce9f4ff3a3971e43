"""A key keeps its value while releases move it between LangGraph's kinds of channel."""

from functools import reduce
from typing import Annotated, TypedDict

import pytest
from langgraph import channels
from langgraph.graph import add_messages
from pydantic import create_model

from tests.support.deployment import Deployment, chain, say

pytestmark = pytest.mark.newer_langgraph


def channel(kind):
    from langgraph.channels.transcript import TranscriptChannel

    if kind in ("reducer", "transcript"):
        return add_messages if kind == "reducer" else TranscriptChannel(list)
    return channels.DeltaChannel(
        lambda held, writes: reduce(add_messages, writes, held),
        snapshot_frequency=1 if kind == "snapshots" else 100,
    )


def notebook(kind, is_pydantic=False):
    """Notes each message but "read". With no `kind`, it lacks the key."""
    keys = {"messages": Annotated[list, add_messages]}
    keys |= {"notes": Annotated[list, channel(kind)]} if kind else {}
    state = create_model("State", **keys) if is_pydantic else TypedDict("State", keys)

    def note(state):
        state = dict(state)
        if (text := state["messages"][-1].text) == "read":
            return say("notes: " + " ".join(each.text for each in state.get("notes", ())))
        return say("noted") | {"notes": [text]}

    return chain((f"note with {kind}", note), state=state)


@pytest.mark.parametrize("is_pydantic", [False, True])
@pytest.mark.parametrize("kind", ["snapshots", "transcript"])
async def test_a_reducer_takes_over_what_such_a_channel_stored(store, kind, is_pydantic):
    await (await Deployment.of(notebook(kind, is_pydantic), store)).ask("tea")
    changed = await Deployment.of(notebook("reducer", is_pydantic), store)
    assert (await changed.ask("read")).content.text == "notes: tea"


@pytest.mark.parametrize("between", ["reducer", "transcript", None])
async def test_a_delta_channels_writes_outlast_a_release_that_does_not_count_them(store, between):
    await (await Deployment.of(notebook("writes"), store)).ask("tea")
    changed = await Deployment.of(notebook(between), store)
    for _ in range(2):
        assert (await changed.ask("read")).content.text == "notes: " + "tea" * bool(between)
    rolled_back = await Deployment.of(notebook("writes"), store)
    assert (await rolled_back.ask("read")).content.text == "notes: tea"


async def test_the_embedded_database_drops_what_precedes_the_snapshots(open_store):
    """The two channels never take a snapshot in the same step, and a third is never written."""

    def delta(every):
        channel = channels.DeltaChannel(lambda n, writes: n + sum(writes), snapshot_frequency=every)
        return Annotated[int, channel]

    class State(TypedDict):
        messages: Annotated[list, add_messages]
        a: delta(2)
        b: delta(3)
        unused: delta(5)

    nodes = [("a", lambda _: {"a": 1}), ("b", lambda s: {"b": 1} | say(f"{s['a']} {s['b']}"))]
    store = await open_store()
    agent = await Deployment.of(chain(*nodes, state=State), store)
    for turn in range(12):
        assert (await agent.ask("go")).content.text == f"{turn + 1} {turn}"
        [(kept,)] = await store.database.fetch("SELECT count(*) FROM checkpoints")
        assert kept <= 3 * 4  # three turns

"""The channels that LangGraph 1.0 does not have, and the private names that they need."""

from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph import channels

from solace_agent_mesh_langgraph.graph import compat
from tests.runtime.storage.tools import chain, note, query, run_turn

pytestmark = pytest.mark.newer_langgraph


def transcript():
    from langgraph.channels.transcript import TranscriptChannel

    return TranscriptChannel(list)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (compat.Transcript, "transcript_id entries has_later_entries"),
        (compat.TranscriptEntry, "seq message_id value search_text"),
        (compat.TranscriptRef, "transcript_id head"),
        (compat.TranscriptWrite, "transcript_id base head entries parent_transcript_id fork_seq"),
    ],
)
def test_the_private_types_keep_their_fields(kind, fields):
    assert kind._fields == tuple(fields.split())


@pytest.mark.parametrize("snapshots", [1, 3, 1000])
async def test_a_delta_channel_keeps_every_write(store, snapshots):
    def extend(log, batches):
        return [*log, *(item for batch in batches for item in batch)]

    class State(TypedDict):
        log: Annotated[list, channels.DeltaChannel(extend, snapshot_frequency=snapshots)]

    expected = []
    for n in range(6):
        expected += [n, "noted"]
        assert (await run_turn(store, chain(note, state=State), {"log": [n]}))["log"] == expected


async def test_a_transcript_channel_appends_edits_and_removes(store):
    class State(TypedDict):
        messages: Annotated[list, transcript()]

    async def answer(state):
        return {"messages": [AIMessage(f"{len(state['messages'])}\0")]}

    async def say(*messages):
        state = await run_turn(store, chain(answer, state=State), {"messages": list(messages)})
        return [message.content.rstrip("\0") for message in state["messages"]]

    assert await say(AIMessage("a", id="a")) == ["a", "1"]
    assert await say(AIMessage("b", id="b")) == ["a", "1", "b", "3"]
    assert await say(AIMessage("B", id="b")) == ["a", "1", "B", "3", "4"]
    assert await say("c") == ["a", "1", "B", "3", "4", "c", "6"]
    assert await say(RemoveMessage("a")) == ["1", "B", "3", "4", "c", "6", "6"]
    assert await say("d") == ["1", "B", "3", "4", "c", "6", "6", "d", "8"]


async def test_unchunking_reaches_what_these_channels_read(url, open_store):
    def extend(log, batches):
        return [*log, *(item for batch in batches for item in batch)]

    class State(TypedDict):
        log: Annotated[list, channels.DeltaChannel(extend, snapshot_frequency=5)]
        messages: Annotated[list, transcript()]

    store, graph = await open_store(url), chain(note, state=State)
    for n in range(4):
        state = await run_turn(store, graph, {"log": [f"{n}" * 2000], "messages": [f"{n}" * 2000]})
    query(url, "SELECT sam_unchunk('acme/Agent/ann/chat')")
    query(url, "DELETE FROM sam_chunks")
    assert await run_turn(await open_store(url), graph, None) == state

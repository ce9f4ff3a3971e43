"""Postgres stores what steps share once, and gives back the serialiser's very bytes."""

import asyncio
import base64
import random
from dataclasses import dataclass, replace
from typing import Annotated

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Send
from pydantic import BaseModel

from solace_agent_mesh_langgraph.storage import chunks
from solace_agent_mesh_langgraph.storage.chunks import ChunkCache, LruCache
from solace_agent_mesh_langgraph.tasks import Content, File
from tests.runtime.storage.relay import Relay
from tests.runtime.storage.tools import (
    Log,
    chain,
    invoke,
    outcome,
    query,
    request,
    run_turn,
    saved,
    until,
    write,
)

SERDE = JsonPlusSerializer()
VALUES = """SELECT blob FROM checkpoint_blobs UNION ALL SELECT blob FROM checkpoint_writes
    UNION ALL SELECT chunk FROM sam_chunks UNION ALL SELECT request FROM sam_turns"""


def text(seed, size=2000):
    return random.Random(seed).randbytes(size // 2).hex()


def copies(url, wanted):
    return sum(blob.count(wanted) for (blob,) in query(url, VALUES))


@dataclass
class Box:
    content: object


def rejoined(value):
    cutter = chunks.Splitter(SERDE, ChunkCache(2**20), set())
    kind, data = cutter.dumps_typed(value)

    def join(chunk):
        parts = chunks.decode(chunk)
        return b"".join(join(cutter.chunks[p]) if type(p) is chunks.Link else p for p in parts)

    bare = kind.removeprefix(chunks.TYPE_PREFIX)
    return bare, data if bare == kind else join(data)


repeats = st.sampled_from([1, 17, 300])
texts = st.builds(str.__mul__, st.text(max_size=5), repeats)
numbers = st.integers(-(2**63), 2**64 - 1) | st.floats()
values = st.recursive(
    st.none() | st.booleans() | numbers | texts | texts.map(str.encode) | texts.map(AIMessage),
    lambda inner: (
        st.builds(list.__mul__, st.lists(inner, max_size=3), st.sampled_from([1, 9]))
        | st.dictionaries(texts | st.integers(0, 99), inner)
        | inner.map(Box)
    ),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(values)
def test_chunks_join_to_the_serialisers_bytes(value):
    for each in (value, [value, text(0)], [AIMessage("first"), *[value] * 16]):
        assert rejoined(each) == SERDE.dumps_typed(each)


@pytest.mark.parametrize("count", [70_000, 300_000])
def test_so_do_those_of_very_long_values(count):
    value = {"text": "x" * count, "map": dict.fromkeys(range(20)), "list": [0] * count}
    assert rejoined(value) == SERDE.dumps_typed(value)


def test_the_cache_keeps_what_was_used_last_within_its_limit():
    cache = LruCache(100_000)
    for n in range(100):
        cache.put(b"%d" % n, n, 4600)
        cache.get(b"0")
    assert [n for n in range(100) if cache.get(b"%d" % n) is not None] == [0, *range(81, 100)]


async def reply(state):
    return {"messages": [AIMessage(text(state["messages"][-1].id))]}


async def trim(state):
    return {"messages": [RemoveMessage(each.id) for each in state["messages"][:-30]]}


async def edit(state):
    early = state["messages"][len(state["messages"]) // 4]
    return {"messages": [early.model_copy(update={"name": f"n{len(state['messages'])}"})]}


class Model(BaseModel):
    messages: Annotated[list[AnyMessage], add_messages]


async def reply_to_model(state):
    return await reply(dict(state))


def sending(state):
    builder = StateGraph(state).add_node("reply", reply if state is not Model else reply_to_model)
    return builder.add_conditional_edges(START, lambda state: [Send("reply", state)])


def messages_graph(*nodes):
    return chain(*nodes, state=MessagesState)


CHATS = {
    "plain": messages_graph(reply),
    "trimmed": messages_graph(trim, reply),
    "edited": messages_graph(edit, reply),
    "subgraph": messages_graph(messages_graph(reply).compile()),
    "send": sending(MessagesState),
    "send a model": sending(Model),
}


@pytest.mark.parametrize("kind", CHATS)
async def test_a_chat_is_sent_and_stored_once(url, open_store, kind):
    async with Relay(url) as relay:
        stores, sent = [await open_store(relay.url) for _ in range(2)], []
        for n in range(40):
            before, said = relay.bytes_sent, {"messages": [HumanMessage(text(n), id=f"m{n}")]}
            state = await run_turn(stores[n % 2], CHATS[kind], said)
            sent.append(relay.bytes_sent - before)
        for store in stores:
            await store.close()
    assert sum(sent[-10:]) < 1.5 * sum(sent[2:12])
    assert [copies(url, text(seed).encode()) for seed in (0, 20, 39, "m20")] == [1] * 4
    cold = await saved(await open_store(url), request())
    assert cold.checkpoint["channel_values"]["messages"] == state["messages"]
    whole = [text(seed) for n in range(40) for seed in (n, f"m{n}")]
    assert [each.content for each in state["messages"]] == whole[-31 * (kind == "trimmed") :]


async def test_a_tool_loop_is_stored_once(url, open_store):
    class Reader(BaseChatModel):
        _llm_type = property(lambda _: "reader")

        def bind_tools(self, *_, **__):
            return self

        def _generate(self, messages, *_, **__):
            call = {"name": "page", "args": {"n": len(messages)}, "id": str(len(messages))}
            said = AIMessage("", tool_calls=[call] * (len(messages) < 20))
            return ChatResult(generations=[ChatGeneration(message=said)])

    def page(n: int):
        """Reads a page."""
        return text(n)

    builder = create_agent(Reader(), [page]).builder
    state = await run_turn(await open_store(url), builder, {"messages": ["go"]})
    pages = [each.content for each in state["messages"] if each.type == "tool"]
    assert [copies(url, each.encode()) for each in pages] == [1] * 10


async def test_a_history_of_dictionaries_is_stored_once(url, open_store):
    store = await open_store(url)
    for n in range(12):
        said = {"log": [{"role": "user", "content": text(n)}]}
        state = await run_turn(store, chain(lambda _: None, state=Log), said)
    assert [copies(url, each["content"].encode()) for each in state["log"]] == [1] * 12


@pytest.mark.parametrize(
    "change",
    [
        lambda message: setattr(message, "content", "other"),
        lambda message: setattr(message, "note", "an extra field"),
        lambda message: message.artifact["deep"][0].update(n=True),
        lambda message: message.artifact["deep"][0].update(n={1}),
    ],
)
async def test_a_message_that_is_changed_in_place_is_stored_again(url, open_store, change):
    async def mutate(state):
        change(state["messages"][3])
        return await reply(state)

    store, artifact = await open_store(url), lambda: {"deep": [{"n": 1}]}
    said = [ToolMessage(text(n), tool_call_id="c", artifact=artifact()) for n in range(10)]
    await run_turn(store, messages_graph(reply), {"messages": said})
    state = await run_turn(store, messages_graph(mutate), {"messages": ["go"]})
    kept = (await saved(await open_store(url), request())).checkpoint["channel_values"]["messages"]
    assert repr(kept[3]) == repr(state["messages"][3]) != repr(said[3])


async def test_unchanged_messages_are_neither_fetched_nor_serialised_again(
    url, open_store, monkeypatch
):
    async with Relay(url) as relay:
        store, graph = await open_store(relay.url), messages_graph(reply)
        await run_turn(store, graph, {"messages": [text(n) for n in range(100)]})
        await run_turn(store, graph, {"messages": ["warm"]})
        sizes, dumps, before = [], JsonPlusSerializer.dumps_typed, relay.bytes_received

        def measured(serde, value):
            sizes.append(len((dumped := dumps(serde, value))[1]))
            return dumped

        monkeypatch.setattr(JsonPlusSerializer, "dumps_typed", measured)
        assert len((await run_turn(store, graph, {"messages": ["go"]}))["messages"]) == 105
        assert 2000 < sum(sizes) < 20_000 and relay.bytes_received - before < 20_000
        await store.close()


async def upload(store, content, block, message=None):
    message = message or request(content=Content(files=[File("f", content=content)]))
    await run_turn(store, messages_graph(reply), {"messages": [HumanMessage([block])]}, message)


def as_base64(content):
    return {"type": "file", "base64": base64.b64encode(content).decode()}


def as_text(content):
    return {"type": "text", "text": f"<file>{content.decode()}</file>"}


@pytest.mark.parametrize("block", [as_base64, as_text])
async def test_an_upload_stays_in_its_request_alone(url, open_store, block):
    content = text("file", 100_000).encode()
    await upload(await open_store(url), content, block(content))
    for _ in range(5):  # each replica starts with an empty cache
        state = await run_turn(await open_store(url), messages_graph(reply), {"messages": ["more"]})
    assert state["messages"][0].content == [block(content)]
    assert (copies(url, content), copies(url, base64.b64encode(content))) == (1, 0)


@pytest.mark.parametrize("branch", [None, "b"])
async def test_an_upload_is_sent_once_however_often_it_is_claimed(url, open_store, branch):
    content = text("file", 1_000_000).encode()
    message = request(content=Content(files=[File("f", content=content)]), branch=branch)
    async with Relay(url) as relay:
        store = await open_store(relay.url)
        relay.bytes_sent = relay.bytes_received = 0
        earlier = await store.claim(request(branch=branch))
        await store.accept(message)
        assert [await store.claim(message) for _ in range(3)] == [None] * 3
        await earlier.finish(outcome())
        await upload(store, content, as_base64(content), message)
        assert relay.bytes_sent + relay.bytes_received < 1.1 * len(content)
        changed = replace(message, content=Content(files=[File("f", content=content[::-1])]))
        assert (await store.claim(changed)).request == message
        await store.close()


async def test_nothing_of_an_erased_conversation_is_taken_for_stored(url, open_store):
    store, other, first = await open_store(url), await open_store(url), request()
    for seed in (1, 2, 2):
        content = text(seed).encode()
        again = replace(first, content=Content(files=[File("f", content=content)]))
        await upload(store, content, as_base64(content), again)
        for each in (store, other):
            kept = (await saved(each, request())).checkpoint["channel_values"]["messages"]
            assert kept[0].content == [as_base64(content)]
        await other.erase(first.conversation)
        assert query(url, VALUES) == []


async def test_a_branch_shares_the_conversations_history_and_leaves_nothing(url, open_store):
    said, graph = [text(n) for n in range(20)], messages_graph(reply)
    await run_turn(await open_store(url), graph, {"messages": said})
    before, store = query(url, "SELECT count(*) FROM sam_chunks"), await open_store(url)
    lease = await store.claim(request(branch="b"))
    saver, thread_id = store.reader("ann/chat")
    latest = await saver.aget({"configurable": {"thread_id": thread_id}})
    await invoke(lease, graph, {"messages": [*latest["channel_values"]["messages"], "go"]})
    assert [copies(url, each.encode()) for each in said] == [1] * 20
    await lease.finish(outcome("input-required"))

    main = await store.claim(request())
    await main.checkpointer.adelete_thread(main.thread_id)
    await main.finish(outcome())
    state = await run_turn(await open_store(url), graph, None, request(branch="b"))
    assert [each.content for each in state["messages"][:20]] == said
    assert query(url, "SELECT count(*) FROM sam_chunks") == before


@pytest.mark.parametrize("spell", [bytes, base64.b64encode])
@pytest.mark.parametrize("size", [3000, 3001, 3002])
def test_an_upload_is_found_after_text_that_begins_like_it(spell, size):
    content = random.Random(size).randbytes(size)
    upload, whole = chunks.Upload("t" * 32, 0, content), spell(content)
    assert upload.find_in(whole, 0)[:2] == (0, len(whole))
    assert upload.find_in(whole[:100] + whole + b"end", 0)[:2] == (100, 100 + len(whole))
    assert upload.find_in(whole[:-5] + b"?" * 5000, 0) is None


async def test_writes_that_come_together_share_a_statement(url, open_store):
    lease = await (await open_store(url)).claim(request())
    await asyncio.gather(*(write(lease) for _ in range(20)))
    assert query(url, "SELECT writes, (SELECT count(*) FROM checkpoints) FROM sam_leases") == [
        (2, 20)
    ]


async def test_a_write_is_stored_though_the_writer_that_carried_it_gives_up(url, open_store):
    lease = await (await open_store(url)).claim(request())
    with psycopg.connect(url) as blocker:
        blocker.execute("SELECT FROM sam_leases FOR UPDATE")
        carrier, carried = (asyncio.create_task(write(lease)) for _ in range(2))
        await until(lambda: query(url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        carrier.cancel()
    assert await lease.checkpointer.aget_tuple(await carried)
    await lease.finish(outcome())

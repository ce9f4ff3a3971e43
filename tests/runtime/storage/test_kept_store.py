"""A graph's own `InMemoryStore` keeps its items in storage."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from langgraph.store.memory import InMemoryStore

from solace_agent_mesh_langgraph.graph.stores import KeptStore
from tests.runtime.storage.test_store import vector_server, vector_url  # noqa: F401
from tests.support.http import HttpAgent

NOTES = ("notes",)
AGENT = """
import uuid
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore

class Cache(InMemoryStore): ...

def build(store):
    store.put(("notes",), uuid.uuid4().hex, {"text": "initial"})

    def note(state, runtime):
        store.put(("notes",), text := state["messages"][-1].text, {"text": text})
        found = sorted(item.value["text"] for item in runtime.store.search(("notes",)))
        return {"messages": [("ai", " ".join(found))]}

    return StateGraph(MessagesState).add_node(note).add_edge(START, "note").compile(store=store)

graph, cached = build(InMemoryStore()), build(Cache())
"""


@pytest.mark.parametrize(("name", "kept"), [("graph", "a b initial"), ("cached", "b initial")])
async def test_memories_survive_a_restart_unless_the_store_is_a_subclass(tmp_path, name, kept):
    (tmp_path / "agent.py").write_text(AGENT)
    for text, found in [("a", "a initial"), ("b", kept)]:
        with HttpAgent(f"agent.py:{name}", directory=tmp_path, AGENT_STATE_DIR=tmp_path) as agent:
            async with agent.caller() as caller:
                assert (await caller.ask(text)).text == found


@pytest.fixture
def keeping(open_store):
    @asynccontextmanager
    async def keeping(own, url=None, agent="Agent"):
        made = []
        storage = await open_store(
            url, agent, prepare=lambda each: made.append(KeptStore(own, each))
        )
        async with made[0].in_place():
            yield storage

    return keeping


def holding(index=None, **items):
    store = InMemoryStore(index=index)
    for key, text in items.items():
        store.put(NOTES, key, {"text": text})
    return store


async def test_its_index_ranks_initial_and_stored_items_together(keeping, vector_url):  # noqa: F811
    def embed(texts):
        return [[text.count("a") + 0.01, text.count("b")] for text in texts]

    own = holding({"embed": embed, "dims": 1536, "fields": ["text"]}, first="aaa", third="abb")
    async with keeping(own, vector_url):
        await own.aput(NOTES, "second", {"text": "aab", "unindexed": "bbbbbb"})
        await own.aput((*NOTES, "old"), "fourth", {"text": "bbb"})
        found = await own.asearch(NOTES, query="a")
        assert [item.key for item in found] == ["first", "second", "third", "fourth"]
        page = await asyncio.to_thread(own.search, NOTES, query="a", offset=1, limit=2)
        assert [item.key for item in page] == ["second", "third"]
        assert await own.alist_namespaces() == [NOTES, (*NOTES, "old")]
    assert type(own) is InMemoryStore and len(own.search(NOTES)) == 2


async def test_a_write_replaces_an_initial_item_for_good(keeping, postgres_server):
    url = postgres_server.new_database()
    async with keeping(own := holding(drink="tea", food="pie", pet="cat"), url):
        await own.aput(NOTES, "drink", {"text": "milk"})
        await own.adelete(NOTES, "pet")
        assert [item.value["text"] for item in await own.asearch(NOTES)] == ["milk", "pie"]
    async with keeping(own := holding(drink="tea", food="cake"), url):
        assert [(await own.aget(NOTES, k)).value["text"] for k in ("drink", "food")] == [
            "milk",
            "cake",
        ]
        assert await own.asearch(NOTES, filter={"text": "tea"}) == []


async def test_agents_that_share_the_store_share_its_items(keeping):
    async with keeping(own := InMemoryStore()):
        await own.aput(NOTES, "drink", {"text": "tea"})
        async with keeping(own, agent="Other"):
            assert await own.aget(NOTES, "drink")
        assert await own.aget(NOTES, "drink")

"""LangGraph's long-term store behaves alike in both storages."""

import asyncio
import json
import shutil
import stat
import tempfile
import threading
from datetime import date
from pathlib import Path

import pytest
from langgraph.store.base import GetOp, InvalidNamespaceError

from solace_agent_mesh_langgraph.errors import SetupError
from tests.runtime.storage.tools import query, until
from tests.support.http import HttpAgent
from tests.support.installed import installed
from tests.support.postgres import PgBouncer, PostgresServer

ANN = ("memories", "ann@example.com")


@pytest.fixture
def open_memory(open_store):
    async def open_memory(url=None, config=None, **settings):
        """Gives LangGraph's store, with the storage that made it as `storage`."""
        made = []
        storage = await open_store(
            url, prepare=lambda each: made.append(each.make_store(config or {})), **settings
        )
        made[0].storage = storage
        return made[0]

    return open_memory


@pytest.fixture(scope="module")
def vector_server():
    source = installed("pgvector")
    with tempfile.TemporaryDirectory() as folder:
        if not all(parent.stat().st_mode & stat.S_IXOTH for parent in source.parents):
            Path(folder).chmod(0o755)  # Postgres does not run as root
            source = shutil.copytree(source, Path(folder, "copy"), symlinks=True)
        with PostgresServer(binaries=source / "bin") as server:
            yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.tools)])
def vector_url(request):
    if request.param == "postgres":
        return request.getfixturevalue("vector_server").new_database()
    return None


def keys(items):
    return sorted(item.key for item in items)


async def test_a_value_need_not_be_an_object(either_url, open_memory):
    store = await open_memory(either_url)
    for value in ("Be brief.", "", ["ab", "cd"], 7):
        await store.aput(ANN, "style", value)
        assert (await store.aget(ANN, "style")).value == value
        assert [item.value for item in await asyncio.to_thread(store.search, ANN)] == [value]


async def test_items_are_put_found_listed_and_deleted(either_url, open_memory):
    store = await open_memory(either_url)
    await store.aput(ANN, "tea", {"kind": "drink", "since": date(2020, 1, 2), "tags": ["a"]})
    await store.aput((*ANN, "~1"), "pie", {"kind": "food"})
    await store.aput(("memories", "ann@example.com.au"), "beer", {"kind": "drink"})
    tea = await store.aget(ANN, "tea")
    assert (tea.namespace, tea.value["since"]) == (ANN, "2020-01-02")
    tea.value["tags"].append("changed by its reader")
    assert (await store.aget(ANN, "tea")).value["tags"] == ["a"]
    assert await store.aget(namespace=("no.body",), key="tea") is None
    assert (await store.abatch([GetOp((*ANN, "~1"), "pie")]))[0].value == {"kind": "food"}
    assert keys(await store.asearch(ANN)) == ["pie", "tea"]
    assert keys(await store.asearch((), filter={"kind": "drink"}, query="x")) == ["beer", "tea"]
    assert await store.alist_namespaces(max_depth=1) == [("memories",)]
    assert await store.alist_namespaces(prefix=("memories",), suffix=("~1",)) == [(*ANN, "~1")]
    await store.adelete((*ANN, "~1"), "pie")
    assert len(await store.alist_namespaces()) == 2
    with pytest.raises(InvalidNamespaceError):
        await store.aput(("memories", ""), "key", {})


async def test_a_filter_compares_and_a_search_gives_the_latest_first(either_url, open_memory):
    store = await open_memory(either_url)
    for n in range(1, 5):
        await store.aput((*ANN, str(n % 2)), str(n), {"n": n, "odd": n % 2 == 1, "in": {"n": n}})

    async def found(**options):
        return "".join(item.key for item in await store.asearch(ANN, **options))

    assert await found() == "4321"
    assert await found(offset=1, limit=2) == "32"
    assert await found(filter={"odd": True}) == "31"
    assert await found(filter={"n": {"$gt": 1, "$lte": 3}}) == "32"
    assert await found(filter={"n": {"$ne": 2}, "odd": False}) == "4"
    if not either_url:  # LangGraph's store for Postgres has no nested filters
        assert await found(filter={"in": {"n": 2}}) == "2"
    assert await found(filter={"absent": {"$gt": 0}}) == ""
    assert await store.alist_namespaces(prefix=("*", ANN[1]), offset=1) == [(*ANN, "1")]


async def test_it_works_from_any_thread_and_event_loop(either_url, open_memory):
    store = await open_memory(either_url)
    await asyncio.gather(*(asyncio.to_thread(store.put, ANN, str(n), {}) for n in range(8)))
    await asyncio.to_thread(asyncio.run, store.aput(ANN, "8", {}))
    assert keys(store.search(ANN)) == list("012345678")


async def test_items_expire_unless_they_are_read_or_exempt(either_url, open_memory):
    ttl = {"default_ttl": 0.2 / 60, "sweep_interval_minutes": 0.05 / 60, "refresh_on_read": False}
    store = await open_memory(either_url, {"ttl": ttl})
    await store.aput(ANN, "exempt", {}, ttl=None)
    await store.aput(ANN, "later", {}, ttl=5)
    await store.aput(ANN, "brief", {})
    await until(lambda: keys(store.search(ANN)) == ["exempt", "later"])


async def test_a_read_renews_an_item(open_memory, monkeypatch):
    store, now = await open_memory(None, {"ttl": {"default_ttl": 1}}), 0
    monkeypatch.setattr("time.time", lambda: now)
    for key in ("read", "unread"):
        store.put(ANN, key, {})
    now = 50
    store.get(ANN, "read")
    now = 100
    assert keys(store.search(ANN)) == ["read"]


def embed(texts):
    return [[text.count(letter) + 0.01 for letter in "abc"] for text in texts]


async def aembed(texts):
    return embed(texts)


@pytest.mark.parametrize("function", [embed, aembed])
async def test_a_search_ranks_by_the_indexed_fields(vector_url, open_memory, function):
    index = {"embed": function, "dims": 3, "fields": ["text", "more[*]"]}
    store = await open_memory(vector_url, {"index": index})
    await store.aput(ANN, "a", {"text": "ccc"})
    await store.aput(ANN, "a", {"text": "aaa", "other": "bbb"})
    await store.aput(ANN, "b", {"text": "ab", "more": ["ab", "bbb"]})
    await asyncio.to_thread(store.put, ANN, "c", {"text": "aaa", "other": "ccc"}, ["other"])
    for letter in "abc":
        [best] = await store.asearch(ANN, query=letter, limit=1)
        assert (best.key, best.score) == (letter, pytest.approx(1, abs=0.01))
    assert keys(await asyncio.to_thread(store.search, ANN, query="b", limit=1)) == ["b"]


@pytest.mark.tools
async def test_agents_that_share_a_database_can_have_different_models(vector_server, open_memory):
    url, wide = (
        vector_server.new_database(),
        {"embed": lambda t: [[1] * 3072] * len(t), "dims": 3072},
    )
    ours = await open_memory(url, {"index": {"embed": embed, "dims": 3}})
    theirs = await open_memory(url, {"index": wide}, agent="Other")
    for store, key in ((ours, "ours"), (theirs, "theirs")):
        await store.aput(ANN, key, {"text": "a"})
    assert [keys(await s.asearch((), query="a")) for s in (ours, theirs)] == [["ours"], ["theirs"]]
    with pytest.raises(ValueError, match="put the items again"):
        await (await open_memory(url, {"index": wide})).asearch(ANN, query="a")


async def test_a_wrong_vector_size_is_named(open_memory):
    store = await open_memory(None, {"index": {"embed": embed, "dims": 4}})
    with pytest.raises(ValueError, match=r"dims 4.*3 numbers"):
        await store.aput(ANN, "a", {})


async def test_a_database_that_cannot_get_pgvector_stops_the_start(url, open_store, open_memory):
    """A role that may not create the extension fails alike on servers with and without it."""
    storage = await open_store(url)
    await storage.close()
    query(url, "GRANT ALL ON SCHEMA public TO pg_monitor")
    query(url, "GRANT ALL ON ALL TABLES IN SCHEMA public TO pg_monitor")
    limited = f"{url}?options=-crole%3Dpg_monitor"
    with pytest.raises(SetupError, match="needs the extension pgvector"):
        await open_memory(limited, {"index": {"embed": embed, "dims": 3}})


async def test_each_agent_has_its_own_and_replicas_share_it(url, open_memory):
    replicas = [await open_memory(url) for _ in range(3)]
    await asyncio.gather(*(each.aput(ANN, str(n), {}) for n, each in enumerate(replicas)))
    assert keys(await replicas[0].asearch(ANN)) == ["0", "1", "2"]
    other = await open_memory(url, agent="Agent2")
    assert await other.asearch(()) == await other.alist_namespaces() == []
    assert await other.aget(ANN, "0") is None


async def test_an_unused_store_has_no_table_or_thread(url, open_memory):
    before = set(threading.enumerate())
    store = await open_memory(url)
    assert "store" not in [each.name for each in set(threading.enumerate()) - before]
    assert query(url, "SELECT to_regclass('store')") == [(None,)]
    await store.aget(ANN, "key")
    [thread] = (each for each in set(threading.enumerate()) - before if each.name == "store")
    await store.storage.close()
    await until(lambda: not thread.is_alive())


async def test_calls_wait_for_a_database_that_restarts(postgres_server, url, open_memory):
    used, unused = await open_memory(url), await open_memory(url)
    await used.aput(ANN, "before", {})
    await asyncio.to_thread(postgres_server.stop)
    writing = asyncio.gather(used.aput(ANN, "a", {}), asyncio.to_thread(unused.put, ANN, "b", {}))
    await asyncio.to_thread(postgres_server.start)
    await writing
    assert keys(await used.asearch(ANN)) == ["a", "b", "before"]


@pytest.mark.tools
async def test_it_works_through_pgbouncer(url, open_memory):
    with PgBouncer(url) as bouncer:
        store = await open_memory(bouncer.url)
        await asyncio.gather(*(store.aput(ANN, str(n), {"n": n}) for n in range(40)))
        found = await asyncio.gather(*(store.aget(ANN, str(n)) for n in range(40)))
        assert [item.value["n"] for item in found] == list(range(40))
        await store.storage.close()


AGENT = """
from langgraph.config import get_store
from langgraph.graph import START, MessagesState, StateGraph

async def embed(texts):
    return [[text.count("a") + 0.01, text.count("b")] for text in texts]

async def remember(state, runtime):
    text = state["messages"][-1].text
    await runtime.store.aput(("notes",), text, {"text": text}, index=None if text[1:] else False)

def recall(state):
    [best] = get_store().search(("notes",), query=state["messages"][-1].text, limit=1)
    return {"messages": [("ai", best.key)]}

inner = StateGraph(MessagesState).add_node(recall).add_edge(START, "recall").compile()
builder = StateGraph(MessagesState).add_sequence([remember, ("inner", inner)])
graph = builder.add_edge(START, "remember").compile()
"""


async def test_an_agent_gets_the_store_that_langgraph_json_describes(vector_url, tmp_path):
    index = {"embed": "./agent.py:embed", "dims": 2, "fields": ["text"]}
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "langgraph.json").write_text(json.dumps({"store": {"index": index}}))
    settings = {"SAM_DATABASE_URL": vector_url} if vector_url else {}
    with HttpAgent("agent.py:graph", directory=tmp_path, **settings) as agent:
        async with agent.caller() as caller:
            answers = [(await caller.ask(text)).text for text in ("aaa", "bbb", "a", "b")]
        assert answers == ["aaa", "bbb", "aaa", "bbb"]
        assert agent.stop() == 0 and "ERROR" not in agent.log

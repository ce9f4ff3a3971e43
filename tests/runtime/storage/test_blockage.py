"""A database that answers but takes no writes, because its disk is full."""

import asyncio

import pytest

from solace_agent_mesh_langgraph.storage.contract import StorageFull
from solace_agent_mesh_langgraph.storage.postgres import database
from tests.runtime.storage.tools import outcome, query, request, until, write


@pytest.fixture(autouse=True)
def _quick_trials(monkeypatch):
    monkeypatch.setattr(database, "_TRIAL_SECONDS", 0.05)


def fill(url, table):
    """Inserts then raise what Postgres does when it cannot extend the table."""
    query(
        url,
        f"""CREATE SEQUENCE refusals;
        CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM nextval('refusals');
            RAISE 'could not extend file: No space left on device' USING ERRCODE = 'disk_full';
        END $$; CREATE TRIGGER no_room BEFORE INSERT ON {table} EXECUTE FUNCTION no_room()""",
    )


def make_room(url):
    query(url, "DROP FUNCTION no_room CASCADE")


@pytest.mark.parametrize("call", ["accept", "claim"])
async def test_a_full_disk_refuses_new_requests_until_there_is_room(url, open_store, call):
    store = await open_store(url)
    await store.accept(recorded := request())
    fill(url, "sam_turns")
    with pytest.raises(StorageFull):
        await getattr(store, call)(request())
    await store.accept(recorded)
    await (await store.claim(recorded)).finish(outcome())
    # The second trial write shows that the first has not ended the blockage.
    await until(lambda: query(url, "SELECT last_value > 2 FROM refusals") == [(True,)])
    assert store.is_full and store.ready
    make_room(url)
    await until(lambda: not store.is_full)
    assert query(url, "SELECT count(*) FROM sam_turns") == [(1,)]


@pytest.mark.parametrize("table", ["checkpoints", "store"])
async def test_work_that_has_begun_waits_for_room(url, open_store, table):
    shelves = []
    store = await open_store(url, prepare=lambda store: shelves.append(store.make_store({})))
    lease = await store.claim(request())
    await shelves[0].aput(("notes",), "first", {})
    fill(url, table)
    writing = asyncio.gather(write(lease), shelves[0].aput(("notes",), "second", {}))
    await until(lambda: store.is_full)
    with pytest.raises(StorageFull):
        await store.claim(request("other"))
    make_room(url)
    await writing
    await until(lambda: not store.is_full)
    assert query(url, "SELECT (SELECT count(*) FROM checkpoints), count(*) FROM store") == [(1, 2)]

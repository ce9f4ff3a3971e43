"""A database that answers but takes no writes: its disk is full, or a table is locked."""

import asyncio
from contextlib import ExitStack

import psycopg
import pytest

from solace_agent_mesh_langgraph.storage.contract import StorageFull
from tests.runtime.storage.tools import chain, note, outcome, query, request, run_turn, until, write
from tests.support.postgres import PgBouncer


def fill(url, table):
    """Inserts then raise what Postgres does when it cannot extend the table."""
    query(
        url,
        f"""CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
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
    await asyncio.sleep(1)  # for trial writes, which must not end it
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


@pytest.mark.parametrize(
    ("mode", "is_pooled"),
    [("SHARE", False), pytest.param("ACCESS EXCLUSIVE", True, marks=pytest.mark.tools)],
)
async def test_a_locked_table_fails_the_probe_and_takes_no_more_connections(
    url, open_store, mode, is_pooled
):
    waiting = """SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event = 'relation'"""
    with ExitStack() as stack:
        bouncer = is_pooled and stack.enter_context(PgBouncer(url, server_connections=20))
        store = await open_store(bouncer.url if bouncer else url, pool_size=2, lease_seconds=1)
        with psycopg.connect(url) as blocker:
            blocker.execute(f"LOCK checkpoint_blobs IN {mode} MODE")
            turns = asyncio.gather(
                *(run_turn(store, chain(note), {"log": []}, request(str(n))) for n in range(4))
            )
            await until(lambda: not store.ready)
            await asyncio.sleep(2)  # for more tries
            assert query(url, waiting)[0][0] <= 2 and not store.ready
        assert [state["log"] for state in await turns] == [["noted"]] * 4
        await until(lambda: store.ready)
        await store.close()


async def test_the_probe_fails_for_as_long_as_the_lock_lasts_though_callers_give_up(
    url, open_store
):
    store = await open_store(url, lease_seconds=1)
    lease = await store.claim(request())
    with psycopg.connect(url) as blocker:
        blocker.execute("LOCK checkpoints IN SHARE MODE")
        writing = asyncio.create_task(write(lease))
        await until(lambda: not store.ready)
        writing.cancel()
        await asyncio.sleep(1)
        assert not store.ready
    await until(lambda: store.ready)
    await write(lease)
    await lease.finish(outcome())

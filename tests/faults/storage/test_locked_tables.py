"""A database that answers, but holds writes up behind a lock."""

import asyncio
from contextlib import ExitStack

import psycopg
import pytest

from tests.runtime.storage.tools import chain, note, outcome, query, request, run_turn, until, write
from tests.support.postgres import PgBouncer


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

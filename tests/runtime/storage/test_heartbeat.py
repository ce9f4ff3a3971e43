"""A live replica keeps its leases, whatever uses its connections."""

import asyncio
import subprocess
import sys
import uuid

from solace_agent_mesh_langgraph.storage.postgres import standby_process
from tests.runtime.storage.tools import chain, note, query, request, run_turn


async def limited_store(url, open_store, limit):
    role = f"limited_{uuid.uuid4().hex}"
    query(url, f"CREATE ROLE {role} LOGIN PASSWORD 'secret' CONNECTION LIMIT {limit}")
    query(url, f"GRANT ALL ON SCHEMA public TO {role}")
    store = await open_store(f"postgresql://{role}:secret@{url.partition('@')[2]}")
    turns = (run_turn(store, chain(note), {"log": []}, request(str(n))) for n in range(30))
    assert [state["log"] for state in await asyncio.gather(*turns)] == [["noted"]] * 30
    return store, role


async def test_the_pool_leaves_connections_for_heartbeats(url, open_store):
    _, role = await limited_store(url, open_store, 6)

    [(used,)] = query(url, "SELECT count(*) FROM pg_stat_activity WHERE usename = %s", role)
    assert 2 < used < 6


async def test_with_no_connection_left_the_heartbeat_borrows_the_pools(url, open_store):
    store, _ = await limited_store(url, open_store, 1)
    lease = await store.claim(request())
    await (await open_store(url)).cancel(lease.turn)

    assert await asyncio.wait_for(lease.stopped, 30) == "canceled"  # which only a beat finds out
    assert store.ready


def test_a_standby_whose_replica_died_at_once_ends_in_silence():
    done = subprocess.run(
        [sys.executable, standby_process.__file__], input=b"", capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")

"""A live replica keeps its leases, whatever holds its threads up or uses its connections."""

import asyncio
import ctypes
import signal
import subprocess
import sys
import uuid

import psutil
import psycopg
import pytest
from pydantic import SecretStr

from solace_agent_mesh_langgraph.settings.group import read_secret
from solace_agent_mesh_langgraph.storage.postgres import replica, standby_process
from tests.runtime.storage.tools import chain, note, query, request, run_turn, until
from tests.support.postgres import RotatingLogin

ALIVE = "SELECT seen_at + lease > now() FROM sam_replicas"
GREEDY = """
import asyncio, ctypes, sys
from solace_agent_mesh_langgraph.settings.storage import StorageSettings
from solace_agent_mesh_langgraph.storage import make_storage
from solace_agent_mesh_langgraph.storage.postgres import replica
from tests.runtime.storage.tools import request

async def main():
    replica._STUCK_LEASES = int(sys.argv[2])
    settings = StorageSettings(database_url=sys.argv[1], lease_seconds=2)
    store = make_storage(settings, "Agent", "acme")
    await store.open()
    await store.claim(request())
    print(flush=True)
    while True:
        ctypes.PyDLL(None).sleep(60)

asyncio.run(main())
"""

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the standby needs /proc")


def standbys(process):
    return [each for each in process.children() if "standby" in " ".join(each.cmdline())]


@on_linux
async def test_a_replica_that_holds_the_gil_keeps_its_lease_after_a_rotation(
    url, open_store, monkeypatch, tmp_path
):
    monkeypatch.setattr(replica, "_STANDBY_IDLE_SECONDS", 0.5)
    login = RotatingLogin(url, tmp_path / "url")
    secret = SecretStr(read_secret("URL", {"URL_FILE": str(login.file)}))
    store = await open_store(secret, lease_seconds=4)
    assert not standbys(psutil.Process())
    lease = await store.claim(request())
    login.rotate()
    watch = """DO $$ BEGIN FOR n IN 1..50 LOOP PERFORM pg_sleep(0.1);
        ASSERT (SELECT seen_at + lease > clock_timestamp() FROM sam_replicas); END LOOP; END $$"""
    with psycopg.connect(url) as connection:
        connection.pgconn.send_query(watch.encode())
        ctypes.PyDLL(None).sleep(5)
        assert connection.pgconn.get_result().error_message == b""
        connection.pgconn.finish()
    await lease.release()
    await until(lambda: not standbys(psutil.Process()))


@on_linux
@pytest.mark.parametrize("fate", ["frozen", "dead", "stuck for good"])
async def test_it_still_loses_the_lease_when(url, fate):
    patience = "2" if fate == "stuck for good" else "1000"
    command = sys.executable, "-c", GREEDY, url, patience
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        await process.stdout.readline()
        [standby] = standbys(psutil.Process(process.pid))
        held_since = query(url, "SELECT now()")
        await until(lambda: query(url, "SELECT seen_at FROM sam_replicas") > held_since)
        if fate != "stuck for good":
            process.send_signal(signal.SIGSTOP if fate == "frozen" else signal.SIGKILL)
        await until(lambda: query(url, ALIVE) == [(False,)])
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
    await until(lambda: not standby.is_running() or standby.status() == psutil.STATUS_ZOMBIE)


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

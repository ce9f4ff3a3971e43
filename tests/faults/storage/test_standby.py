"""A replica whose node holds the GIL keeps its leases. A frozen or dead one does not."""

import ctypes
import signal
import sys

import psutil
import psycopg
import pytest
from pydantic import SecretStr

from solace_agent_mesh_langgraph.settings.group import read_secret
from solace_agent_mesh_langgraph.storage.postgres import replica
from tests.faults.storage.tools import replica_process
from tests.runtime.storage.tools import query, request, until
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
    print("holding", flush=True)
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
    with replica_process(GREEDY, url, patience) as (process, printed):
        await until(lambda: "holding" in printed())
        [standby] = standbys(psutil.Process(process.pid))
        held_since = query(url, "SELECT now()")
        await until(lambda: query(url, "SELECT seen_at FROM sam_replicas") > held_since)
        if fate != "stuck for good":
            process.send_signal(signal.SIGSTOP if fate == "frozen" else signal.SIGKILL)
        await until(lambda: query(url, ALIVE) == [(False,)])
    await until(lambda: not standby.is_running() or standby.status() == psutil.STATUS_ZOMBIE)

"""Replicas on one Postgres that are killed, frozen, or cut off from it."""

import asyncio
import signal
import time

import pytest

from solace_agent_mesh_langgraph.storage.contract import LeaseLost
from solace_agent_mesh_langgraph.tasks import TurnRecord
from tests.faults.storage.tools import replica_process
from tests.runtime.storage.relay import Relay
from tests.runtime.storage.tools import (
    chain,
    note,
    outcome,
    query,
    request,
    run_turn,
    saved,
    until,
    write,
)

# Holds a thread and writes to it without a pause, until it is fenced out.
WRITER = """
import asyncio, sys
from solace_agent_mesh_langgraph.settings.storage import StorageSettings
from solace_agent_mesh_langgraph.storage import make_storage
from solace_agent_mesh_langgraph.storage.contract import LeaseLost
from tests.runtime.storage.tools import request, write

async def main():
    settings = StorageSettings(database_url=sys.argv[1], lease_seconds=1)
    store = make_storage(settings, "Agent", "acme")
    await store.open()
    await store.accept(request("other", "accepted"))
    lease = await store.claim(request("chat", "held"))
    print("holding", flush=True)
    try:
        while True:
            await write(lease)
    except LeaseLost:
        print(await lease.stopped, flush=True)

asyncio.run(main())
"""


@pytest.fixture
async def writer(url):
    with replica_process(WRITER, url) as (process, printed):
        await until(lambda: "holding" in printed())
        process.printed = printed
        yield process


async def test_a_killed_replicas_turns_are_taken_up(url, open_store, writer):
    store = await open_store(url)
    writer.kill()
    abandoned = await until(lambda: store.abandoned(10))
    assert [message.task_id for message in abandoned] == ["accepted", "held"]
    assert (await store.claim(request())).turn == TurnRecord(abandoned[1], None, 2)


async def test_a_frozen_replica_cannot_overwrite_its_successor(url, open_store, writer):
    store, message = await open_store(url), request()
    writer.send_signal(signal.SIGSTOP)
    lease = await until(lambda: store.claim(message))
    last = await write(lease)
    writer.send_signal(signal.SIGCONT)
    await until(lambda: "lost" in writer.printed())
    await lease.finish(outcome())
    assert (await saved(store, message)).config == last


async def test_a_blocked_event_loop_keeps_its_leases(url, open_store):
    store = await open_store(url, lease_seconds=2)
    await store.claim(request())
    time.sleep(3)
    assert query(url, "SELECT seen_at + lease > now() FROM sam_replicas") == [(True,)]


@pytest.mark.parametrize("crash", [False, True])
async def test_a_database_restart_loses_nothing_and_robs_nobody(
    postgres_server, url, open_store, crash
):
    async with Relay(url) as relay:
        owner = await open_store(relay.url, lease_seconds=4)
        other = await open_store(url, lease_seconds=4)
        lease = await owner.claim(request())
        relay.cut_off = True
        await asyncio.to_thread(postgres_server.stop, crash=crash)
        await until(lambda: not other.ready)
        meanwhile = asyncio.create_task(run_turn(other, chain(note), {"log": []}, request("new")))
        finishing = asyncio.create_task(lease.finish(outcome()))
        await asyncio.sleep(4)  # long enough for every lease to expire
        await asyncio.to_thread(postgres_server.start)
        await until(lambda: other.ready)
        assert await other.claim(request()) is None
        relay.cut_off = False
        await finishing
        assert (await meanwhile)["log"] == ["noted"]
        await owner.close()


async def test_a_silent_connection_is_replaced(url, open_store):
    async with Relay(url) as relay:
        store = await open_store(relay.url, lease_seconds=1)
        lease = await store.claim(request())
        relay.silence()
        await lease.finish(outcome())
        before = query(url, "SELECT now()")
        await until(lambda: query(url, "SELECT seen_at FROM sam_replicas") > before)
        await store.close()


async def test_closing_does_not_wait_for_a_database_that_is_away(postgres_server, url, open_store):
    store = await open_store(url)
    lease = await store.claim(request())
    await asyncio.to_thread(postgres_server.stop)
    finishing = asyncio.create_task(lease.finish(outcome()))
    await store.close()
    with pytest.raises(LeaseLost):
        await finishing

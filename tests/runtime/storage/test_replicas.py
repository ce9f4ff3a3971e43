"""Several replicas on one Postgres, and the faults that they live through."""

import asyncio
import signal
import sys
import time

import psycopg
import pytest
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.types import Command

from solace_agent_mesh_langgraph.storage.contract import LeaseLost
from solace_agent_mesh_langgraph.tasks import PeerContext, TurnRecord
from tests.runtime.storage.relay import Relay
from tests.runtime.storage.tools import (
    TABLES,
    ask,
    chain,
    note,
    outcome,
    query,
    request,
    row_counts,
    run_turn,
    saved,
    until,
    write,
)
from tests.support import ROOT
from tests.support.postgres import PgBouncer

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
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", WRITER, url),
        stdout=asyncio.subprocess.PIPE,
        cwd=ROOT,
    )
    assert await process.stdout.readline() == b"holding\n"
    yield process
    if process.returncode is None:
        process.kill()
    await process.wait()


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
    assert await writer.stdout.readline() == b"lost\n"
    await writer.wait()
    await lease.finish(outcome())
    assert (await saved(store, message)).config == last


async def test_turns_sent_to_two_replicas_at_once_run_one_by_one(url, open_store):
    stores = [await open_store(url), await open_store(url)]
    await asyncio.gather(*(run_turn(stores[n % 2], chain(note), {"log": [n]}) for n in range(10)))
    log = (await saved(stores[0], request())).checkpoint["channel_values"]["log"]
    assert sorted(log[::2]) == list(range(10))
    assert log[1::2] == ["noted"] * 10


async def test_questions_are_answered_on_any_replica(url, open_store):
    a, b, graph = await open_store(url), await open_store(url), chain(ask, ask)
    await run_turn(a, graph, {"log": []}, request(task="t"))
    await run_turn(b, graph, Command(resume="one"), request(task="t"))
    state = await run_turn(a, graph, Command(resume="two"), request(task="t"))
    assert state["log"] == ["one", "two"]
    assert len(await a.turns("t")) == 3
    assert await a.turns("t") == await b.turns("t")


@pytest.mark.parametrize("other", [{"agent": "Other"}, {"namespace": "acme/Agent"}])
async def test_agents_see_nothing_of_each_other(url, open_store, other):
    ours, theirs, message = await open_store(url), await open_store(url, **other), request()
    await run_turn(ours, chain(ask), {"log": []}, message)
    await (await ours.claim(request())).release()
    assert await theirs.turns(message.task_id) == await theirs.abandoned(9) == []
    assert await theirs.paused(message.conversation) == []
    assert await theirs.tasks("solace", "ann") == ([], 0)
    assert await saved(theirs, message) is None
    await theirs.erase(message.conversation)
    assert await (await open_store(url, namespace="acme/")).turns(message.task_id)


async def test_cancel_and_erase_reach_another_replica(url, open_store):
    owner, other = await open_store(url), await open_store(url)
    canceled, erased = await owner.claim(request("a")), await owner.claim(request("b"))
    await other.cancel(canceled.turn)
    await other.erase(erased.turn.request.conversation)
    with pytest.raises(LeaseLost):
        await write(erased)
    assert (await canceled.stopped, await erased.stopped) == ("canceled", "lost")


async def test_erasing_takes_the_chunks_of_a_conversation_that_has_only_branches(url, open_store):
    store = await open_store(url)
    await run_turn(store, chain(ask), {"log": ["long" * 999]}, request(branch="b"))
    query(url, "UPDATE sam_chunks SET thread_id = sam_main_thread(thread_id)")
    await store.erase("ann/chat")
    assert row_counts(url) == dict.fromkeys(TABLES, 0)


async def test_closing_frees_everything_at_once(url, open_store):
    leaving, staying = await open_store(url), await open_store(url)
    held, accepted = await leaving.claim(request()), request("other")
    await leaving.accept(accepted)
    assert await staying.abandoned(9) == []
    await leaving.close()
    assert await staying.abandoned(9) == [held.turn.request, accepted]
    assert (await staying.claim(held.turn.request)).turn.attempts == 1


async def test_a_blocked_event_loop_keeps_its_leases(url, open_store):
    store = await open_store(url, lease_seconds=2)
    await store.claim(request())
    time.sleep(3)
    assert query(url, "SELECT seen_at + lease > now() FROM sam_replicas") == [(True,)]


async def test_a_blocked_write_stalls_no_other_conversation_and_no_heartbeat(url, open_store):
    store = await open_store(url, pool_size=2)
    lease, other = await store.claim(request("slow")), await store.claim(request("slower"))
    with psycopg.connect(url) as blocker:
        blocker.execute("SELECT FROM sam_leases FOR UPDATE")
        blocked = [asyncio.create_task(write(lease))]
        assert (await run_turn(store, chain(note), {"log": []}))["log"] == ["noted"]
        blocked.append(asyncio.create_task(write(other)))  # now the pool is full
        before = query(url, "SELECT seen_at + interval '0.5 s' FROM sam_replicas")
        await until(lambda: query(url, "SELECT seen_at FROM sam_replicas") > before)
        assert not any(task.done() for task in blocked)
    await asyncio.gather(*blocked)


async def test_a_cancelled_claim_leaves_nothing_held(url, open_store):
    store, message = await open_store(url), request()
    with psycopg.connect(url) as blocker:
        blocker.execute("SELECT pg_advisory_xact_lock(sam_lock_key('acme/Agent/ann/chat'))")
        claiming = asyncio.create_task(store.claim(message))
        await until(lambda: query(url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        claiming.cancel()
        await asyncio.wait([claiming])
    assert await until(lambda: store.abandoned(9)) == [message]
    assert (await store.claim(message)).turn.attempts == 1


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


async def test_a_lost_reply_does_nothing_twice(url, open_store):
    async with Relay(url) as relay:
        store, message, ending = await open_store(relay.url), request(), outcome()

        async def losing(function, call):
            relay.lose_reply_to = function
            result = await call
            assert relay.lose_reply_to is None
            return result

        lease = await losing(b"sam_claim", store.claim(message))
        await losing(b"sam_release", lease.release())
        lease = await store.claim(message)
        await losing(b"sam_put_checkpoint", write(lease))
        await losing(b"sam_finish", lease.finish(ending))
        assert await losing(b"sam_settle", store.settle(request(), ending))
        assert await store.claim(message) == TurnRecord(message, ending, 1)
        peer = PeerContext("Peer", "c")
        await losing(b"sam_add_peer_context", store.add_peer_context(message, peer))
        assert await losing(b"sam_erase", store.erase(message.conversation)) == [peer]
        await store.close()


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


@pytest.mark.tools
async def test_replicas_start_and_work_through_pgbouncer(url, open_store):
    with PgBouncer(url) as bouncer:
        stores = await asyncio.gather(*(open_store(bouncer.url) for _ in range(3)))
        states = await asyncio.gather(
            *(
                run_turn(stores[n % 3], chain(note), {"log": [n]}, request(str(n)))
                for n in range(50)
            )
        )
        assert [state["log"] for state in states] == [[n, "noted"] for n in range(50)]
        lease = await stores[0].claim(request())
        assert await stores[1].claim(request()) is None
        await stores[1].cancel(lease.turn)
        assert await lease.stopped == "canceled"
        await asyncio.gather(*(store.close() for store in stores))


async def test_retention_empties_every_table(url, open_store):
    store = await open_store(url, retention_days=0)
    await run_turn(store, chain(ask), {"log": ["long" * 999]}, request("paused"))
    await store.add_peer_context(request(), PeerContext("Peer", "c"))
    await run_turn(store, chain(note), {"log": []})
    for n in range(250):
        await store.settle(request(str(n)), outcome("rejected"))
    await asyncio.gather(*(open_store(url, retention_days=0.1 / 86400) for _ in range(2)))
    await until(lambda: row_counts(url) == dict.fromkeys(TABLES, 0))


async def test_langgraphs_own_saver_reads_an_unchunked_thread(url, open_store):
    await run_turn(await open_store(url), chain(note, ask), {"log": ["hi" * 999]})
    query(url, "SELECT sam_unchunk('acme/Agent/ann/chat')")
    async with AsyncPostgresSaver.from_conn_string(url) as saver:
        await saver.setup()
        graph = chain(note, ask).compile(checkpointer=saver)
        state = await graph.aget_state({"configurable": {"thread_id": "acme/Agent/ann/chat"}})
    assert state.values == {"log": ["hi" * 999, "noted"]}
    assert state.interrupts[0].value == "well?"

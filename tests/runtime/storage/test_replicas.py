"""Several replicas on one Postgres. Those that die or freeze are in tests/faults/storage."""

import asyncio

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
from tests.support.postgres import PgBouncer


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

"""Replicas on one database, which may be pooled or go away."""

import asyncio

import psycopg
import pytest

from tests.faults.replicas.cluster import LEASE_SECONDS, Cluster, history
from tests.support.broker import Relay
from tests.support.exchange import until
from tests.support.postgres import PgBouncer, PostgresServer


async def test_replicas_start_together_and_take_turns_in_one_conversation(cluster, mesh):
    await cluster.start("a", "b", "c")
    with psycopg.connect(cluster.env["SAM_DATABASE_URL"]) as database:
        assert not database.execute("SELECT FROM pg_index WHERE NOT indisvalid").fetchall()
    texts = [f"turn {number}" for number in range(12)]
    turns = await asyncio.gather(*(mesh.ask(text, context="shared") for text in texts))
    assert {turn.text for turn in turns} == {"done by a", "done by b", "done by c"}
    said = await history(mesh, "shared")
    kept = [said[start : start + 3] for start in range(0, len(said), 3)]
    expected = [[text, "first done", turn.text] for text, turn in zip(texts, turns, strict=True)]
    assert sorted(kept) == sorted(expected)


@pytest.mark.tools
async def test_it_works_through_pgbouncer_in_transaction_mode(cluster, mesh):
    async def converse():
        context = (await mesh.ask("two_nodes")).context_id
        await mesh.ask("one", context=context)
        return (await mesh.ask("two", context=context)).text

    with PgBouncer(cluster.env["SAM_DATABASE_URL"]) as bouncer:
        cluster.env |= {"SAM_DATABASE_URL": bouncer.url}
        replicas = dict(zip("ab", await cluster.start("a", "b"), strict=True))
        assert await asyncio.gather(*(converse() for _ in range(50))) == ["one then two"] * 50
        assert not any("WARNING" in each.log or "ERROR" in each.log for each in replicas.values())
        held = await mesh.send("hold")
        [step] = await cluster.holding(1)
        replicas[step.replica].kill()
        await cluster.holding(2)
        await mesh.cancel(held.task_id)
        assert (await held.ended()).state == "canceled"


async def test_a_database_restart_delays_work_and_loses_none(site, mesh, tmp_path):
    with PostgresServer() as postgres, Cluster(site, postgres.url(), tmp_path) as cluster:
        replicas = await cluster.start("a", "b")
        sent = {f"hold {number}": await mesh.send(f"hold {number}") for number in range(6)}
        await cluster.holding(6)
        await asyncio.to_thread(postgres.stop, crash=True)
        cluster.open_gate("a", "b")
        sent["meanwhile"] = await mesh.send("meanwhile")
        await asyncio.sleep(LEASE_SECONDS + 1)  # the outage outlasts every lease
        assert not any(each.replies for each in sent.values())
        await asyncio.to_thread(postgres.start)
        for text, each in sent.items():
            assert (await each.ended()).state == "completed"
            assert await history(mesh, each.context_id) == [text, "first done", each.text]
            assert len(cluster.steps("first", text)) == 1
        assert [replica.process.poll() for replica in replicas] == [None, None]


async def test_a_replica_cut_off_from_the_database_gives_way(cluster, mesh, postgres_server):
    with Relay(postgres_server.port) as relay:
        url = cluster.env["SAM_DATABASE_URL"].replace(f":{relay.target_port}/", f":{relay.port}/")
        a = await cluster.start("a", SAM_DATABASE_URL=url)
        asked = await mesh.send("hold")
        await cluster.holding(1)
        relay.cut(refuse_for=float("inf"))
        cluster.open_gate("a", "b")
        await cluster.start("b")
        assert (await asked.ended()).text == "done by b"
        relay.accept()
        await until(lambda: "Task completed" in a.log)
        assert await history(mesh, asked.context_id) == ["hold", "first done", "done by b"]
        assert all(reply == asked.replies[0] for reply in asked.replies)

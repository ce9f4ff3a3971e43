"""The shared queue holds the backlog, and takes back what a replica does not finish."""

import asyncio
import signal
import time
from collections import Counter

import psutil

from tests.faults.replicas.cluster import Cluster, history
from tests.runtime.telemetry.watching import Probe
from tests.support.broker import BrokerProcess
from tests.support.exchange import until
from tests.support.fixtures import Site


async def test_requests_sent_while_all_are_down_are_served_unless_expired(cluster, mesh):
    cluster.env["SAM_QUEUE_TTL_MS"] = 300_000
    assert (await cluster.start("a")).stop() == 0
    fresh = await mesh.send("fresh")
    stale = await mesh.send("stale", properties={"timestamp": int((time.time() - 301) * 1000)})
    await cluster.start("b")
    assert (await fresh.ended()).text == "done by b"
    assert (await stale.ended()).state == "failed"
    assert "more than 300 seconds" in stale.text
    assert cluster.ran("stale") == []


async def test_the_backlog_spreads_and_a_cancel_passes_it(cluster, mesh):
    replicas = await cluster.start("a", "b", SAM_MAX_CONCURRENT_REQUESTS=2)
    sent = {f"hold {number}": await mesh.send(f"hold {number}") for number in range(4)}
    running = await cluster.holding(4)
    sent |= {f"hold {number}": await mesh.send(f"hold {number}") for number in range(4, 40)}
    assert Counter(step.replica for step in running) == {"a": 2, "b": 2}
    for replica in replicas:
        assert (await Probe(replica).metrics())["sam_tasks_in_flight"] == 2

    for text in ("hold 0", "hold 39"):  # one that runs, and the last on the queue
        await mesh.cancel(sent[text].task_id)
        began = time.monotonic()
        assert (await sent[text].ended()).state == "canceled"
        print(f"Canceled {text!r} in {time.monotonic() - began:.3f} s")
    cluster.open_gate("a", "b")
    states = Counter([(await each.ended()).state for each in sent.values()])
    assert states == {"canceled": 2, "completed": 38}
    await mesh.ask("last")
    assert cluster.ran("hold 39") == []
    assert [len(each.replies) for each in sent.values()] == [1] * 40


async def test_memory_stays_flat_under_a_burst_of_10_000(postgres_server, tmp_path):
    with (
        BrokerProcess() as broker,
        Site(broker.url) as site,
        Cluster(site, postgres_server.new_database(), tmp_path) as cluster,
    ):
        replica = await cluster.start("a", SAM_MAX_CONCURRENT_REQUESTS=4, SAM_LEASE_SECONDS=10)
        memory = psutil.Process(replica.process.pid).memory_info
        async with site.caller() as mesh:
            running = [await mesh.send("hold") for _ in range(4)]
            await cluster.holding(4)
            before = memory().rss
            for _ in range(100):  # 60 MB in all
                await asyncio.gather(*(mesh.send("hold " + "x" * 6000) for _ in range(100)))
            await mesh.cancel(running[0].task_id)
            await cluster.holding(5)
            growth = (memory().rss - before) / 1e6
            print(f"Memory grew by {growth:.1f} MB")
            assert growth < 25
            assert (await Probe(replica).metrics())["sam_tasks_in_flight"] == 4


async def test_a_busy_conversation_starves_no_other(cluster, mesh):
    await cluster.start("a", "b", SAM_MAX_CONCURRENT_REQUESTS=2)
    busy = [await mesh.send(f"hold {number}", context="busy") for number in range(30)]
    assert (await mesh.ask("other")).state == "completed"
    assert len(await cluster.holding(1)) == 1
    cluster.open_gate("a", "b")
    assert [(await each.ended()).state for each in busy] == ["completed"] * 30


async def test_sigterm_hands_back_work_that_outlasts_the_grace_period(cluster, mesh):
    # Neither an expired lease nor a second attempt can explain the outcome.
    cluster.env |= {"SAM_LEASE_SECONDS": 600, "SAM_MAX_ATTEMPTS": 1}
    a = await cluster.start("a", SAM_SHUTDOWN_GRACE_SECONDS=0.2)
    running = await mesh.send("hold")
    await cluster.holding(1)
    waiting = await mesh.send("next", context=running.context_id)
    await until(lambda: waiting.updates)
    assert a.stop() == 0
    assert not running.replies + waiting.replies
    cluster.open_gate("b")
    await cluster.start("b")
    assert [(await each.ended()).text for each in (running, waiting)] == ["done by b"] * 2
    assert cluster.ran("hold") == ["first on a", "hold on a", "hold on b"]
    assert (await history(mesh, running.context_id))[::3] == ["hold", "next"]


async def test_work_handed_back_between_a_node_and_its_edge_is_not_cut_short(cluster, mesh):
    a = await cluster.start("a", SAM_SHUTDOWN_GRACE_SECONDS=0)
    asked = await mesh.send("ponder")
    await cluster.holding(1)
    assert a.stop() == 0
    cluster.open_gate("b")
    await cluster.start("b")
    assert (await asked.ended()).text == "done by b"
    assert await history(mesh, asked.context_id) == ["ponder", "first done", "done by b"]


async def test_a_provisioned_queue_needs_no_right_to_create_one(postgres_server, tmp_path):
    queues = {"orders": ["shop/a2a/v1/agent/request/Tester"]}
    with BrokerProcess(queues=queues, forbid_queues="durable") as broker, Site(broker.url) as site:
        site.namespace = "shop"
        with Cluster(site, postgres_server.new_database(), tmp_path) as cluster:
            async with site.caller() as mesh:
                early = await mesh.send("before any replica")
                unprovisioned = cluster.launch("a", SAM_QUEUE_TYPE="shared")
                await cluster.start("b", SAM_QUEUE_NAME="orders")
                assert (await early.ended()).text == "done by b"
            assert unprovisioned.wait() == 1
            assert "SAM_QUEUE_NAME" in unprovisioned.log


async def test_a_refused_reply_is_retried_even_through_sigterm(postgres_server, tmp_path):
    refusals = {"refuse_publish": ["*/a2a/v1/gateway/response/>"], "refuse_count": 4}
    with (
        BrokerProcess(**refusals) as broker,
        Site(broker.url) as site,
        Cluster(site, postgres_server.new_database(), tmp_path) as cluster,
    ):
        replica = await cluster.start("a")
        async with site.caller() as mesh:
            asked = await mesh.send("hi")
            await until(lambda: "The broker refused a reply" in replica.log)
            replica.signal(signal.SIGTERM)
            assert (await asked.ended()).text == "done by a"
        assert replica.wait() == 0
        assert cluster.ran("hi") == ["first on a", "second on a"]


async def test_a_change_from_a_temporary_queue_runs_nothing_twice(cluster, mesh):
    old = await cluster.start("old", SAM_QUEUE_TYPE="temporary", SAM_DATABASE_URL="")
    new = cluster.launch("new")
    await asyncio.to_thread(new.wait_for_log, "runs on a temporary queue")
    assert await Probe(new).status("/readyz") == 200  # or a rolling update would not go on
    assert (await mesh.ask("before")).text == "done by old"
    assert await asyncio.to_thread(old.stop) == 0
    await asyncio.to_thread(new.wait_for_log, new.ready)
    assert (await mesh.ask("after")).text == "done by new"
    assert [step.replica for step in cluster.steps("first")] == ["old", "new"]

"""A replica dies or freezes, and another carries on."""

import asyncio
import itertools
import signal
import time
from pathlib import Path

import pytest

from tests.faults.replicas.cluster import AGENT, Cluster, history
from tests.runtime.telemetry.watching import Probe
from tests.support.exchange import until
from tests.support.fixtures import AGENTS, Site

STALLING = [str(Path(__file__).with_name("stalling.py")), "run", str(AGENT)]
WRITES = range(1, 13)  # more than any turn here makes


async def test_a_redelivered_request_resumes_and_a_repeat_gets_the_stored_reply(cluster, mesh):
    a = await cluster.start("a")
    asked = await mesh.send("hold")
    await cluster.holding(1)
    a.kill()
    cluster.open_gate("b")
    b = await cluster.start("b")
    assert (await asked.ended()).text == "done by b"

    await Probe(b).idle_metrics()
    repeat = await mesh.ask("hold", task_id=asked.task_id, context=asked.context_id)
    assert repeat.replies == asked.replies[:1]
    assert cluster.ran("hold") == ["first on a", "hold on a", "hold on b"]
    assert await history(mesh, asked.context_id) == ["hold", "first done", "done by b"]
    assert (await Probe(b).idle_metrics())["sam_redeliveries_total resumed"] == 1


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGTERM"])
async def test_a_stop_before_any_write_doubles_no_message_and_misplaces_no_answer(
    cluster, mesh, fault
):
    a = await cluster.start("a", command=STALLING, SAM_SHUTDOWN_GRACE_SECONDS=0)
    shapes = ("one_node", "two_nodes", "inner_node", "inner_nodes")

    async def stalled(text, write, context=None):
        sent = await mesh.send(text, context=context, metadata={"stall_at": write})
        await until(lambda: sent.replies or (cluster.folder / f"stalled-{sent.task_id}").exists())
        return sent

    async def answer_stalled(shape, write, earlier=()):
        context = (await mesh.ask(shape)).context_id
        for answer in earlier:
            await mesh.ask(answer, context=context)
        return await stalled("two" if earlier else "one", write, context)

    cases = list(itertools.product(shapes, WRITES))
    plain = await asyncio.gather(*(stalled(f"plain {write}", write) for write in WRITES))
    first = await asyncio.gather(*(answer_stalled(*case) for case in cases))
    last = await asyncio.gather(*(answer_stalled(*case, ["one"]) for case in cases))
    for turns in (plain, first, last):
        finished = [bool(each.replies) for each in turns]
        assert not any(finished[:: len(WRITES)]) and all(finished[len(WRITES) - 1 :: len(WRITES)])
    a.signal(signal.Signals[fault])
    await cluster.start("b")

    for write, sent in zip(WRITES, plain, strict=True):
        await sent.ended()
        assert await history(mesh, sent.context_id) == [f"plain {write}", "first done", sent.text]
    for case, sent in zip(cases, first, strict=True):
        assert (await sent.ended()).text.endswith("Second?"), case
        assert (await mesh.ask("two", context=sent.context_id)).text == "one then two", case
    for case, sent in zip(cases, last, strict=True):
        assert (await sent.ended()).text == "one then two", case


async def test_a_request_that_keeps_killing_its_replica_fails_alone(cluster, mesh):
    cluster.env |= {"SAM_MAX_ATTEMPTS": 2}
    replica = await cluster.start("a")
    bystanders = [await mesh.send("slow") for _ in range(2)]
    await until(lambda: len(cluster.steps("slow")) == 2)
    poison = await mesh.send("crash")
    for _ in range(2):
        assert await asyncio.to_thread(replica.wait) == 3
        replica = cluster.launch("a")
    assert (await poison.ended()).state == "failed"
    assert "started 2 times" in poison.text
    assert cluster.ran("crash") == ["first on a", "crash on a", "crash on a"]
    assert [(await each.ended()).state for each in bystanders] == ["completed"] * 2
    assert (await mesh.ask("next", context=poison.context_id)).text == "done by a"


async def test_a_frozen_replica_cannot_overwrite_its_successor(cluster, mesh):
    a = await cluster.start("a")
    asked = await mesh.send("hold")
    await cluster.holding(1)
    a.signal(signal.SIGSTOP)
    cluster.open_gate("a", "b")
    await cluster.start("b")
    assert (await asked.ended()).text == "done by b"
    assert (await mesh.ask("history", context="elsewhere", stream=False)).state == "completed"

    a.signal(signal.SIGCONT)
    await asyncio.to_thread(a.wait_for_log, "taken the task over")
    await Probe(a).idle_metrics()
    assert await history(mesh, asked.context_id) == ["hold", "first done", "done by b"]
    assert all(reply == asked.replies[0] for reply in asked.replies)


async def test_a_kill_in_a_tool_call_leaves_a_history_that_models_accept(cluster, mesh):
    tools = {"graph": "tools.py:graph", "directory": AGENTS}
    a = await cluster.start("a", **tools)
    resumed = await (await mesh.send('[["wait", {"seconds": 2}]]')).reached("waiting")
    canceled = await (await mesh.send('[["wait", {"seconds": 60}]]')).reached("waiting")
    a.kill()
    await mesh.cancel(canceled.task_id)
    hellos = [await mesh.send("hello", context=each.context_id) for each in (resumed, canceled)]
    await cluster.start("b", **tools)
    assert (await resumed.ended()).text == "Results: waited"
    assert (await canceled.ended()).state == "canceled"
    assert [(await each.ended()).text for each in hellos] == ["Heard hello"] * 2


async def test_a_question_is_answered_on_another_replica_after_all_restart(cluster, mesh):
    a = await cluster.start("a")
    context = (await mesh.ask("one_node")).context_id
    assert a.stop() == 0
    b = await cluster.start("b")
    assert (await mesh.ask("one", context=context)).text == "Second?"
    b.kill()
    await cluster.start("a")
    assert (await mesh.ask("two", context=context)).text == "one then two"
    assert cluster.ran("one_node") == ["first on a"]


async def test_by_default_another_replica_carries_on_within_15_seconds(
    broker_url, postgres_server, tmp_path
):
    async def takeover(fault):
        database, folder = postgres_server.new_database(), tmp_path / fault.name
        with Site(broker_url) as site, Cluster(site, database, folder) as cluster:
            del cluster.env["SAM_LEASE_SECONDS"]
            replicas = dict(zip("ab", await cluster.start("a", "b"), strict=True))
            async with site.caller() as mesh:
                await mesh.send("hold")
                [held] = await cluster.holding(1)
                replicas[held.replica].signal(fault)
                struck = time.time()
                return (await cluster.holding(2))[1].time - struck

    killed, frozen = await asyncio.gather(takeover(signal.SIGKILL), takeover(signal.SIGSTOP))
    print(f"Takeover: {killed:.1f} s after SIGKILL, {frozen:.1f} s after SIGSTOP")
    assert max(killed, frozen) < 15

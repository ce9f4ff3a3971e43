"""Without Postgres one copy works at a time, and the durable queue keeps what it leaves."""

import asyncio
import signal
import time

import pytest

from tests.faults.replicas.cluster import Cluster, history
from tests.runtime.telemetry.watching import Probe
from tests.support.broker import BrokerProcess, Relay, free_port
from tests.support.exchange import until
from tests.support.fixtures import Site
from tests.support.http import HttpCaller

WAITS = "so this one waits"


@pytest.fixture
def copies(site, tmp_path):
    """Each has a state folder of its own, unless it is given one."""
    with Cluster(site, "", tmp_path) as copies:
        yield copies


def hours_ago(hours):
    return {"timestamp": int((time.time() - hours * 3600) * 1000)}


async def waiting(copies, name, **env):
    copy = copies.launch(name, **env)
    await asyncio.to_thread(copy.wait_for_log, WAITS)
    await Probe(copy).becomes("/readyz", 200)  # or a rolling update would not go on
    assert await Probe(copy).status("/healthz") == 200
    return copy


async def test_a_restart_resumes_what_a_stop_gave_back_and_fails_only_what_waited_too_long(
    copies, mesh, tmp_path
):
    copies.env |= {"AGENT_STATE_DIR": tmp_path / "state", "SAM_SHUTDOWN_GRACE_SECONDS": 0}
    a = await copies.start("a")
    # To a running agent, an old timestamp shows only that the sender's clock is slow.
    begun = await mesh.send("hold", properties=hours_ago(2))
    await copies.holding(1)
    assert await asyncio.to_thread(a.stop) == 0
    stale = await mesh.send("stale", properties=hours_ago(1.1))
    fresh = await mesh.send("fresh", properties=hours_ago(0.9))
    assert not begun.replies

    copies.open_gate("b")
    await copies.start("b")
    assert [(await each.ended()).text for each in (begun, fresh)] == ["done by b"] * 2
    assert copies.ran("hold") == ["first on a", "hold on a", "hold on b"]
    assert (await stale.ended()).state == "failed" and "more than an hour" in stale.text
    assert copies.ran("stale") == []


async def test_a_request_that_comes_again_after_its_turn_ended_runs_nothing(
    site, copies, mesh, tmp_path
):
    copies.env["AGENT_STATE_DIR"] = tmp_path / "state"
    with Relay(int(site.url.rpartition(":")[2])) as relay:
        a = await copies.start("a", SOLACE_BROKER_URL=relay.url)
        asked = await mesh.send("hold")
        await copies.holding(1)
        relay.withhold_replies()  # with no receipt for its reply, it does not acknowledge
        copies.open_gate("a")
        await asked.ended()
        a.kill()
    await copies.start("b")
    await until(lambda: len(asked.replies) == 2)
    assert asked.replies[0] == asked.replies[1]
    assert copies.ran("hold") == ["first on a", "hold on a"]


async def test_a_copy_on_the_same_folder_waits_and_goes_on_after_a_crash(copies, mesh, tmp_path):
    copies.env["AGENT_STATE_DIR"] = tmp_path / "state"
    a = await copies.start("a")
    await waiting(copies, "b")
    asked = await mesh.send("hold")
    await copies.holding(1)
    copies.open_gate("b")
    a.kill()
    assert (await asked.ended()).text == "done by b"
    assert copies.ran("hold") == ["first on a", "hold on a", "hold on b"]


async def test_a_cancel_reaches_a_task_while_its_agent_drains(copies, mesh):
    a = await copies.start("a")
    held = await mesh.send("hold")
    await copies.holding(1)
    a.signal(signal.SIGTERM)
    await asyncio.to_thread(a.wait_for_log, "Stopping")
    while not held.replies:  # the first may come before the agent listens for it
        await mesh.cancel(held.task_id)
        await asyncio.sleep(0.2)
        assert a.process.poll() is None or held.replies
    assert held.state == "canceled"


async def test_a_copy_that_returns_drops_what_another_folder_has_answered(copies, mesh, tmp_path):
    a = await copies.start("a", AGENT_STATE_DIR=tmp_path / "a")
    asked = await mesh.send("hold", context="chat")
    await copies.holding(1)
    a.kill()
    for name in ("b", "a2"):
        copies.open_gate(name)
    b = await copies.start("b")
    assert (await asked.ended()).text == "done by b"
    await waiting(copies, "a2", AGENT_STATE_DIR=tmp_path / "a")
    await asyncio.to_thread(b.stop)
    assert (await mesh.ask("next", context="chat")).text == "done by a2"
    assert len(asked.replies) == 1 and "hold on a2" not in copies.ran("hold")


async def test_a_copy_on_another_folder_does_nothing_until_the_first_has_finished(copies, mesh):
    copies.env |= {"SAM_DISCOVERY_INTERVAL_SECONDS": 0.1, "SAM_STARTUP_WAIT_SECONDS": 100}
    a, port = await copies.start("a"), free_port()
    b = copies.launch("b", SAM_TRANSPORTS="solace,http", SAM_HTTP_PORT=port)
    await asyncio.to_thread(b.wait_for_log, "speaks A2A")
    async with HttpCaller(f"http://127.0.0.1:{port}") as http:
        assert (await http.ask("early")).response.status_code == 503
        assert [(await mesh.ask("hi")).text for _ in range(4)] == ["done by a"] * 4
        held = await mesh.send("hold")
        await copies.holding(1)
        await mesh.card()
        await until(lambda: len(mesh.cards) > 5)
        assert len({card.properties["instance_id"] for card in mesh.cards}) == 1

        a.signal(signal.SIGTERM)
        await asyncio.to_thread(a.wait_for_log, "Stopping")
        late = await mesh.send("late")
        await asyncio.sleep(5)  # longer than a takeover
        assert b.ready not in b.log
        copies.open_gate("a")
        assert [(await each.ended()).text for each in (held, late)] == ["done by a", "done by b"]
        assert (await http.ask("now")).text == "done by b"
    assert b.log.count(WAITS) == 1 and copies.ran("early") == []


async def test_the_holder_keeps_the_lock_through_a_cut_but_yields_to_a_successor(
    site, copies, mesh
):
    with Relay(int(site.url.rpartition(":")[2])) as relay:
        a = await copies.start("a", SOLACE_BROKER_URL=relay.url)
        b = await waiting(copies, "b")
        relay.cut()
        await asyncio.to_thread(a.wait_for_log, "Connected to", times=2)
        assert (await mesh.ask("hi")).text == "done by a"

        relay.cut(refuse_for=float("inf"))
        assert (await mesh.ask("hi")).text == "done by b"
        relay.accept()
        await asyncio.to_thread(a.wait_for_log, "Connected to", times=3)
        assert [(await mesh.ask("hi")).text for _ in range(4)] == ["done by b"] * 4
        await asyncio.to_thread(a.wait_for_log, WAITS)
        b.kill()
        assert (await mesh.ask("hi")).text == "done by a"


async def test_one_pod_to_replicas_and_back_loses_no_request(copies, mesh, postgres_server):
    database = {"SAM_DATABASE_URL": postgres_server.new_database()}
    single = await copies.start("single")
    replicas = await asyncio.gather(*(waiting(copies, name, **database) for name in "ab"))
    assert [(await mesh.ask("hi")).text for _ in range(3)] == ["done by single"] * 3
    assert await asyncio.to_thread(single.stop) == 0
    assert (await mesh.ask("between", context="c")).text in ("done by a", "done by b")
    for replica in replicas:
        await asyncio.to_thread(replica.wait_for_log, replica.ready)

    stray = await waiting(copies, "stray")
    assert "Replicas of this agent are running" in stray.log
    assert await asyncio.to_thread(replicas[0].stop) == 0
    await copies.start("c", **database)  # the copy that waits holds up no replica
    assert (await history(mesh, "c"))[0] == "between" and stray.ready not in stray.log
    for copy in copies.launched:
        if copy is not stray:
            copy.kill()
    assert (await mesh.ask("hi")).text == "done by stray"


async def test_where_durable_queues_are_forbidden_it_says_the_cost_and_one_copy_works(tmp_path):
    with (
        BrokerProcess(forbid_queues="durable") as broker,
        Site(broker.url) as site,
        Cluster(site, "", tmp_path) as copies,
    ):
        a = await copies.start("a", SAM_SHUTDOWN_GRACE_SECONDS=0)
        assert "sent while it is down are lost" in a.log
        b = await waiting(copies, "b")
        async with site.caller() as mesh:
            held = await mesh.send("hold")
            await copies.holding(1)
            assert await asyncio.to_thread(a.stop) == 0
            assert "shut down" in (await held.ended()).text  # since no queue would bring it back
            await asyncio.to_thread(b.wait_for_log, b.ready)
            assert (await mesh.ask("hi")).text == "done by b"
        assert copies.ran("hold") == ["first on a", "hold on a"]


@pytest.mark.parametrize("has_lock", [True, False])
async def test_on_an_administrators_exclusive_queue_one_copy_works(tmp_path, has_lock):
    queues = {"orders": ["shop/a2a/v1/agent/request/Tester"]}
    queues |= {"orders/lock": ["unused"]} if has_lock else {}
    with (
        BrokerProcess(queues=queues, exclusive_queues=True, forbid_queues="durable") as broker,
        Site(broker.url) as site,
        Cluster(site, "", tmp_path) as copies,
    ):
        site.namespace, copies.env["SAM_QUEUE_NAME"] = "shop", "orders"
        a = await copies.start("a")
        assert ("refuses the lock 'orders/lock'" in a.log) != has_lock
        await waiting(copies, "b")
        a.kill()
        async with site.caller() as mesh:
            assert (await mesh.ask("hi")).text == "done by b"


async def test_a_temporary_queue_waits_for_a_durable_one_and_warns_that_it_is_left(copies, mesh):
    a = await copies.start("a")
    b = await waiting(copies, "b", SAM_QUEUE_TYPE="temporary")
    await mesh.ask("hi")
    a.kill()
    await asyncio.to_thread(b.wait_for_log, b.ready)
    assert "sam-langgraph queue remove" in b.log
    assert copies.ran("hi") == ["first on a", "second on a"]

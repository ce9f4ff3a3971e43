"""A replica that has lost its database, or the right to connect to it."""

import asyncio

import pytest

from tests.faults.replicas.cluster import Cluster
from tests.runtime.storage.conftest import open_store  # noqa: F401
from tests.runtime.telemetry.watching import Probe
from tests.support.broker import Relay
from tests.support.exchange import until
from tests.support.http import HttpAgent
from tests.support.postgres import RotatingLogin


async def test_a_replica_that_gets_no_connection_leaves_all_work_to_others(
    site, mesh, postgres_server, tmp_path
):
    url = postgres_server.new_database()
    login = RotatingLogin(url, tmp_path / "url")
    login.execute(f"ALTER ROLE {login.role} SUPERUSER")  # whichever replica makes the tables
    with Cluster(site, url, tmp_path) as cluster:
        a, _ = await asyncio.gather(
            cluster.start("a", SAM_DATABASE_URL=login.file.read_text()), cluster.start("b")
        )
        held = [await mesh.send("hold") for _ in range(2)]
        assert {step.replica for step in await cluster.holding(2)} == {"a", "b"}
        heartbeat = f"usename = '{login.role}' AND query LIKE '%sam_watches_on%'"
        await until(lambda: login.execute(f"SELECT 1 FROM pg_stat_activity WHERE {heartbeat}"))
        login.execute(f"ALTER ROLE {login.role} NOLOGIN")
        login.disconnect(sparing=heartbeat)
        cluster.open_gate("b")
        sent = [await send("hi") for send in (mesh.send, mesh.delegate) for _ in range(4)]
        reads = await asyncio.gather(*(mesh.get("unknown") for _ in range(2)))
        assert [read.error["message"] for read in reads] == ["Task not found."] * 2
        assert all([(await each.ended()).text.endswith("done by b") for each in sent + held])
        assert [await Probe(a).status(path) for path in ("/healthz", "/readyz")] == [200, 503]
        assert "Lost the database" not in a.log and "Leaving requests" in a.log
        assert {(await mesh.ask("later")).text for _ in range(4)} == {"done by b"}

        login.execute(f"ALTER ROLE {login.role} LOGIN")
        async with asyncio.timeout(30):
            while (await mesh.ask("again")).text != "done by a":
                pass
        assert len(cluster.steps("first", "hi")) == 8
        assert [len(each.replies) for each in sent] == [1] * 8


@pytest.mark.parametrize("was_used", [False, True])
async def test_a_store_that_gets_no_connection_makes_the_replica_unready(
    was_used,
    open_store,  # noqa: F811
    postgres_server,
    tmp_path,
):
    login, stores = RotatingLogin(postgres_server.new_database(), tmp_path / "url"), []
    storage = await open_store(
        login.file.read_text(), prepare=lambda storage: stores.append(storage.make_store({}))
    )
    sessions = f"FROM pg_stat_activity WHERE usename = '{login.role}'"
    await until(lambda: login.execute(f"SELECT 1 {sessions} AND query LIKE '%sam_watches_on%'"))
    others = [pid for (pid,) in login.execute(f"SELECT pid {sessions}")]
    if was_used:
        await stores[0].aput(("notes",), "first", {})
    login.execute(f"ALTER ROLE {login.role} NOLOGIN")
    login.disconnect(sparing=f"pid = ANY(ARRAY{others})")
    assert storage.ready

    writing = asyncio.create_task(stores[0].aput(("notes",), "second", {}))
    await until(lambda: not storage.ready)
    login.execute(f"ALTER ROLE {login.role} LOGIN")
    await writing
    assert storage.ready and await stores[0].aget(("notes",), "second")


async def test_timeouts_and_cancels_do_not_wait_for_the_database(site, mesh, postgres_server):
    with Relay(postgres_server.port) as relay:
        url = postgres_server.new_database().replace(f":{relay.target_port}/", f":{relay.port}/")
        agent = HttpAgent(
            SAM_TRANSPORTS="solace,http",
            SOLACE_BROKER_URL=site.url,
            SAM_NAMESPACE=site.namespace,
            SAM_DATABASE_URL=url,
            SAM_QUEUE_TYPE="temporary",  # a durable one keeps its requests for other replicas
            SAM_TASK_TIMEOUT_SECONDS=4,
        )
        with agent:
            async with agent.caller() as http:
                await mesh.ask("the first is slow")
                blocking = asyncio.create_task(http.ask("sleep 60", stream=False))
                while not (await http.call("tasks/list", {"status": "working"})).task["totalSize"]:
                    pass
                running, canceled = [await mesh.send("sleep 60") for _ in range(2)]
                await asyncio.gather(running.reached("sleeping"), canceled.reached("sleeping"))
                relay.cut(refuse_for=float("inf"))
                await mesh.cancel(canceled.task_id)
                timed_out = [running, await mesh.send("hi"), await mesh.delegate("hi")]
                for each in timed_out:
                    assert "timed out after 4 seconds" in (await each.ended()).text
                assert (await canceled.ended()).state == "canceled"
                assert (await blocking).response.status_code == 503

                relay.accept()
                await until(lambda: agent.log.count("Task failed") == 4)
                await until(lambda: "Task canceled" in agent.log)
                for each in (*timed_out, canceled):
                    assert (await mesh.get(each.task_id)).text == each.text
                    assert len(each.replies) == 1 and not each.late

"""A broker or a database that is away at start, and a broker that goes away beside HTTP."""

import asyncio

import httpx
import pytest

from solace_agent_mesh_langgraph.agent.loading import build_agent
from solace_agent_mesh_langgraph.app import runtime
from solace_agent_mesh_langgraph.app.runtime import Runtime
from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.settings.config import Config
from tests.support.broker import BrokerProcess, Relay, free_port
from tests.support.deployment import chain, say
from tests.support.exchange import until
from tests.support.http import HttpCaller
from tests.support.postgres import PASSWORD


async def test_it_waits_for_both_and_then_http_outlives_the_broker(site, mesh, postgres_server):
    port = free_port()
    with Relay(int(site.url.rpartition(":")[2])) as broker, Relay(postgres_server.port) as database:
        broker.refuse()
        database.refuse()
        url = postgres_server.new_database().replace(
            f":{database.target_port}/", f":{database.port}/"
        )
        agent = site.process(
            SOLACE_BROKER_URL=broker.url,
            SAM_DATABASE_URL=url,
            SAM_STARTUP_WAIT_SECONDS=100,
            SAM_TRANSPORTS="solace,http",
            SAM_HTTP_PORT=port,
            SAM_MAX_CONCURRENT_REQUESTS=1,
        )
        agent.ready = "cannot use the database"

        def probes():
            paths = "healthz", "readyz"
            return [httpx.get(f"http://127.0.0.1:{port}/{path}").status_code for path in paths]

        with agent:
            async with HttpCaller(f"http://127.0.0.1:{port}") as http:
                assert probes() == [200, 503]
                database.accept()
                await until(lambda: "Cannot connect to the broker" in agent.log)
                assert (await http.ask("hi")).text == "echo: hi" and probes() == [200, 503]
                broker.accept()
                await until(lambda: probes() == [200, 200])

                held = await (await mesh.send("sleep 1")).reached("sleeping")
                broker.cut(refuse_for=float("inf"))
                await until(lambda: "Lost the connection" in agent.log)
                async with asyncio.timeout(30):  # until the one slot's task has only its reply left
                    while (asked := await http.ask("hi")).response.is_error:
                        await asyncio.sleep(0.1)
                assert asked.text == "echo: hi" and probes() == [200, 200]
                broker.accept()
                assert (await held.ended()).text == "awake"
                assert (await mesh.ask("back")).text == "echo: back"


async def serve(stop=None, **variables):
    card = {"name": "A", "description": "d"}
    agent = await build_agent(chain(("a", lambda _: say("hi"))), card, "ns", None)
    config = Config.from_env({"SAM_STARTUP_WAIT_SECONDS": "100"} | variables)
    await asyncio.wait_for(Runtime([agent], config).serve(stop or asyncio.Event()), 30)


@pytest.fixture(params=["broker", "database"])
def nowhere(request, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("SOLACE_BROKER_URL", f"tcp://{address}")
    return {"SAM_DATABASE_URL": f"postgresql://{address}/x"} if request.param == "database" else {}


async def test_the_wait_ends_with_its_cause(nowhere, caplog):
    with pytest.raises(SetupError, match="SAM_DATABASE_URL" if nowhere else "SOLACE_BROKER_URL"):
        await serve(**nowhere, SAM_STARTUP_WAIT_SECONDS="0.9")
    assert caplog.text.count("Trying again") <= 1


async def test_a_name_that_does_not_resolve_is_logged_once(monkeypatch, caplog):
    monkeypatch.setenv("SOLACE_BROKER_URL", "tcp://no..name")  # malformed, so no server is asked
    with pytest.raises(SetupError, match="UNRESOLVED_HOST"):
        await serve(SAM_STARTUP_WAIT_SECONDS="1.4")
    assert caplog.text.count("Trying again") <= 1


async def test_a_stop_ends_the_wait(nowhere, caplog):
    serving = asyncio.create_task(serve(stop := asyncio.Event(), **nowhere))
    await until(lambda: "Trying again" in caplog.text)
    stop.set()
    await serving


async def test_a_wrong_password_is_not_waited_for(postgres_server, monkeypatch):
    with BrokerProcess(password="right") as broker:
        monkeypatch.setenv("SOLACE_BROKER_URL", broker.url)
        with pytest.raises(SetupError, match="password authentication failed"):
            await serve(SAM_DATABASE_URL=postgres_server.url().replace(PASSWORD, "wrong"))
        with pytest.raises(SetupError, match="refused the login"):
            await serve()


async def test_a_copy_that_finds_another_once_the_broker_is_there_stops_serving_http(
    site, monkeypatch, tmp_path, caplog
):
    await asyncio.to_thread(site.start)
    card, port, stop = {"name": "Tester", "description": "d"}, free_port(), asyncio.Event()
    agent = await build_agent(chain(("a", lambda _: say("hi"))), card, site.namespace, None)
    with Relay(int(site.url.rpartition(":")[2])) as broker:
        broker.refuse()
        monkeypatch.setenv("SOLACE_BROKER_URL", broker.url)
        settings = {
            "SAM_NAMESPACE": site.namespace,
            "SAM_STARTUP_WAIT_SECONDS": "100",
            "SAM_TRANSPORTS": "solace,http",
            "SAM_HTTP_PORT": str(port),
            "AGENT_STATE_DIR": str(tmp_path),
        }
        copy = Runtime([agent], Config.from_env(settings))
        serving = asyncio.create_task(copy.serve(stop))
        await until(lambda: "Trying again" in caplog.text)
        async with HttpCaller(f"http://127.0.0.1:{port}") as http:
            assert (await http.ask("hello")).text == "hi"
            broker.accept()
            await until(lambda: copy.ready)
            assert (await http.ask("hello")).response.status_code == 503
        monkeypatch.setattr(runtime, "READY_WHILE_WAITING_SECONDS", 0)
        assert not copy.ready
        stop.set()
        await serving

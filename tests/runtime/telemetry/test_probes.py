import asyncio
import signal
from pathlib import Path

import httpx
import pytest

from tests.runtime.telemetry.watching import Probe
from tests.support.broker import BrokerProcess, Relay
from tests.support.exchange import until
from tests.support.fixtures import Site
from tests.support.postgres import PostgresServer


async def test_a_broker_cut_fails_readiness_but_not_liveness():
    with BrokerProcess() as broker, Relay(broker.port) as relay, Site(broker.url) as site:
        probe = Probe(site.start(SOLACE_BROKER_URL=relay.url, SAM_HTTP_PORT=0))
        await probe.becomes("/readyz", 200)
        relay.cut(refuse_for=float("inf"))
        await probe.becomes("/readyz", 503)
        assert await probe.status("/healthz") == 200
        relay.accept()
        await probe.becomes("/readyz", 200)
        async with site.caller() as mesh:
            assert (await mesh.card())["name"] == "Tester"
            assert (await mesh.ask("hi")).text == "echo: hi"


async def test_a_database_stop_fails_readiness_but_not_liveness(site, mesh):
    with PostgresServer() as postgres:
        agent = site.start(SAM_DATABASE_URL=postgres.url(), SAM_LEASE_SECONDS=2, SAM_HTTP_PORT=0)
        probe = Probe(agent)
        await probe.becomes("/readyz", 200)
        await asyncio.to_thread(postgres.stop)
        await probe.becomes("/readyz", 503)
        assert await probe.status("/healthz") == 200
        await asyncio.to_thread(postgres.start)
        await probe.becomes("/readyz", 200)
        assert (await mesh.ask("hi")).text == "echo: hi"


async def test_a_drain_fails_readiness_but_not_liveness(site, mesh):
    agent = site.start(SAM_HTTP_PORT=0)
    probe = Probe(agent)
    running = await (await mesh.send("sleep 60")).reached("sleeping")
    assert await probe.status("/readyz") == 200
    agent.signal(signal.SIGTERM)
    await probe.becomes("/readyz", 503)
    assert await probe.status("/healthz") == 200
    assert not running.replies


async def test_a_blocked_loop_fails_liveness_but_a_busy_thread_does_not(site, mesh, tmp_path):
    agent = site.start(
        "stuck.py:graph", directory=Path(__file__).parent / "agents", SAM_HTTP_PORT=0
    )
    probe, flag = Probe(agent), tmp_path / "blocking"
    blocked = await mesh.send(f"in_thread {flag}")
    await until(flag.exists)
    assert await probe.status("/healthz") == 200
    flag.unlink()
    await blocked.ended()

    await mesh.send(f"on_loop {flag}")
    await until(flag.exists)
    with pytest.raises(httpx.TimeoutException):
        await probe.get("/healthz", timeout=1)
    flag.unlink()
    assert await probe.status("/healthz") == 200

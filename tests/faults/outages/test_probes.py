"""An outage fails readiness, but does not have the agent restarted."""

import asyncio

from tests.runtime.telemetry.watching import Probe
from tests.support.broker import BrokerProcess, Relay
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

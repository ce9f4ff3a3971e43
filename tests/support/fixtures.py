"""Fixtures for tests that run real processes."""

import asyncio
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from .agent import AgentProcess
from .broker import BrokerProcess
from .deployment import OPENED
from .mesh import MeshCaller, new_id
from .postgres import PostgresServer

AGENTS = Path(__file__).parents[1] / "e2e" / "agents"


@pytest.fixture(scope="session")
def broker_url():
    """The development broker, or the real one that TEST_BROKER_URL names."""
    if url := os.environ.get("TEST_BROKER_URL"):
        yield url
    else:
        with BrokerProcess() as broker:
            yield broker.url


@pytest.fixture(scope="session")
def postgres_server():
    with PostgresServer() as server:
        yield server


@pytest.fixture(autouse=True)
def _close_storages():
    yield
    while OPENED:
        asyncio.run(OPENED.pop().database.close())


class Site:
    """A namespace of its own on a broker, and the agents started in it."""

    def __init__(self, url):
        self.url, self.namespace = url, new_id("test-")
        self._processes = ExitStack()

    def process(
        self, graph="tester.py:graph", *, directory=AGENTS, command=None, fresh=False, **env
    ):
        settings = {"SOLACE_BROKER_URL": self.url, "SAM_NAMESPACE": self.namespace}
        named = {"AGENT_GRAPH": graph} if graph else {}
        return AgentProcess(directory, settings | named | env, command=command, fresh=fresh)

    def start(self, *args, **options):
        return self._processes.enter_context(self.process(*args, **options))

    def caller(self, agent="Tester"):
        return MeshCaller(self.url, self.namespace, agent)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._processes.__exit__(*exception)


@pytest.fixture
def site(broker_url):
    with Site(broker_url) as site:
        yield site


@pytest.fixture
async def mesh(site):
    """A caller of the agent named Tester in `site`."""
    async with site.caller() as caller:
        yield caller

"""One suite of behaviour, run over each transport and each kind of storage."""

from contextlib import AsyncExitStack

import pytest

from tests.support.fixtures import Site

SETUPS = ["mesh-memory", "mesh-postgres"]


class Agents:
    """Starts each agent once for the whole suite, since conversations do not meet."""

    def __init__(self, broker_url, database_url):
        self._broker_url, self._database_url = broker_url, database_url
        self._sites = {}

    def site(self, graph, env):
        key = (graph, *env.items())
        if key not in self._sites:
            site = self._sites[key] = Site(self._broker_url)
            if self._database_url:
                env = env | {"SAM_DATABASE_URL": self._database_url, "SAM_QUEUE_TYPE": "shared"}
            site.agent = site.start(graph, **env)
        return self._sites[key]

    def close(self):
        for site in self._sites.values():
            site.__exit__(None, None, None)


@pytest.fixture(scope="session", params=SETUPS)
def agents(request, broker_url):
    durable = request.param.endswith("postgres")
    database = request.getfixturevalue("postgres_server").new_database() if durable else None
    agents = Agents(broker_url, database)
    yield agents
    agents.close()


@pytest.fixture
async def connect(agents):
    """Gives a caller of the named graph, whose process is its `.process`."""
    async with AsyncExitStack() as stack:

        async def connect(graph="tester.py:graph", **env):
            site = agents.site(graph, env)
            caller = await stack.enter_async_context(site.caller())
            caller.process = site.agent
            return caller

        yield connect


@pytest.fixture
async def caller(connect):
    return await connect()

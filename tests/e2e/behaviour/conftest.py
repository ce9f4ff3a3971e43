"""One suite of behaviour, run over each transport and each kind of storage."""

from contextlib import AsyncExitStack
from functools import partial

import pytest

from tests.support.fixtures import Site
from tests.support.http import HttpSite

SETUPS = ["mesh-sqlite", "mesh-postgres", "http-sqlite", "http-postgres"]


class Agents:
    """Starts each agent once for the whole suite, since conversations do not meet."""

    def __init__(self, make_site, env):
        self._make_site, self._env = make_site, env
        self._sites = {}

    def site(self, graph, env):
        key = (graph, *env.items())
        if key not in self._sites:
            site = self._sites[key] = self._make_site()
            site.agent = site.start(graph, **env, **self._env)
        return self._sites[key]

    def close(self):
        for site in self._sites.values():
            site.__exit__(None, None, None)


@pytest.fixture(scope="session", params=SETUPS)
def agents(request):
    transport, storage = request.param.split("-")
    env = {}
    if storage == "postgres":
        database = request.getfixturevalue("postgres_server").new_database()
        env = {"SAM_DATABASE_URL": database, "SAM_QUEUE_TYPE": "shared"}
    if transport == "mesh":
        agents = Agents(partial(Site, request.getfixturevalue("broker_url")), env)
    else:
        agents = Agents(HttpSite, env)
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

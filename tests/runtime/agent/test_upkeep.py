"""A factory whose resources die: real MCP servers, and a task group."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path

import anyio
import httpx
import pytest
from fastmcp import Client
from langchain.mcp import MCPAdapter
from langgraph.store.memory import InMemoryStore
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client

from solace_agent_mesh_langgraph import create_app
from solace_agent_mesh_langgraph.agent import upkeep
from solace_agent_mesh_langgraph.testing import AgentClient
from tests.support.broker import free_port
from tests.support.deployment import Deployment, OwnSaver, chain, say
from tests.support.exchange import until

SERVER = Path(__file__).with_name("mcp_server.py")


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(upkeep, "PING_SECONDS", 0.1)
    monkeypatch.setattr(upkeep, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr(upkeep, "LONGEST_PAUSE_SECONDS", 0.25)


class HttpServer:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/mcp"

    async def start(self):
        self.process = subprocess.Popen([sys.executable, SERVER, str(self.port)])
        await until(self._listens)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture
async def server():
    await (server := HttpServer()).start()
    yield server
    server.kill()


@asynccontextmanager
async def langchains(target):
    async with MCPAdapter(target) as adapter:
        tools = {tool.name: tool for tool in await adapter.list_tools()}

        async def call(name):
            return (await tools[name].ainvoke({}))[0]["text"]

        yield call


@asynccontextmanager
async def sdks(url):
    async with streamable_http_client(url) as streams, ClientSession(*streams) as session:
        await session.initialize()

        async def call(name):
            return (await session.call_tool(name)).content[0].text

        yield call


def factory_of(connect, target):
    @asynccontextmanager
    async def factory():
        async with connect(target) as call:

            async def node(state):
                text = state["messages"][-1].text
                return say(text if text == "no tool" else await call(text))

            yield chain(node)

    return factory


@asynccontextmanager
async def deployed(factory):
    deployment = await Deployment.of(factory)
    async with deployment.agent.resources:
        yield deployment


async def said(deployment, text, **fields):
    return (await deployment.ask(text, **fields)).content.text


async def test_a_stdio_server_that_is_killed_is_started_again_and_ends_with_the_agent(caplog):
    async with deployed(factory_of(langchains, SERVER)) as deployment:
        os.kill(first := int(await said(deployment, "pid")), signal.SIGKILL)
        await until(lambda: not deployment.agent.upkeep.ready)  # with no task to find it out
        assert int(await said(deployment, "pid")) != first
        assert deployment.agent.upkeep.ready
        caplog.clear()
    assert not caplog.text


@pytest.mark.parametrize("connect", [langchains, sdks])
async def test_an_outage_fails_only_the_tasks_that_call_the_server(server, connect, monkeypatch):
    monkeypatch.setattr(upkeep, "WAIT_SECONDS", 0)
    async with deployed(factory_of(connect, server.url)) as deployment:
        assert await said(deployment, "pid") == str(server.process.pid)
        server.kill()
        await until(lambda: not deployment.agent.upkeep.ready)
        assert await said(deployment, "no tool") == "no tool"
        # LangChain's client words the failure itself, for the model.
        text = await said(deployment, "pid")
        assert upkeep.LOST in text or "may be unavailable" in text
        await server.start()
        await until(lambda: deployment.agent.upkeep.ready)
        assert await said(deployment, "pid") == str(server.process.pid)


async def test_a_server_that_has_forgotten_the_session_gets_a_new_one(server, monkeypatch):
    monkeypatch.setattr(upkeep, "PING_SECONDS", 1000)
    async with deployed(factory_of(sdks, server.url)) as deployment:
        server.kill()
        await server.start()
        assert upkeep.LOST in await said(deployment, "pid")
        assert await said(deployment, "pid") == str(server.process.pid)


async def test_a_death_that_the_tool_puts_into_words_is_noticed_at_once(monkeypatch):
    monkeypatch.setattr(upkeep, "PING_SECONDS", 1000)
    async with deployed(factory_of(langchains, SERVER)) as deployment:
        assert "may be unavailable" in await said(deployment, "crash")
        assert (await said(deployment, "pid")).isdigit()


async def test_a_run_with_a_session_of_its_own_is_told_when_the_server_dies(server):
    def factory(config):
        is_for_a_run = config["configurable"]["user_id"] == "ada"
        return factory_of(sdks, server.url)() if is_for_a_run else chain(("node", lambda _: {}))

    async with deployed(factory) as deployment:
        assert await said(deployment, "pid") == str(server.process.pid)
        assert upkeep.LOST in await said(deployment, "crash")
        assert deployment.agent.upkeep.ready


async def test_runs_can_share_a_session_and_one_that_is_closed_is_not_watched(server):
    client = Client(server.url)

    @asynccontextmanager
    async def factory(config):
        async with Client(server.url) as brief:
            closed = brief.session

        async def node(state):
            return say((await client.call_tool("pid")).content[0].text)

        async with client:
            yield chain(node)
        del closed

    async with deployed(factory) as deployment:
        texts = await asyncio.gather(*(said(deployment, "pid", context=each) for each in "abc"))
        assert texts == [str(server.process.pid)] * 3 and deployment.agent.upkeep.ready


class Fragile:
    """A factory with a background task, which fails when a node says so."""

    def __init__(self):
        self.events, self.savers, self.is_down = [], [], False

    @asynccontextmanager
    async def factory(self):
        if self.is_down:
            raise OSError("still down")
        broken, store = asyncio.Event(), InMemoryStore()

        async def background():
            await broken.wait()
            raise OSError("gone")

        async def node(state):
            if (text := state["messages"][-1].text) == "break":
                broken.set()
                await asyncio.Event().wait()
            await store.aput(("notes",), text, {})
            return say(" ".join(sorted(item.key for item in await store.asearch(("notes",)))))

        self.events.append("open")
        self.savers.append(OwnSaver())
        self.broken = broken
        async with anyio.create_task_group() as group:
            group.start_soon(background)
            yield chain(node).compile(store=store, checkpointer=self.savers[-1])
            group.cancel_scope.cancel()
        self.events.append("closed")


def test_the_next_build_has_the_memories_and_its_own_checkpointer():
    fragile = Fragile()
    with AgentClient(fragile.factory) as agent:
        chat = agent.chat()
        assert chat.send("a").text == "a"
        assert upkeep.LOST in chat.send("break").text
        assert chat.send("b").text == "a b"
        assert fragile.savers[1].storage
        agent.restart()
        assert chat.send("c").text == "a b c"
    assert fragile.events == ["open", "open", "closed", "open", "closed"]


async def test_the_agent_is_unready_until_its_factory_succeeds_again(caplog):
    caplog.set_level("INFO")
    fragile = Fragile()
    app = create_app(fragile.factory)
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")

    async def probes():
        return [(await http.get(path)).status_code for path in ("/healthz", "/readyz")]

    async with app.lifespan(), http:
        fragile.is_down = True
        fragile.broken.set()
        await until(lambda: "still down" in caplog.text)
        assert await probes() == [200, 503]
        fragile.is_down = False
        await until(lambda: "has succeeded again" in caplog.text)
        assert await probes() == [200, 200]
    assert fragile.events == ["open", "open", "closed"]


@pytest.mark.parametrize("for_each_run", [False, True])
async def test_a_context_variable_that_the_factory_sets_reaches_the_nodes(for_each_run):
    project = ContextVar("project")

    @asynccontextmanager
    async def factory():
        token = project.set("billing")
        yield chain(("node", lambda _: say(project.get())))
        project.reset(token)

    async with deployed((lambda config: factory()) if for_each_run else factory) as deployment:
        assert await said(deployment, "hi") == "billing"


async def test_a_runs_factory_sees_the_error_that_ended_the_run():
    seen = []

    @asynccontextmanager
    async def factory(config):
        try:
            yield chain(("node", lambda _: 1 / 0))
        except ZeroDivisionError:
            seen.append("rolled back")

    async with deployed(factory) as deployment:
        assert "ZeroDivisionError" in await said(deployment, "hi")
    assert seen == ["rolled back"]

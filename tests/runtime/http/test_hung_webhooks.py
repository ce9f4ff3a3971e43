"""Webhooks that hang take a bounded number of connections, and none that others need."""

import asyncio
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace

import pytest

from solace_agent_mesh_langgraph.http import push
from solace_agent_mesh_langgraph.tasks import PushConfig
from tests.bench.graphs import echo
from tests.support.deployment import Deployment, request
from tests.support.exchange import until


@pytest.fixture
async def hooks(monkeypatch):
    """Its servers answer at /healthy, at /slow after a while, and at no other path."""
    settings = {"MAX_POSTS": 3, "SETTLE_SECONDS": 0.1, "POST_SECONDS": 600, "CLOSE_SECONDS": 0}
    for name, value in settings.items():
        monkeypatch.setattr(push, name, value)
    deployment = await Deployment.of(echo.compile())
    webhooks, seen = push.PushNotifier(deployment.engine, ("127.0.0.1",)), []

    async def answer(reader, writer):
        with suppress(OSError, EOFError):
            seen.append(path := (await reader.readuntil(b"\r\n\r\n")).split()[1].decode())
            if path in ("/healthy", "/slow"):
                await asyncio.sleep(0.3 if path == "/slow" else 0)
                writer.write(b"HTTP/1.1 204 OK\r\nconnection: close\r\n\r\n")
            await reader.read()
        writer.close()

    async def server():
        listening = await asyncio.start_server(answer, "127.0.0.1", 0)
        stack.callback(listening.close)
        return f"http://127.0.0.1:{listening.sockets[0].getsockname()[1]}"

    async def notify(*urls):
        await deployment.ask(task := request("hello"))
        for n, url in enumerate(urls):
            await deployment.storage.set_push_config(
                task, PushConfig(str(n), url, "", "", "", "1.0")
            )
        webhooks.notify(task)

    async with AsyncExitStack() as stack:
        stack.push_async_callback(webhooks.close)
        yield SimpleNamespace(server=server, notify=notify, seen=seen, posting=webhooks._posting)


@pytest.mark.parametrize("servers", [1, 10])
async def test_hung_webhooks_do_not_hold_up_a_healthy_one_even_on_their_server(hooks, servers):
    urls = [await hooks.server() for _ in range(servers)]
    await hooks.notify(*(f"{urls[n % servers]}/hung" for n in range(10)))
    await until(lambda: len(hooks.seen) >= 6)
    await hooks.notify(f"{urls[0]}/healthy")
    await until(lambda: "/healthy" in hooks.seen)


async def test_another_server_gets_ahead_of_a_hung_ones_backlog(hooks, monkeypatch):
    monkeypatch.setattr(push, "SETTLE_SECONDS", 0.5)
    await hooks.notify(*[f"{await hooks.server()}/hung"] * 60)
    await until(lambda: hooks.seen)
    await hooks.notify(f"{await hooks.server()}/healthy")
    await until(lambda: "/healthy" in hooks.seen)
    assert hooks.seen.index("/healthy") < 30


async def test_a_slow_webhook_is_waited_for_and_gets_its_notification_once(hooks):
    await hooks.notify(f"{await hooks.server()}/slow")
    await until(lambda: not hooks.posting)
    assert hooks.seen == ["/slow"]

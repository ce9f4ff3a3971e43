"""Whatever waits on a task, or after it, keeps no copy of the task's upload."""

import asyncio
import socket

import pytest

from solace_agent_mesh_langgraph.http import push
from solace_agent_mesh_langgraph.tasks import PushConfig
from tests.bench.graphs import echo
from tests.e2e.test_forms import WEB_UI, form_of
from tests.faults.limits.tools import AGENT, memory_mb, upload
from tests.support.deployment import Deployment, request
from tests.support.exchange import until
from tests.support.fixtures import Site
from tests.support.http import HttpAgent, HttpCaller

FILES, COPIES = upload(2_000_000), 16


@pytest.fixture(scope="module")
def site(broker_url):
    with Site(broker_url) as site:
        settings = {"SAM_TRANSPORTS": "solace,http", "SAM_HTTP_PORT": 0}
        site.agent = site.start(None, directory=AGENT, SAM_PUSH_ALLOW_LIST="127.0.0.1", **settings)
        site.agent.wait_for_log("speaks A2A at")
        yield site


@pytest.fixture
def silent_webhook():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.parametrize("waiter", ["subscriber", "retry", "webhook", "form"])
@pytest.mark.alone
async def test_memory_does_not_grow_with_each(waiter, site, mesh, silent_webhook):
    async with HttpCaller(site.agent.log.partition("speaks A2A at ")[2].split()[0]) as http:

        async def add_one():
            if waiter == "form":
                return await form_of(await mesh.send("ask", files=FILES, properties=WEB_UI))
            if waiter == "webhook":
                hook = {"url": silent_webhook}
                return await http.ask("weigh 0", files=FILES, pushNotificationConfig=hook)
            if waiter == "retry":
                return await http.send("weigh 60", files=FILES, message_id=waiter)
            return await http.resubscribe(task.task_id)

        task = await http.send("weigh 60", files=FILES, message_id=waiter)
        for _ in range(3):  # which fill memory storage
            await add_one()
        before = memory_mb(site.agent)
        for _ in range(COPIES):
            await add_one()
        await until(lambda: memory_mb(site.agent) - before < COPIES, 5)


async def test_the_oldest_notifications_are_given_up(silent_webhook, monkeypatch, caplog):
    monkeypatch.setattr(push, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(push, "CLOSE_SECONDS", 0)
    deployment = await Deployment.of(echo.compile(), request_budget_mb=1)
    webhooks = push.PushNotifier(deployment.engine, ("127.0.0.1",))
    for context in "abcd":
        await deployment.ask(task := request("x" * 400_000, context))
        config = PushConfig("hook", silent_webhook, "", "", "", "1.0")
        await deployment.storage.set_push_config(task, config)
        webhooks.notify(task)
    await until(lambda: caplog.text.count("too many wait for their webhooks") == 2)
    await until(lambda: len(webhooks._posting) == 2)
    await webhooks.close()


async def test_a_user_cannot_hold_streams_open_without_limit():
    fewer = "from solace_agent_mesh_langgraph.http import transport; transport.EXTRA_OPEN_CALLS = 1"
    command = ["-c", f"{fewer}; from solace_agent_mesh_langgraph.cli import main; main()", "run"]
    settings = {"AGENT_DIR": AGENT, "SAM_MAX_CONCURRENT_REQUESTS": 2}
    with HttpAgent("agent.py:graph", directory=AGENT, command=command, **settings) as agent:
        async with agent.caller() as http:
            task = await http.send("weigh 60")
            call = {"jsonrpc": "2.0", "id": 1, "method": "tasks/resubscribe"}
            call["params"] = {"id": task.task_id}
            subscribe = http.http.build_request("POST", "/", json=call)
            streams = [await http.http.send(subscribe, stream=True) for _ in range(3)]
            assert [stream.status_code for stream in streams] == [200, 200, 503]

            await streams[0].aclose()
            async with asyncio.timeout(10):
                while (await http.http.send(subscribe, stream=True)).status_code == 503:
                    await asyncio.sleep(0.05)
            await http.cancel(task.task_id)

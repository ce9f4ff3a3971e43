"""`serve` and `create_app`, in programs as users write them."""

import asyncio
import gc
import os
import re
import signal
import threading

import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from starlette.applications import Starlette
from starlette.routing import Mount

from solace_agent_mesh_langgraph import create_app
from solace_agent_mesh_langgraph.app import asgi
from tests.support.agent import AgentProcess
from tests.support.exchange import until
from tests.support.fixtures import AGENTS
from tests.support.http import HttpCaller

PREAMBLE = """
import uvicorn
from fastapi import FastAPI
from solace_agent_mesh_langgraph import create_app, serve
from tester import graph
"""
PROGRAMS = {
    "serve": "serve(graph, transports='http', host='127.0.0.1', port=0)",
    "uvicorn": "uvicorn.run(create_app(graph), port=0)",
    "mounted": "app = FastAPI(); app.mount('/a/b', create_app(graph)); uvicorn.run(app, port=0)",
}
SEND = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "SendMessage",
    "params": {"message": {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "hi"}]}},
}


@pytest.mark.parametrize("way", PROGRAMS)
async def test_a_caller_follows_the_card_and_sigterm_drains(way):
    with AgentProcess(AGENTS, command=["-c", PREAMBLE + PROGRAMS[way]], ready="http://") as agent:
        url = re.search(r"http://[\d.:]+", agent.log)[0] + ("/a/b/" if way == "mounted" else "/")
        async with HttpCaller(url) as caller:
            assert (await caller.card())["url"] == url
            idle = await caller.call("SubscribeToTask", {"id": (await caller.ask("ask")).task_id})
            running = await (await caller.send("sleep 1")).reached("sleeping")
            agent.process.terminate()
            assert (await running.ended()).text == "awake"
            await until(lambda: idle.closed)
            assert agent.wait() in (0, -15)  # uvicorn ends by raising the signal again
        assert "Traceback" not in agent.log


async def echo(text):
    return text


@pytest.mark.parametrize(
    ("client", "headers", "env", "status"),
    [
        ("127.0.0.1", {}, {}, 200),
        ("::1", {"host": "[::1]:8000"}, {}, 200),
        ("192.0.2.1", {}, {}, 403),
        ("127.0.0.1", {"x-forwarded-for": "192.0.2.1"}, {}, 403),
        ("127.0.0.1", {"host": "rebound.example"}, {}, 403),
        ("192.0.2.1", {}, {"SAM_HTTP_ALLOW_ANONYMOUS": "true"}, 200),
        ("192.0.2.1", {"authorization": "bearer t"}, {"SAM_HTTP_TOKEN": "t"}, 200),
        ("127.0.0.1", {}, {"SAM_HTTP_TOKEN": "t"}, 401),
    ],
)
async def test_with_no_token_only_this_machine_may_call(monkeypatch, client, headers, env, status):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    agent, app = create_app(echo), FastAPI()
    app.mount("/agent", agent)
    transport = httpx.ASGITransport(app, client=(client, 1))
    async with agent.lifespan(app), httpx.AsyncClient(transport=transport) as http:
        response = await http.post("http://localhost/agent/", json=SEND, headers=headers)
        assert (await http.get("http://localhost/agent/readyz")).status_code == 200
    assert response.status_code == status
    assert ("TASK_STATE_COMPLETED" in response.text) == (status == 200)


async def test_the_app_reads_its_settings_and_changes_nothing_in_its_host(monkeypatch, tmp_path):
    def host():
        return dict(os.environ), signal.getsignal(signal.SIGINT), gc.get_threshold()

    (tmp_path / ".env").write_text("SAM_PUBLIC_URL=https://agent.example\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SAM_NORMALIZE_ENV", raising=False)
    monkeypatch.setenv("SAM_HTTP_TOKEN", '"t"  # as Docker passes it')
    before, agent = host(), create_app(echo)
    transport, login = httpx.ASGITransport(agent), {"authorization": "Bearer t"}
    async with (
        agent.lifespan(),
        httpx.AsyncClient(transport=transport, base_url="http://a") as http,
    ):
        assert "TASK_STATE_COMPLETED" in (await http.post("/", json=SEND, headers=login)).text
        assert (await http.get("/.well-known/agent.json")).json()["url"] == "https://agent.example"
        assert host() == before
        assert (await asyncio.to_thread(threading.current_thread)).name.startswith("asyncio")


def test_the_ids_of_a_task_cannot_be_worked_out_from_its_message(tmp_path, monkeypatch):
    def ids(folder):
        monkeypatch.setenv("AGENT_STATE_DIR", str(tmp_path / folder))
        with TestClient(create_app(echo), "http://localhost", client=("127.0.0.1", 1)) as client:
            tasks = [client.post("/", json=SEND).json()["result"]["task"] for _ in range(2)]
        return {task[key] for task in tasks for key in ("id", "contextId")}

    one, other = ids("one"), ids("other")
    assert ids("one") == one
    assert len(one) == len(other) == 2 and not one & other


def test_a_second_worker_says_that_it_waits_and_then_takes_over(monkeypatch):
    host = Starlette(routes=[Mount("/", create_app(echo))])
    where = {"base_url": "http://localhost", "client": ("127.0.0.1", 1)}
    with TestClient(host, **where) as second:
        with TestClient(create_app(echo), **where) as first, monkeypatch.context() as patch:
            patch.setattr(asgi, "START_SECONDS", 0.3)
            task = first.post("/", json=SEND).json()
            refused = second.post("/", json=SEND)
            assert refused.status_code == 503 and "not started yet" in refused.text
        assert second.post("/", json=SEND).json() == task


def test_a_mistyped_keyword_is_refused_before_the_server_starts():
    with pytest.raises(TypeError, match="'output_keys'"):
        create_app(echo, output_keys="answer")


def test_a_bad_card_stops_the_server_with_its_reason():
    program = PREAMBLE + "uvicorn.run(create_app(graph, {'name': 'A'}), port=0)"
    agent = AgentProcess(AGENTS, command=["-c", program]).launch()
    assert agent.wait() != 0 and "description is missing" in agent.log


def test_the_app_starts_again_on_each_new_loop():
    client = TestClient(create_app(echo), "http://localhost", client=("127.0.0.1", 1))
    assert [client.post("/", json=SEND).status_code for _ in range(2)] == [200, 200]

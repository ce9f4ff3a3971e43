"""The listener of an agent that serves only the mesh."""

import re
import socket
from pathlib import Path

import httpx
import psutil
import pytest
from starlette.responses import Response

from solace_agent_mesh_langgraph.http.probes import Probes, listen
from solace_agent_mesh_langgraph.http.server import AppListener
from tests.support.exchange import until


def probes(agent):
    url = re.search(r"Probes and metrics are at (\S+)", agent.log)[1]
    return httpx.Client(base_url=url, trust_env=False)


async def test_probes_answer_and_a2a_does_not(site, mesh):
    agent = site.start(fresh=True, SAM_HTTP_PORT=0)
    await mesh.ask("hello")
    with probes(agent) as http:
        assert [http.get(path).status_code for path in ("/healthz", "/readyz?x")] == [200, 200]
        assert 'outcome="completed"' in http.get("/metrics").text
        assert "SAM_TRANSPORTS" in http.post("/", json={}).text
        with socket.create_connection(("127.0.0.1", http.base_url.port)) as stray:
            stray.sendall(b"nonsense\r\n\r\n")
            assert stray.recv(100) == b""
    assert "_upb" not in Path(f"/proc/{agent.process.pid}/maps").read_text()  # protobuf
    assert agent.stop() == 0 and "Traceback" not in agent.log


async def test_while_draining_it_is_alive_and_not_ready(site, mesh):
    agent = site.start(SAM_HTTP_PORT=0)
    await (await mesh.send("sleep 60")).reached("sleeping")
    agent.process.terminate()
    with probes(agent) as http:
        await until(lambda: http.get("/readyz").status_code == 503)
        assert http.get("/healthz").status_code == 200


def test_while_connecting_it_is_alive_and_not_ready(site):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        nowhere = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        agent = site.process(SAM_HTTP_PORT=0, SOLACE_BROKER_URL=nowhere)
        agent.ready = "Probes and metrics"
        with agent, probes(agent) as http:
            assert [http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]


def test_a_port_that_is_taken_is_named(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        agent = site.process(SAM_HTTP_PORT=taken.getsockname()[1]).launch()
        assert agent.wait() == 1 and "Change SAM_HTTP_HOST or SAM_HTTP_PORT" in agent.log


def test_there_is_no_listener_unless_asked_for(site):
    sockets = psutil.Process(site.start().process.pid).net_connections()
    assert psutil.CONN_LISTEN not in [each.status for each in sockets]


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
@pytest.mark.parametrize("serves_a2a", [False, True])
async def test_every_address_includes_ipv6(serves_a2a):
    server = AppListener(Response(), 1000) if serves_a2a else Probes(bool, lambda: True, None)
    async with server.listening("0.0.0.0", 0) as url, httpx.AsyncClient(trust_env=False) as http:
        for host in ("127.0.0.1", "[::1]"):
            assert (await http.get(url.replace("0.0.0.0", host) + "/healthz")).status_code == 200


def test_a_machine_without_ipv6_listens_on_ipv4(monkeypatch):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: False)
    with listen("0.0.0.0", 0) as listener:
        assert listener.family == socket.AF_INET

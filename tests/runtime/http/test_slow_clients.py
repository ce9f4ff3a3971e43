"""The real listener and body reader, in this process so that their patience can be shortened."""

import asyncio
import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest
from langgraph_sdk import Auth
from starlette.responses import StreamingResponse

from solace_agent_mesh_langgraph.agent.loading import build_agent
from solace_agent_mesh_langgraph.auth.handlers import AuthHandlers
from solace_agent_mesh_langgraph.engine import admission
from solace_agent_mesh_langgraph.http import slow_clients
from solace_agent_mesh_langgraph.http.app import A2AApp
from solace_agent_mesh_langgraph.http.probes import Probes
from solace_agent_mesh_langgraph.http.server import AppListener
from solace_agent_mesh_langgraph.http.transport import HttpTransport
from solace_agent_mesh_langgraph.settings.http import HttpSettings
from tests.bench.graphs import echo
from tests.support.deployment import Deployment
from tests.support.exchange import until

LARGE_REPLY = 20_000_000


@pytest.fixture
async def server(request):
    engine = (await Deployment.of(echo.compile(), request_budget_mb=1)).engine
    agent = await build_agent(echo.compile(), None, "ns")
    if authenticate := getattr(request, "param", None):
        (auth := Auth()).authenticate(authenticate)
        agent = replace(agent, auth=AuthHandlers(auth, ()))

    async def large_reply():
        return bytes(LARGE_REPLY), "text/plain"

    probes = Probes(lambda: True, lambda: True, large_reply)
    app = A2AApp(agent, HttpTransport(agent, engine, HttpSettings()), probes)

    async def app_with_a_stream(scope, receive, send):
        if scope["path"] != "/stream":
            return await app(scope, receive, send)
        return await StreamingResponse(events())(scope, receive, send)

    async def events():
        for _ in range(LARGE_REPLY // 10_000):
            yield bytes(10_000)

    listener = AppListener(app_with_a_stream, 50_000_000)
    writers = []
    async with listener.listening("127.0.0.1", 0) as url:

        async def client(sent):
            connection = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
            reader, writer = await asyncio.open_connection(sock=connection)
            writer.write(sent)
            writers.append(writer)
            return reader, writer

        yield SimpleNamespace(client=client, connections=listener.server_state.connections)
        for writer in writers:
            writer.transport.abort()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(slow_clients, "SILENT_SECONDS", 0.5)


def post(length, sent):
    head = "POST / HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {length}\r\n\r\n".encode() + b" " * sent


def get(path):
    return f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode()


@pytest.mark.usefixtures("impatient")
async def test_silent_clients_are_cut_off_and_an_idle_one_is_kept(server):
    idle, writer = await server.client(get("/healthz"))
    await idle.readuntil(b"ok\n")
    for sent in (b"", b"POST / HT", get("/metrics")):
        await server.client(sent)
    reader, second = await server.client(get("/healthz"))
    await reader.readuntil(b"ok\n")
    second.write(b"GET /hea")
    await until(lambda: len(server.connections) == 1, 10)
    writer.write(get("/healthz"))
    await idle.readuntil(b"ok\n")


@pytest.mark.usefixtures("impatient")
async def test_a_body_that_stops_or_trickles_is_refused(server):
    stopped, _ = await server.client(post(900_000, 800_000))
    trickling, writer = await server.client(post(1000, 1))
    refusal = asyncio.create_task(trickling.readline())
    while not (await asyncio.wait([refusal], timeout=0.05))[0]:
        writer.write(b" ")
    assert b" 408 " in refusal.result() and b"paused for" in await stopped.read()


async def test_stalled_uploads_hold_up_only_other_uploads(server, monkeypatch):
    monkeypatch.setattr(admission, "ARRIVAL_SECONDS", 0.2)
    await server.client(post(900_000, 100_000))
    await asyncio.sleep(0.1)
    large, _ = await server.client(post(900_000, 900_000))
    small, _ = await server.client(post(1000, 1000))
    assert b" 200 " in await small.readline()
    assert b" 503 " in await large.readuntil(b"SAM_REQUEST_BUDGET_MB")


async def nobody(authorization):
    raise Auth.exceptions.HTTPException(401)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("server", [nobody], indirect=True)
async def test_a_stranger_is_refused_before_their_upload_takes_any_room(server):
    stranger, _ = await server.client(post(900_000, 100_000))
    assert b" 401 " in await stranger.readline()


async def test_unread_replies_and_silent_connections_are_bounded(server, monkeypatch):
    monkeypatch.setattr(slow_clients, "BEHIND_SECONDS", 0.5)
    for _ in range(6):
        await server.client(get("/metrics"))
    await asyncio.sleep(0.1)
    await until(lambda: 0 < len(server.connections) <= 3, 10)
    monkeypatch.setattr(slow_clients, "MAX_STALLED", 5)
    monkeypatch.setattr(slow_clients, "SETTLE_SECONDS", 0)
    for _ in range(20):
        await server.client(b"")
    await asyncio.sleep(0.05)
    await until(lambda: len(server.connections) == 5, 10)


async def read_steadily(reader, step, steps, enough=lambda: False):
    """Reads so many steps slowly, or fewer once that is `enough`, and then the rest at once."""
    await reader.readuntil(b"\r\n\r\n")
    left = LARGE_REPLY
    while left > LARGE_REPLY - step * steps and not enough():
        left -= len(await reader.readexactly(step))
        await asyncio.sleep(0.05)
    await reader.readexactly(left)


@pytest.mark.parametrize("path", ["/metrics", "/stream"])
async def test_a_slow_but_steady_reader_gets_all(server, path, monkeypatch):
    monkeypatch.setattr(slow_clients, "SILENT_SECONDS", 1)
    reader, _ = await server.client(get(path))
    await read_steadily(reader, 25_000, 50)


async def test_past_the_budget_stalled_readers_go_and_steady_ones_stay(server, monkeypatch):
    monkeypatch.setattr(slow_clients, "BEHIND_SECONDS", 0.5)
    readers = [(await server.client(get("/metrics")))[0] for _ in range(6)]
    await until(lambda: len(server.connections) == 6)

    def two_have_gone():
        return len(server.connections) == 4

    await asyncio.gather(*(read_steadily(each, 50_000, 200, two_have_gone) for each in readers[:4]))
    assert two_have_gone()


async def test_even_steady_readers_hold_a_bounded_amount(server, monkeypatch):
    monkeypatch.setattr(slow_clients, "STEADY_BUDGETS", 1)
    readers = [(await server.client(get("/metrics")))[0] for _ in range(4)]
    stream, _ = await server.client(get("/stream"))
    reading = (read_steadily(reader, 50_000, 20) for reader in readers)
    assert (await asyncio.gather(*reading, return_exceptions=True)).count(None) == 2
    await read_steadily(stream, 0, 0)  # it held too little to be closed for their sake

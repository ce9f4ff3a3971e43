import asyncio
import contextlib
import os

import pytest

from solace_agent_mesh_langgraph.mesh.solace import Connection
from tests.support.broker import BrokerProcess, Relay


class Inbox(list):
    """A message callback that remembers."""

    def __call__(self, message):
        self.append(message)

    @property
    def payloads(self):
        return [message.payload for message in self]

    async def holds(self, count):
        await _until(lambda: len(self) >= count)
        return self.payloads


async def _until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
def until():
    return _until


@pytest.fixture
def catch_up():
    """Returns once a connection has got all that the broker was going to send it."""

    async def catch_up(connection):
        for _ in range(2):  # the first round trip carries whatever the client had to tell
            await connection.deliver("marker", b"")

    return catch_up


@pytest.fixture
def new_inbox():
    return Inbox


@pytest.fixture
def inbox():
    return Inbox()


@pytest.fixture
def start_broker(request):
    def start(**options):
        broker = BrokerProcess(**options)
        request.addfinalizer(broker.__exit__)
        return broker.start()

    return start


@pytest.fixture(scope="module")
def broker():
    """Shared by a module's tests, which keep apart by `topic`."""
    with BrokerProcess(max_message_size=3_000_000) as broker:
        yield broker


@pytest.fixture
def topic(request):
    return f"t/{request.node.name}"


@pytest.fixture
def relay(broker):
    with Relay(broker.port) as relay:
        yield relay


@pytest.fixture
def altering():
    """A relay to a port that replaces some bytes on their way."""

    @contextlib.asynccontextmanager
    async def altering(port, old, new):
        async def pump(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(OSError):
                while data := await reader.read(65536):
                    writer.write(data.replace(old, new))

        async def relay(client_reader, client_writer):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(pump(client_reader, writer), pump(reader, client_writer))

        async with await asyncio.start_server(relay, "127.0.0.1") as server:
            yield f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    return altering


@pytest.fixture
async def connect():
    """Opens a connection to a URL or with a property dict. `extra` keys lack `solace.messaging.`"""
    connections = []

    async def connect(target, extra=None):
        if isinstance(target, str):
            target = {
                "solace.messaging.transport.host": target,
                "solace.messaging.authentication.basic.username": "default",
            }
        extra = {"transport.reconnection-attempts-wait-interval": 200} | (extra or {})
        connection = Connection(target | {f"solace.messaging.{k}": v for k, v in extra.items()})
        connections.append(connection)
        await connection.open()
        return connection

    yield connect
    await asyncio.gather(*(connection.close(0) for connection in connections))


@pytest.fixture
def environment(monkeypatch):
    """Replaces all broker variables. Names are given without `SOLACE_BROKER_`."""

    def replace(**variables):
        for name in [name for name in os.environ if name.startswith(("SOLACE_", "TRUST_STORE"))]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(f"SOLACE_BROKER_{name}", str(value))

    replace()
    return replace

"""The servers run here, and the pods reach them through relays that a test can cut."""

import os

import pytest

from solace_agent_mesh_langgraph.devbroker import DevBroker
from tests.support.broker import HOST, Relay
from tests.support.mesh import MeshCaller
from tests.support.postgres import PostgresServer, RotatingLogin

from .kube import Namespace
from .ledger import Ledger


@pytest.fixture
def image():
    """Its tags are `last-release` and `current`."""
    if "CLUSTER_IMAGE" not in os.environ:
        pytest.fail("These tests change a cluster, so they run only by `make test-cluster`.")
    return os.environ["CLUSTER_IMAGE"]


@pytest.fixture
async def namespace(image):
    async with Namespace() as namespace:
        yield namespace
        print(await namespace.describe())


@pytest.fixture
async def ledger(namespace):
    async with Ledger().listening(namespace.host) as ledger:
        yield ledger


class Broker(DevBroker):
    def set_password(self, password):
        """With no restart, which would empty the queues. Those who are logged in stay."""
        object.__setattr__(self._options, "password", password)


@pytest.fixture
async def broker(namespace):
    async with Broker() as broker:
        with Relay(broker.port, host=namespace.host) as broker.relay:
            yield broker


@pytest.fixture
async def mesh(broker):
    async with MeshCaller(broker.url, "sam-demo") as caller:
        yield caller


class Database:
    def __init__(self, server, relay, folder):
        self.server, self._relay = server, relay
        self.login = RotatingLogin(server.new_database(), folder / "url")

    @property
    def url(self):
        here, there = f"{HOST}:{self.server.port}", f"{self._relay.host}:{self._relay.port}"
        return self.login.file.read_text().replace(here, there)


@pytest.fixture
def database(namespace, tmp_path):
    with PostgresServer() as server, Relay(server.port, host=namespace.host) as relay:
        yield Database(server, relay, tmp_path)

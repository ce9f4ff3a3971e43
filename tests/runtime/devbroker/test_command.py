"""`DevBroker` and the `broker` command."""

import asyncio
import signal
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from solace_agent_mesh_langgraph.cli.broker import broker
from solace_agent_mesh_langgraph.devbroker import DevBroker
from tests.runtime.devbroker.lab import SHARED, Lab, read, refused, send
from tests.runtime.devbroker.raw_client import RawClient, login
from tests.support.broker import BrokerProcess


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_it_cleanly_with_a_client_connected(number):
    with BrokerProcess() as server, RawClient(server.port) as client:
        assert client.ask(login()) == "OK"
        server.process.send_signal(number)
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log
        assert "WARNING" not in server.log


def test_flags_reach_the_broker():
    options = {"password": "sesame", "queues": {"q": ["a", "b"]}, "refuse_publish": ["b"]}
    with BrokerProcess(**options, refuse_count=1) as server, Lab(server.port) as lab:
        with refused("Unauthorized"):
            lab.connect()
        service = lab.connect(login=("anyone", "sesame"))
        publisher = lab.publisher(service)
        with refused("Publish ACL Denied"):
            send(publisher, "b", "refused")
        send(publisher, "a", "first")
        send(publisher, "b", "second")
        assert read(lab.consumer(SHARED, None, service, create=False), 2) == ["first", "second"]
        assert "sesame" not in server.log


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = CliRunner().invoke(broker, ["--port", port])
    assert result.exit_code == 1
    assert f"Port {port} on 127.0.0.1 is in use" in result.stderr


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--token", "t"], "--tls-cert"),
        (["--tls-cert", __file__], "PEM files"),
        (["--queue", "q", "a//b"], "'a//b' is not a topic pattern"),
        (["--queue", "a;b*/", "t"], "'a;b*/' is not a queue name"),
    ],
)
def test_bad_options_say_what_to_do(flags, advice):
    result = CliRunner().invoke(broker, ["--port", "0", *flags])
    assert result.exit_code == 1
    assert advice in result.stderr


async def test_it_listens_on_loopback_until_the_block_ends(caplog):
    async with DevBroker() as server:
        assert server.url == f"tcp://127.0.0.1:{server.port}"
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(login())
        assert await reader.read(1)
    await asyncio.wait_for(reader.read(), 5)
    writer.close()
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection("127.0.0.1", server.port)
    assert "Other machines" not in caplog.text


async def test_it_warns_off_loopback(caplog, monkeypatch):
    # The socket claims another address, so that the test opens no port to the network.
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: ("0.0.0.0", 1))
    async with DevBroker():
        assert "Other machines can reach" in caplog.text


def test_it_imports_nothing_heavy():
    code = "import sys, solace_agent_mesh_langgraph.devbroker; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"langgraph", "langchain_core", "solace", "pydantic"} & set(modules)

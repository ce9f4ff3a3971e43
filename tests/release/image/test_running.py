import json
import re

import pytest
from dotenv import dotenv_values

from tests.release.image.containers import LOCKED_DOWN, engine, run, started
from tests.support.broker import BrokerProcess, free_port

pytestmark = pytest.mark.timeout(240)

AGENT = """
import asyncio, os
from langgraph.graph import START, MessagesState, StateGraph

GREETING = os.getenv("GREETING", "hello")

async def greet(state):
    name = state["messages"][-1].text
    if name == "slowpoke":
        print("working")
        await asyncio.sleep(3)
    return {"messages": [("ai", f"<{GREETING}> {name}")]}

graph = StateGraph(MessagesState).add_node(greet).add_edge(START, "greet").compile()
"""
MAIN = """
import asyncio, json, signal
from agent import graph
from solace_agent_mesh_langgraph import A2ALangchainServer, broker_properties_from_env

async def main():
    card = json.load(open("agent_card.json"))
    server = A2ALangchainServer(graph, broker_properties_from_env(), card)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, lambda: loop.create_task(server.stop()))
    await server.start()

asyncio.run(main())
"""


@pytest.fixture
def agent(tmp_path):
    """The flag that mounts a small agent at /agent."""
    folder = tmp_path / "agent"
    folder.mkdir()
    (folder / "agent.py").write_text(AGENT)
    (folder / "main.py").write_text(MAIN)
    (folder / "agent_card.json").write_text('{"name": "Greeter", "description": "Greets."}')
    return f"--volume={folder}:/agent:ro"


@pytest.fixture
def on_mesh(tmp_path):
    """The flags that join a development broker, through an env file as Windows saves it."""
    with BrokerProcess(user="agent", password='pa"ss') as broker:
        lines = [
            f'SOLACE_BROKER_URL="{broker.url}"  # the development broker',
            "SOLACE_BROKER_USERNAME='agent'",
            'SOLACE_BROKER_PASSWORD=pa"ss',
            'SAM_HTTP_HOST="127.0.0.1"',
            f'SAM_HTTP_PORT="{free_port()}"',
            'GREETING="good day"',
        ]
        (tmp_path / "env").write_text("\n".join(lines) + "\n", newline="\r\n")
        yield ["--network=host", f"--env-file={tmp_path / 'env'}"]


def is_healthy(container):
    """Runs the image's own HEALTHCHECK command, as the engine would."""
    [details] = json.loads(engine("inspect", container.name).stdout)
    _, *command = details["Config"]["Healthcheck"]["Test"]
    return container.exec(*command, check=False).returncode == 0


def wait_until_listed(container):
    container.wait_until(
        lambda: "Greeter" in container.exec("sam-langgraph", "agents", check=False).stdout
    )


@pytest.mark.parametrize(
    ("command", "restrictions", "signal"),
    [((), [], "INT"), ((), LOCKED_DOWN, "TERM"), (("python", "main.py"), LOCKED_DOWN, "TERM")],
    ids=["as built", "locked down", "main.py"],
)
def test_it_serves_the_agent_and_stops_cleanly(agent, on_mesh, command, restrictions, signal):
    with started(*command, flags=[agent, *on_mesh, *restrictions]) as container:
        container.wait_until(lambda: is_healthy(container))
        wait_until_listed(container)
        assert "<good day> Ada" in container.exec("sam-langgraph", "send", "Greeter", "Ada").stdout
        assert container.exec("cat", "/proc/1/comm").stdout == "tini\n"
        container.signal(signal)
        assert container.exit_code() == 0
        assert not re.search("warn|error|traceback", container.log, re.IGNORECASE), container.log


def test_stopping_lets_a_running_request_finish(agent, on_mesh):
    with started(flags=[agent, *on_mesh]) as server:
        wait_until_listed(server)
        with started("send", "Greeter", "slowpoke", flags=on_mesh) as caller:
            server.wait_until(lambda: "working" in server.log)
            server.signal("TERM")
            assert (server.exit_code(), caller.exit_code()) == (0, 0)
            assert "<good day> slowpoke" in caller.log


def test_the_health_check_follows_the_server_and_ignores_proxies(agent):
    settings = ["SAM_TRANSPORTS=http", "SAM_HTTP_TOKEN=a-long-test-token", "http_proxy=127.0.0.1:9"]
    flags = ["--network=none", *(f"--env={setting}" for setting in settings)]
    with started("sleep", "200", flags=[agent, *flags]) as container:
        assert not is_healthy(container)
        engine("exec", "--detach", container.name, "sam-langgraph", "run")
        container.wait_until(lambda: is_healthy(container))


def test_dev_chats_with_no_broker_and_no_network(agent):
    chat = run("dev", stdin="Ada\nGrace\n", flags=[agent, *LOCKED_DOWN]).stdout
    assert re.findall(r"<hello> (\w+)", chat) == ["Ada", "Grace"]


def test_any_command_sees_an_env_file_as_python_dotenv_does(tmp_path):
    lines = ['A="two words" # note', "B='single'", 'C=pa"ss', 'D={"key": "value"}', "E=plain"]
    (tmp_path / "env").write_text("\n".join(lines) + "\n", newline="\r\n")
    output = run("printenv", *"ABCDE", flags=[f"--env-file={tmp_path / 'env'}"]).stdout
    assert output.splitlines() == list(dotenv_values(tmp_path / "env").values())


def test_any_command_keeps_its_exit_code_and_the_default_signals():
    result = run("sh", "-c", "yes | head -1; exit 7", check=False)
    assert (result.returncode, result.stdout) == (7, "y\n")


@pytest.mark.parametrize(
    ("command", "status", "says"),
    [
        (["--help"], 0, "Usage: sam-langgraph [OPTIONS] COMMAND"),
        (["sam-langgraph", "check", "--help"], 0, "Usage: sam-langgraph check"),
        (["--no-such-flag"], 2, "Usage: sam-langgraph run"),
        (["chekc"], 127, "Cannot run 'chekc'"),
    ],
)
def test_the_entrypoint_tells_commands_from_flags(command, status, says):
    result = run(*command, check=False)
    assert result.returncode == status
    assert says in result.stdout


def test_with_no_agent_it_says_what_is_missing():
    result = run(check=False)
    assert result.returncode != 0
    assert "agent.py" in result.stdout
    assert "Traceback" not in result.stdout

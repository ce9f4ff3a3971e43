"""The commands that need no broker."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version

import pytest

from tests.runtime.cli.commands import command
from tests.support.broker import free_port
from tests.support.python import run_python


def test_help_lists_every_command_and_the_version_is_the_packages():
    listed = command("--help").stdout.partition("Commands:\n")[2]

    names = {line.split()[0] for line in listed.splitlines()}
    expected = "run dev check init send agents tasks erase backup queue broker health"
    assert names == set(expected.split())
    assert version("solace-agent-mesh-langgraph") in command("--version").stdout


def test_no_commands_help_loads_langgraph():
    source = (
        "import sys; from solace_agent_mesh_langgraph.cli import main\n"
        "for name in main.list_commands(None): main([name, '--help'], standalone_mode=False)\n"
        "assert not {'langgraph', 'langchain_core', 'psycopg', 'starlette'} & sys.modules.keys()"
    )
    done = run_python(["-c", source], fresh=True)

    assert (done.returncode, done.stdout.count("Usage:")) == (0, 12), done.stderr


def test_init_writes_an_agent_that_passes_the_check(tmp_path):
    folder = tmp_path / "new" / "order desk"
    assert command("init", folder).returncode == 0
    checked = command("check", folder)

    files = {"agent.py", "agent_card.json", ".env.example", "Dockerfile", "langgraph.json"}
    assert files <= {file.name for file in folder.iterdir()}
    assert (checked.returncode, checked.stderr) == (0, "")
    assert checked.stdout.startswith("OrderDesk has no problems.")
    assert "holds       respond: its code does not simply return a model's" in checked.stdout


@pytest.mark.parametrize(
    ("settings", "answer"), [({}, "plain_response"), ({"AGENT_OUTPUT_KEY": "sql"}, "sql")]
)
def test_check_prints_the_keys_that_it_chose(tmp_path, settings, answer):
    (tmp_path / "agent.py").write_text(
        "from typing import TypedDict\nfrom langgraph.graph import StateGraph\n"
        "State = TypedDict('State', {'question': str, 'plain_response': str, 'sql': str})\n"
        "graph = StateGraph(State).add_node('work', lambda _: None).set_entry_point('work')"
    )
    printed = command("check", tmp_path, **settings).stdout
    assert f"input       question, or a JSON object\n  answer      {answer}\n" in printed


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "agent.py").write_text("graph = mine")
    (tmp_path / "Dockerfile").symlink_to(tmp_path / "elsewhere")
    done = command("init", tmp_path)

    assert (tmp_path / "agent.py").read_text() == "graph = mine"
    assert not (tmp_path / "elsewhere").exists()
    assert f"kept    {tmp_path}/Dockerfile" in done.stdout
    assert (tmp_path / "langgraph.json").exists()


def test_check_notices_an_artifact_folder_that_it_cannot_write():
    checked = command("check", SAM_ARTIFACT_DIR="/proc")  # which not even root can write

    assert checked.returncode == 1
    assert "SAM_ARTIFACT_DIR: cannot write in /proc" in checked.stderr


def test_check_reports_every_problem_at_once(tmp_path):
    (tmp_path / "agent.py").write_text("1 / 0")
    (tmp_path / "agent_card.json").write_text(json.dumps({"name": "", "description": "x"}))
    bad = {"SAM_QUEUE_TYPE": "x", "SAM_ARTIFACT_DIR": "missing", "SAM_PEER_TIMEOUT_SECONDS": "0"}
    done = command("check", tmp_path, **bad)

    assert (done.returncode, done.stdout) == (1, "")
    for problem in ("ZeroDivisionError", "name is empty", *bad):
        assert problem in done.stderr
    assert "click" not in done.stderr


def test_check_refuses_a_database_for_an_agent_with_the_default_name(tmp_path):
    (tmp_path / "main.py").write_text("def graph(text: str): return text")
    (tmp_path / "langgraph.json").write_text('{"graphs": {"agent": "./main.py:graph"}}')
    done = command("check", tmp_path, SAM_DATABASE_URL="postgresql://127.0.0.1/none")

    assert done.returncode == 1 and "needs a name of its own" in done.stderr


@pytest.fixture
def probe():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(server.status if self.path == "/healthz" else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status = 200
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_health_is_light_and_ignores_proxies(probe):
    proxy = f"http://127.0.0.1:{free_port()}"
    done = command(
        "health",
        SAM_HTTP_HOST="0.0.0.0",
        SAM_HTTP_PORT=f'"{probe.server_port}"',  # as `docker run --env-file` leaves it
        PYTHONPROFILEIMPORTTIME=1,
        **dict.fromkeys(("http_proxy", "HTTP_PROXY", "ALL_PROXY"), proxy) | {"no_proxy": ""},
    )

    assert (done.returncode, done.stdout) == (0, "ok\n")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"asyncio", "pydantic", "langgraph", "httpx", "solace"}


def test_health_fails_with_the_reason(probe):
    probe.status = 503
    reasons = {probe.server_port: "answered 503", free_port(): "refused", "x": "SAM_HTTP_PORT"}
    for port, reason in reasons.items():
        done = command("health", SAM_HTTP_PORT=port)
        assert done.returncode == 1
        assert reason in done.stderr

"""The examples of the pages on getting started, testing, tools and the command line."""

import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager

from solace_agent_mesh_langgraph.testing import AgentClient
from tests.manual.pages import blocks, shell
from tests.support import ROOT
from tests.support.openai_server import OpenAIServer

COMMAND_LINE = "docs/reference/command-line.md"


def calling(tool, **arguments):
    """A model that calls the tool, and then repeats its result."""

    def reply(body):
        last = body["messages"][-1]
        return str(last["content"]) if last["role"] == "tool" else [(tool, arguments)]

    return OpenAIServer(reply)


@contextmanager
def running(arguments):
    command = [sys.executable, "-um", "solace_agent_mesh_langgraph", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_the_guide_up_to_the_image(tmp_path):
    copy, test, run = blocks("docs/guide.md", "sh")
    tool, its_test = blocks("docs/guide.md", "python")
    shutil.copytree(ROOT / "examples/support", tmp_path / "clone/examples/support")
    shell(copy, tmp_path / "clone")
    folder = tmp_path / "support"
    code = (folder / "agent.py").read_text().replace("chart]", "chart, opening_hours]")
    (folder / "agent.py").write_text(code.replace("def wishes", f"{tool}\n\ndef wishes"))
    (folder / "test_hours.py").write_text(its_test)

    # The example's own four tests are run in examples/test_support.py.
    said = shell(test, folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="-k sunday")
    assert "1 passed, 4 deselected" in said

    with calling("opening_hours", day="Sunday") as model:
        said = shell(run, folder, OPENAI_BASE_URL=model.base_url, OPENAI_API_KEY="key")
    assert "Support has no problems" in said and "Closed" in said


def test_the_example_of_mcp_tools(tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples/support/orders.py", tmp_path)
    program = {"__file__": str(tmp_path / "agent.py")}
    exec(*blocks("docs/tools.md", "python"), program)
    with calling("refund_order", number=7) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", model.base_url)
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        with AgentClient(program["graph"]) as agent:
            chat = agent.chat()
            assert chat.send("Refund order 7").state == "input-required"
            assert "Refunded 40" in chat.send("approve").text


def test_the_examples_of_the_command_line(tmp_path, capsys):
    chat, send, erase = blocks(COMMAND_LINE, "sh")
    shutil.copytree(ROOT / "examples/calculator", tmp_path / "examples/calculator")
    assert "17400" in shell(chat, tmp_path).replace(",", "")

    [broker] = blocks("docs/contributing/development-broker.md", "sh")
    with running(shlex.split(broker.replace("\\\n", ""))[1:]) as process:
        [url] = [word for word in process.stdout.readline().split() if word.startswith("tcp:")]
        env = {"SOLACE_BROKER_URL": url, "SAM_NAMESPACE": "sam-demo", "SAM_HTTP_PORT": "0"}
        env["AGENT_STATE_DIR"] = str(tmp_path / "state")
        start = "sam-langgraph run examples/calculator >&2 &\ntrap 'kill $!; wait' EXIT\n"
        start += "sam-langgraph send Calculator 1 --wait 60\n"  # a busy machine starts it slowly
        assert "17400" in shell(start + send + erase, tmp_path, **env).replace(",", "")

    exec(*blocks(COMMAND_LINE, "python"), {})
    assert "tcp://127.0.0.1:" in capsys.readouterr().out


def test_the_example_of_a_test(tmp_path):
    (tmp_path / "test_agent.py").write_text(*blocks("docs/testing.md", "python"))
    assert "1 passed" in shell("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest", tmp_path)


def test_the_way_in_for_an_existing_project(tmp_path):
    (tmp_path / "src/notes").mkdir(parents=True)
    (tmp_path / "src/notes/graph.py").write_text(*blocks("README.md", "python"))
    (tmp_path / "langgraph.json").write_text('{"graphs": {"notes": "./src/notes/graph.py:graph"}}')
    [commands] = blocks("docs/existing-project.md", "sh")

    # The graph asks a question, for which `dev` exits with 3.
    said = shell(commands.rstrip() + " || test $? = 3", tmp_path)

    assert "notes has no problems" in said and "Refund Hello?" in said
    assert (tmp_path / "Dockerfile").exists() and not (tmp_path / "agent.py").exists()

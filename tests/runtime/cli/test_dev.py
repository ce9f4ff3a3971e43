import json
import re
from pathlib import Path

import psutil
import pytest

from tests.runtime.cli.commands import PUPPET, Terminal, command


def test_piped_input_gives_only_the_answers_on_stdout(tmp_path):
    (tmp_path / "my notes.txt").write_text("milk")
    script = (
        "\ufeffhello\r\n\r\nstream one two three\r\ntool Lyon\n/new\ntwo\\\nlines\n/etc/hosts\n"
        f"ask\nLyon\n/attach {tmp_path}/my notes.txt\ninspect\ninspect\nfile ../out.txt\nask"
    )
    done = command("dev", "--save", tmp_path / "saved", "--user", "ada", stdin=script)

    assert done.stdout.splitlines() == [
        *("1: hello", "one two three", "sunny", "1: two", "lines", "2: /etc/hosts"),
        *("Which city?", "Off to Lyon"),
        *('["ada", [], {"my notes.txt": "milk"}]', '["ada", [], {}]', "Here.", "Which city?"),
    ]
    assert done.returncode == 3  # a question is left open
    assert "→ forecast\n" in done.stderr and "← forecast (withheld)\n" in done.stderr
    assert (tmp_path / "saved/out.txt").read_text() == "a,b"


def test_a_failure_shows_its_cause_and_sets_the_exit_code():
    done = command("dev", stdin="fail\n日本\n", PYTHONIOENCODING="cp1252")

    assert done.returncode == 1
    assert done.stdout.endswith(": \\u65e5\\u672c\n")  # read as UTF-8 in any code page
    assert "ValueError: out of cheese" in done.stderr
    assert re.findall(r'File ".*/(.*)"', done.stderr) == ["agent.py"]


def test_a_bad_command_ends_a_script():
    done = command("dev", stdin="/attach missing.txt\nhello\n")

    assert (done.returncode, done.stdout) == (1, "")


def test_the_deployments_settings_are_left_aside(tmp_path):
    assert command("init", tmp_path).returncode == 0
    (tmp_path / ".env").write_text(
        "SOLACE_BROKER_URL=tcps://127.0.0.1:1\nSOLACE_BROKER_PASSWORD_FILE=missing\n"
        "SAM_QUEUE_TYPE=shared\nSAM_DATABASE_URL=postgresql://127.0.0.1:1/agents\n"
        "SAM_ARTIFACT_DIR=missing\nSAM_TRANSPORTS=http\nSAM_HTTP_HOST=0.0.0.0\nSAM_HTTP_PORT=1\n"
    )
    done = command("dev", tmp_path, stdin="hi\nagain\n")

    assert done.stdout == "You said: hi (message 1)\nYou said: again (message 2)\n"
    assert (done.returncode, done.stderr) == (0, "")


def test_a_missing_agent_is_reported_without_a_traceback(tmp_path):
    done = command("dev", tmp_path)

    assert done.returncode == 1
    assert "agent.py" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_chat_in_a_terminal(tmp_path):
    with Terminal("dev", PUPPET, TMPDIR=tmp_path) as chat:

        def say(keys, prompt="you> "):
            chat.type(keys)
            return chat.expect(prompt)

        assert json.loads((PUPPET / "agent_card.json").read_text())["name"] in chat.expect("you> ")
        assert say("stream one two three\n").count("one two three") == 2  # as typed and answered
        assert "Which city?" in say("ask\n", "answer> ")
        assert "Off to Lyon" in say("Lyon\n")
        assert "/attach PATH" in say("/help\n")
        assert "Cannot read missing.txt" in say("/attach missing.txt\n")
        saved = re.search(r"Saved ([^\x1b]+)", say("file out.csv\n"))
        assert Path(saved[1]).read_text() == "a,b"
        assert "\x1b]" not in say("escape\n")

        say("sleep\n", "Sleeping")
        assert "The task was canceled." in say("\x03")
        say("half a thought", "half a thought")
        assert "Ctrl-D leaves" in say("\x03")
        say("/new\n")
        assert "1: hello" in say("hello\n")
        chat.type("\x04")
        assert chat.process.wait(30) == 0


EDITED = """\
import os, sqlite3
from pathlib import Path
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from parts.words import WORD

HERE = Path(__file__).parent
PROMPT = (HERE / "prompt.txt").read_text()
LOG = (HERE / "agent.log").open("a", buffering=1)

def say(state):
    text = state["messages"][-1].text
    LOG.write(text + "\\n")
    sqlite3.connect(HERE / "own.db").execute(f"create table t{len(state['messages'])}(a)")
    if text == "die":
        os._exit(9)
    return {"messages": [("ai", f"{WORD} {PROMPT} {os.getenv('TONE')} {len(state['messages'])}")]}

def ask(state):
    if state["messages"][-1].text == "ask":
        interrupt("Sure?")

graph = StateGraph(MessagesState).add_sequence([ask, say]).add_edge(START, "ask").compile()
"""


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project/parts").mkdir(parents=True)
    (tmp_path / "temporary").mkdir()
    (folder / "words.py").write_text("WORD = 'old'")
    for name, text in {"agent.py": EDITED, "prompt.txt": "short", ".env": "TONE=dry"}.items():
        (folder.parent / name).write_text(text)
    return folder.parent


def test_edits_are_taken_up_and_the_chat_goes_on(project, tmp_path):
    with Terminal("dev", project, TMPDIR=tmp_path / "temporary") as chat:

        def say(text, prompt="you> "):
            chat.type(text + "\n")
            return chat.expect(prompt)

        chat.expect("you> ")
        assert "old short dry 1" in say("hi")
        assert "Reloaded" not in say("ask", "answer> ")  # though the agent has written two files

        (project / "parts/words.py").write_text("WORD = ")
        assert "SyntaxError" in say("yes", "answer> ")
        assert re.search(r"node +ask", say("/steps", "answer> "))
        (project / "parts/words.py").write_text("WORD = 'new'")
        (project / ".env").write_text("TONE=warm")
        (project / "agent_card.json").write_text('{"name": "Renamed", "description": "Talks."}')
        assert "Next: ask" in say("/state", "answer> ")
        assert "new short warm 3" in say("yes")
        assert re.search(r"node +say", say("/steps"))

        (project / "prompt.txt").write_text("long")
        assert "new long warm 5" in say("hi")
        assert "process has ended" in say("die")
        assert "new long warm 8" in say("hi")
        assert "new short warm 3" in say("/state")
        chat.type("\x04")
        assert chat.process.wait(30) == 0
    assert not [*(tmp_path / "temporary").iterdir(), *project.glob(".sam-langgraph")]


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_chat_that_is_ended_from_outside_leaves_nothing(project, tmp_path, ending):
    with Terminal("dev", project, TMPDIR=tmp_path / "temporary") as chat:
        chat.expect("you> ")
        children = psutil.Process(chat.process.pid).children()
        getattr(chat.process, ending)()
        chat.process.wait(30)
        _, left = psutil.wait_procs(children, 10)
    assert children and all(child.status() == psutil.STATUS_ZOMBIE for child in left)
    assert not list((tmp_path / "temporary").iterdir())

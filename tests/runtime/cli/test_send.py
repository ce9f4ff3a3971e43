import base64
import json
import re

import pytest

from tests.runtime.cli.commands import PUPPET, Terminal, command
from tests.support.broker import free_port
from tests.support.fixtures import Site


@pytest.fixture(scope="module")
def site(broker_url):
    with Site(broker_url) as site:
        site.puppet = site.start(None, directory=PUPPET, SAM_DISCOVERY_INTERVAL_SECONDS=0.1)
        site.settings = {"SOLACE_BROKER_URL": site.url, "SAM_NAMESPACE": site.namespace}
        yield site


@pytest.fixture
def send(site):
    return lambda *arguments, **more: command("send", *arguments, **site.settings | more)


def test_a_streamed_answer_is_shown_once(send):
    done = send("Puppet", "-", stdin="stream one two three\n")

    assert (done.returncode, done.stdout, done.stderr) == (0, "one two three\n", "")


def test_a_character_that_the_code_page_lacks_is_escaped(send):
    done = send("Puppet", "stream 5 → 日本", PYTHONIOENCODING="cp1252")

    assert (done.returncode, done.stdout) == (0, "5 \\u2192 \\u65e5\\u672c\n")


def test_a_question_says_how_to_answer_it(send):
    asked = send("Puppet", "ask")
    answered = send("Puppet", "Lyon", *re.search(r"--context \w+", asked.stderr)[0].split())

    assert (asked.returncode, asked.stdout) == (3, "Which city?\n")
    assert (answered.returncode, answered.stdout) == (0, "Off to Lyon\n")


def test_files_and_data_reach_the_agent(send, tmp_path):
    (tmp_path / "notes.txt").write_text("milk")
    data = '{"n": 9007199254740993}'
    done = send("Puppet", "inspect", "--file", tmp_path / "notes.txt", "--data", data)

    assert json.loads(done.stdout) == ["sam_dev_user", [json.loads(data)], {"notes.txt": "milk"}]


def test_json_is_all_that_stdout_has(send):
    reply = json.loads(send("Puppet", "file out.txt", "--json", "--context", "c1").stdout)

    assert (reply["state"], reply["text"], reply["context_id"]) == ("completed", "Here.", "c1")
    assert [base64.b64decode(file["base64"]) for file in reply["files"]] == [b"a,b"]


def test_a_stored_file_is_saved(broker_url, tmp_path):
    with Site(broker_url) as site:
        site.start(
            None, directory=PUPPET, SAM_ARTIFACT_DIR=tmp_path, SAM_DISCOVERY_INTERVAL_SECONDS=0.1
        )
        settings = {"SOLACE_BROKER_URL": site.url, "SAM_NAMESPACE": site.namespace}
        arguments = "send", "Puppet", "file out.txt", "--save", tmp_path / "saved"
        with_store = command(*arguments, **settings, SAM_ARTIFACT_DIR=tmp_path)
        without = command(*arguments, **settings)

    assert with_store.returncode == 0
    assert [(f.name, f.read_text()) for f in (tmp_path / "saved").iterdir()] == [("out.txt", "a,b")]
    assert without.returncode == 1
    assert "SAM_ARTIFACT_DIR" in without.stderr


def test_a_failure_goes_to_stderr(send):
    done = send("Puppet", "fail")

    assert (done.returncode, done.stdout) == (1, "")
    assert "The agent failed." in done.stderr


def test_a_timeout_cancels_the_task(send, site):
    done = send("Puppet", "sleep", "--timeout", 2, "--context", "late")

    assert done.returncode == 124
    assert "Puppet did not answer within 2 seconds" in done.stderr
    site.puppet.wait_for_log("Task canceled")


def test_ctrl_c_cancels_the_task(site):
    with Terminal("send", "Puppet", "sleep", **site.settings) as terminal:
        terminal.expect("Sleeping")
        terminal.type("\x03")
        terminal.expect("The task was canceled.")
        assert terminal.process.wait(30) == 130


def test_an_unknown_agent_is_named_with_those_that_exist(send):
    done = send("Pupet", "hello", "--wait", 0.5)

    assert done.returncode == 5
    assert done.stderr == "There is no agent named 'Pupet' on the mesh. There are: Puppet.\n"


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["Puppet"], 2, "nothing to send"),
        (["Puppet", "--data", "{oops"], 2, "not JSON"),
        (["Puppet", "hi", "--timeout", "nan"], 2, "not a number of seconds"),
        (["Puppet/>", "hi"], 1, "cannot be the name of an agent"),
    ],
)
def test_bad_arguments_are_explained(send, arguments, code, message):
    done = send(*arguments)

    assert done.returncode == code
    assert message in done.stderr


def test_an_unreachable_broker_is_named(send):
    url = f"tcp://127.0.0.1:{free_port()}"
    done = send("Puppet", "hello", SOLACE_BROKER_URL=url)

    assert done.returncode == 1
    assert url in done.stderr
    assert "Traceback" not in done.stderr


def test_agents_are_listed(site, tmp_path):
    (tmp_path / ".env").write_text("".join(f"{k}={v}\n" for k, v in site.settings.items()))
    table = command("agents", "--wait", 1, "--dir", tmp_path)
    cards = command("agents", "--wait", 1, "--json", cwd=tmp_path)
    nobody = command("agents", "--wait", 0.2, cwd=tmp_path, SAM_NAMESPACE="elsewhere")

    assert table.stdout.split(maxsplit=1) == ["Puppet", "Does what the first word says.\n"]
    assert [card["name"] for card in json.loads(cards.stdout)] == ["Puppet"]
    assert (nobody.returncode, nobody.stdout) == (1, "")
    assert "SAM_NAMESPACE" in nobody.stderr

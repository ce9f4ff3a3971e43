"""The commands that work through the database, beside real replicas."""

import asyncio
import json
import subprocess
from functools import partial
from pathlib import Path

import psycopg
import pytest
from click.testing import CliRunner
from langgraph.types import interrupt
from psycopg.types.string import TextLoader

from solace_agent_mesh_langgraph.cli import main
from solace_agent_mesh_langgraph.engine import cancellation
from solace_agent_mesh_langgraph.files import make_artifacts
from solace_agent_mesh_langgraph.settings.storage import FileSettings
from solace_agent_mesh_langgraph.tasks import Content, File, PeerContext, PushConfig
from tests.runtime.cli.commands import command
from tests.runtime.storage.conftest import either_url, open_store, url  # noqa: F401
from tests.runtime.storage.releases import PADDING, said
from tests.runtime.storage.tools import chain, note, outcome, query, request, run_turn, until
from tests.runtime.telemetry.watching import Probe
from tests.support import ROOT
from tests.support.deployment import Deployment, say
from tests.support.deployment import chain as messages_chain
from tests.support.http import HttpCaller

# ruff: noqa: F811

HOLDER = ROOT / "tests/runtime/storage/agent"
HEEDS_ORDERS_AT_ONCE = (
    "from solace_agent_mesh_langgraph.engine import cancellation;"
    "cancellation.ORDER_SECONDS = 0.05;"
    "from solace_agent_mesh_langgraph.cli import main; main()"
)


@pytest.fixture
def cli(either_url, tmp_path, monkeypatch):
    """Runs the command in this process, and gives its result."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AGENT_STATE_DIR", str(tmp_path / "state"))

    async def cli(*words, code=0, **env):
        env = {"SAM_DATABASE_URL": either_url, "SAM_NAMESPACE": "acme"} | env
        done = await asyncio.to_thread(CliRunner().invoke, main, words, None, env, False)
        assert code in (None, done.exit_code), done.output
        return json.loads(done.stdout) if "--json" in words else done.output

    return cli


@pytest.fixture
def no_replicas(monkeypatch):
    monkeypatch.setattr(cancellation, "ORDER_SECONDS", 0)
    monkeypatch.setattr(cancellation, "PATIENCE_SECONDS", 0)


def dump(url):
    """Every row of every table. Of embedded databases, every byte of the folder."""
    if url is None:
        # From another process, since closing a file here would drop this one's locks on it.
        read = subprocess.run("cat state/*", shell=True, capture_output=True, check=True)
        return read.stdout.decode("latin-1")
    with psycopg.connect(url) as database:
        tables = database.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        database.adapters.register_loader("timestamptz", TextLoader)  # some are infinite
        return repr([database.execute(f"TABLE {name}").fetchall() for (name,) in tables])


async def hears_of_cancel(task):
    await until(
        lambda: task.replies and task.replies[-1]["result"]["status"]["state"] == "canceled"
    )


async def finish(store, message, *ending, **fields):
    await (await store.claim(message)).finish(outcome(*ending, **fields))


async def test_cancel_and_erase_reach_running_waiting_and_paused_tasks(
    either_url, cli, site, mesh, tmp_path
):
    cli = partial(cli, SAM_NAMESPACE=site.namespace)
    settings = {"SAM_TRANSPORTS": "solace,http", "SAM_HTTP_PORT": 0, "SAM_HTTP_USER": "ada"}
    settings |= {"SAM_DATABASE_URL": either_url or "", "AGENT_STATE_DIR": tmp_path / "state"}
    settings |= {"command": ["-c", HEEDS_ORDERS_AT_ONCE, "run"]}
    agent = site.start("agent.py:graph", directory=HOLDER, FOLDER=tmp_path, **settings)
    agent.wait_for_log("speaks A2A at")
    async with HttpCaller(Probe(agent).url) as http:
        paused = await mesh.ask("ask", context="paused")
        running = await mesh.send("hold", context="busy")
        await until((tmp_path / "holding").exists)
        unstored = await mesh.send("never", context="busy")
        stored = await http.send("never", context="busy")
        listed = {task["task_id"]: task["state"] for task in await cli("tasks", "list", "--json")}
        assert listed == {
            stored.task_id: "submitted",
            running.task_id: "working",
            paused.task_id: "input-required",
        }
        for task in (unstored, stored, running, paused):
            assert await cli("tasks", "cancel", task.task_id) == "Canceled.\n"
            await hears_of_cancel(task)
    assert said(await mesh.ask("Lyon", context="paused")) == ["ask", "Lyon"]
    assert "Canceled." in await cli("tasks", "cancel", paused.task_id)

    (tmp_path / "holding").unlink()
    await mesh.ask("one" + PADDING, context="c", user="leaver")
    leaving = [await mesh.send(text, context="c", user="leaver") for text in ("hold", "never")]
    await until((tmp_path / "holding").exists)
    staying = await mesh.send("hold", context="c", user="leaver2")
    await cli("erase", "--user", "leaver", "--yes")
    assert [(await task.ended()).state for task in leaving] == ["canceled", "canceled"]
    assert "leaver" not in dump(either_url).replace("leaver2", "")
    (tmp_path / "gate").touch()
    assert said(await staying.ended()) == ["hold"]
    assert "never" not in (tmp_path / "journal").read_text()
    # The replica has the erased chunks in its cache, and must store them again.
    assert said(await mesh.ask("one" + PADDING, context="c", user="leaver")) == ["one"]
    agent.stop()
    site.start("agent.py:graph", directory=HOLDER, FOLDER=tmp_path, **settings)
    assert said(await mesh.ask("two", context="c", user="leaver")) == ["one", "two"]


async def test_a_cancel_with_no_replica_goes_before_any_answer(
    either_url, cli, open_store, no_replicas
):
    def approve(state):
        return say(f"got {interrupt('Sure?')}" if state["messages"][-1].text == "pay" else "new")

    agent = await Deployment.of(messages_chain(approve), await open_store(either_url))
    await (paused := agent.send("pay")).finished
    assert "is stored" in await cli("tasks", "cancel", paused.request.task_id, code=3)
    assert (await agent.ask("yes")).content.text == "new"
    assert (await cli("tasks", "show", paused.request.task_id, "--json"))["state"] == "canceled"
    assert "No replica has" in await cli("tasks", "cancel", "unknown", code=1)
    assert await agent.storage.cancel_orders() == []


async def test_list_and_show_tell_tasks_apart_and_keep_stored_text_harmless(
    either_url, cli, open_store
):
    store, other = await open_store(either_url), await open_store(either_url, agent="é" * 50)
    nasty, long_id = "\x1b]0;x\x07\x9b\u202e\n%_", "ü" * 100
    content = Content(f"password=PRIVATE {nasty}", [{"api_key": "PRIVATE"}], [File(nasty)])
    first = request(task="same", user_id=nasty, content=content, metadata={"x": "PRIVATE"})
    await store.set_push_config(first, PushConfig("1", "PRIVATE", "PRIVATE", "", "", "1.0"))
    await finish(store, first, "failed", nasty)
    await finish(other, request(task="same"))
    await finish(store, request(task="answered"), "input-required")
    await finish(store, request(task=long_id), "input-required")
    await finish(await open_store(either_url, namespace="acme/test"), request(task="elsewhere"))

    listed = [(task["task_id"], task["state"]) for task in await cli("tasks", "list", "--json")]
    assert listed == [
        (long_id, "input-required"),
        ("answered", "superseded"),
        ("same", "completed"),
        ("same", "failed"),
    ]
    [failed] = await cli("tasks", "list", "--state", "failed", "--json")
    assert (failed["user_id"], failed["agent"]) == (nasty, "Agent")
    assert await cli("tasks", "list", "--user", "%", "--json") == []
    assert "more than 3" in await cli("tasks", "list", "--limit", "3")
    shown = await cli("tasks", "show", "same", "--user", nasty, "--json")
    assert [turn["reply"]["text"] for turn in shown["turns"]] == [nasty]
    outputs = [
        json.dumps(shown),
        await cli("tasks", "list"),
        await cli("tasks", "show", "same", "--agent", "Agent"),
        await cli("erase", "--user", nasty),
        ambiguous := await cli("tasks", "cancel", "same", code=1),
    ]
    for output in outputs:
        assert output.replace("\n", "").isprintable() and "PRIVATE" not in output
    assert "Several tasks" in ambiguous
    assert "is completed" in await cli("tasks", "cancel", "same", "--user", "ann", code=1)
    assert "No such task" in await cli("tasks", "show", "elsewhere", code=1)


async def test_show_gives_steps_only_when_asked_and_list_finds_a_conversation(
    either_url, cli, open_store
):
    def plan_query(state):
        raise LookupError("no column \x1b[2J")

    store, context = await open_store(either_url), "a/b%" * 80
    agent = await Deployment.of(messages_chain(plan_query), store, show_errors=False)
    await (turn := agent.send("go", context=context)).finished
    await agent.ask("go", context="a")
    task_id = turn.request.task_id
    [listed] = await cli("tasks", "list", "--context", context, "--json")
    assert listed["task_id"] == task_id
    assert await cli("tasks", "list", "--context", "ada", "--json") == []

    plain = await cli("tasks", "show", task_id)
    assert "Add --steps" in plain and "no column" not in plain
    shown = await cli("tasks", "show", task_id, "--steps")
    assert "plan_query  FAILED" in shown and "in plan_query" in shown and "\x1b" not in shown
    [fields] = (await cli("tasks", "show", task_id, "--steps", "--json"))["turns"]
    assert [(step["name"], step["state"]) for step in fields["steps"]] == [("plan_query", "failed")]
    assert "LookupError: no column" in fields["traceback"]


async def test_erase_takes_all_of_one_user_and_nothing_of_another(
    either_url, cli, open_store, no_replicas, tmp_path
):
    users = ["a.b", "a", "a.b.c", "a_b", "a%", "a~1b", "a/b", "a%2Fb", "x" * 300, "x" * 301]
    shelves = {}
    stores = [
        await open_store(either_url, name, space, lambda s: shelves.setdefault(s, s.make_store({})))
        for name, space in [("Agent", "acme"), ("é" * 50, "acme"), ("Agent", "acme/test")]
    ]
    (tmp_path / "files").mkdir()
    cli = partial(cli, SAM_ARTIFACT_DIR=str(tmp_path / "files"))
    artifacts = make_artifacts(FileSettings(directory=tmp_path / "files"), "acme")
    for number, user in enumerate(users):
        for store in stores:
            mark = f"<{number}>" if store in stores[:2] else "<elsewhere>"
            message = request(
                user_id=user, content=Content(mark), origin=("mesh", "http")[number % 2]
            )
            await run_turn(store, chain(note), {"log": [mark + PADDING]}, message)
            await store.set_push_config(message, PushConfig("1", mark, "", "", "", "1.0"))
            await store.add_peer_context(message, PeerContext("Peer", mark))
            await shelves[store].aput(("memories", user), "k", {"text": mark})
            await shelves[store].aput(("profiles",), user, {"text": mark})
        if number < 6:
            await artifacts.write(File("f.txt", content=b"x"), user, "chat")

    before = dump(either_url)
    planned = await cli("erase", "--user", "a.b", "--json")
    assert dump(either_url).count("<0>") == before.count("<0>") > 0
    assert [planned["removed"][kind] for kind in ("conversations", "push_configs")] == [2, 2]
    assert planned["removed"]["files"] == ["artifact://acme/a.b/chat/f.txt?version=0"]
    assert "'Peer'" in planned["not_reached"][0]
    assert any("'acme/test'" in line for line in planned["not_reached"])
    for number, user in enumerate(users):
        report = await cli("erase", "--user", user, "--yes", "--json")
        assert number or report["removed"] == planned["removed"]
        after = dump(either_url)
        assert f"<{number}>" not in after
        for mark in (f"<{kept}>" for kept in ["elsewhere", *range(number + 1, len(users))]):
            # A file and its log hold varying numbers of copies.
            assert after.count(mark) == before.count(mark) if either_url else mark in after
        assert len(await cli("tasks", "list", "--json")) == 2 * (len(users) - number - 1)
        assert len(list(tmp_path.rglob("f.txt/0"))) == max(5 - number, 0)


async def test_erase_leaves_what_may_be_another_users(either_url, cli, open_store, no_replicas):
    shelves = []
    store = await open_store(either_url, prepare=lambda s: shelves.append(s.make_store({})))
    for user in ("ann", "auth:ann", "bob", "memories"):
        await finish(store, request(user_id=user))
    for user in ("ann", "bob", "gone"):
        await shelves[0].aput(("notes", user), "k", {})
    await shelves[0].aput(("memories", "bob"), "k", {})

    async def erased(user, *words):
        report = await cli("erase", "--user", user, "--yes", "--json", *words)
        return report["removed"]["store_items"], " ".join(report["not_reached"])

    assert (await erased("memories"))[0] == []
    items, notes = await erased("ann")  # a graph knows both as "ann"
    assert items == [] and "['notes', 'ann', 'k']" in notes and "'auth:ann'" in notes
    assert (await erased("auth:ann"))[0] == [["notes", "ann", "k"]]
    assert len((await erased("bob"))[0]) == 2
    items, notes = await erased("gone")
    if either_url:  # which knows an agent only by its conversations
        assert items == [] and "--agent" in notes
        items, _ = await erased("gone", "--agent", "Agent")
    assert items == [["notes", "gone", "k"]]


async def test_erase_does_not_take_a_numbered_item_for_a_numbered_users(
    either_url, cli, open_store, no_replicas
):
    shelves = []
    store = await open_store(either_url, prepare=lambda s: shelves.append(s.make_store({})))
    await finish(store, request(user_id="42"))
    theirs = [["Users", "42"], ["notes", "42", "1"], ["notes", "42", "42"]]
    others = [["catalog", "42"], ["user_notes", "7", "42"]]
    for *namespace, key in theirs + others:
        await shelves[0].aput(tuple(namespace), key, {})

    report = await cli("erase", "--user", "42", "--yes", "--json")

    assert sorted(report["removed"]["store_items"]) == theirs
    for *namespace, key in others:
        assert await shelves[0].aget(tuple(namespace), key)
        assert repr([*namespace, key]) in " ".join(report["not_reached"])


async def test_erase_names_the_agents_that_it_was_told_to_leave_out(
    either_url, cli, open_store, no_replicas
):
    await finish(await open_store(either_url), request(user_id="ann"))
    assert "'Agent' keeps" in await cli("erase", "--user", "ann", "--agent", "agnet", "--yes")
    assert "'Agent' keeps" not in await cli("erase", "--user", "ann", "--agent", "Agent", "--yes")


@pytest.mark.parametrize("either_url", ["postgres"], indirect=True)
async def test_a_wrong_database_is_named_and_left_alone(url, cli, tmp_path):
    cli = partial(cli, SAM_DATABASE_URL=url)
    assert "No agent has used" in await cli("erase", "--user", "ann", "--yes", code=1)
    assert query(url, "SELECT to_regclass('sam_turns')") == [(None,)]
    assert "No agent has its database" in await cli("tasks", "list", code=1, SAM_DATABASE_URL=None)
    assert "pg_dump" in await cli("backup", "copies", code=1)
    assert list(tmp_path.iterdir()) == []
    assert "It is empty" in await cli("erase", "--user", "", "--yes", code=2)
    refused = command("tasks", "list", SAM_DATABASE_URL=url.replace("test-password", "PRIVATE"))
    assert refused.returncode == 1
    assert "authentication failed" in refused.stderr and "PRIVATE" not in refused.stderr


@pytest.mark.parametrize("either_url", ["sqlite"], indirect=True)
async def test_a_backup_of_a_running_agent_restores_its_chats_and_tasks(cli, site, mesh, tmp_path):
    def start(folder):
        settings = {"FOLDER": tmp_path, "AGENT_STATE_DIR": tmp_path / folder}
        return site.start("agent.py:graph", directory=HOLDER, **settings)

    agent = start("state")
    await mesh.ask("one" + PADDING, context="chat")
    await cli("backup", "copies")
    await mesh.ask("ask", context="chat")
    [copy] = (await cli("backup", "copies")).split()
    assert sorted(Path("copies").iterdir()) == [Path("copies/.gitignore"), Path(copy)]
    assert "backups alone" in await cli("backup", "state", code=1)
    assert "Cannot copy" in await cli("backup", f"{copy}/below", code=None)
    assert said(await mesh.ask("Paris", context="chat")) == ["one", "ask", "Paris"]
    agent.stop()

    start("copies")
    assert said(await mesh.ask("Lyon", context="chat")) == ["one", "ask", "Lyon"]

"""With no setting, an agent loses nothing when it is killed or its disk fills."""

import json
import resource
import shutil

import psutil
import pytest

from tests.runtime.cli.commands import command
from tests.runtime.http.conftest import webhook  # noqa: F401
from tests.runtime.storage.tools import until
from tests.runtime.telemetry.watching import Probe
from tests.support import ROOT
from tests.support.agent import AgentProcess
from tests.support.http import HttpAgent, HttpCaller

HOLDER = ROOT / "tests/runtime/storage/agent"

TUTORIAL = """
from langgraph.checkpoint.memory import MemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph
from fractions import Fraction

class State(MessagesState):
    share: Fraction  # which only pickle can store

def count(state, runtime):
    share = state.get("share", Fraction(1)) / 2
    runtime.store.put(("seen",), str(share), {})
    seen = sorted(item.key for item in runtime.store.search(("seen",)))
    return {"share": share, "messages": [("ai", f"{share} of {' '.join(seen)}")]}

saver = MemorySaver(serde=JsonPlusSerializer(pickle_fallback=True))
graph = StateGraph(State).add_node(count).add_edge(START, "count").compile(checkpointer=saver)
"""


def said(reply):
    assert reply.state == "completed", reply.replies
    return json.loads(reply.text)["said"]


async def test_a_killed_agent_goes_on_with_its_chats_questions_tasks_and_webhooks(
    tmp_path,
    webhook,  # noqa: F811
):
    settings = {"FOLDER": tmp_path, "AGENT_STATE_DIR": tmp_path / "state"}
    agent = HttpAgent(
        "agent.py:graph", directory=HOLDER, SAM_PUSH_ALLOW_LIST="127.0.0.1", **settings
    )
    options = {"stream": False, "blocking": False, "pushNotificationConfig": {"url": webhook.url}}
    with agent:
        async with agent.caller() as caller:
            await caller.ask("one", context="done")
            paused = await caller.ask("ask", context="paused")
            held = await caller.ask("hold", context="held", **options)
            await until((tmp_path / "holding").exists)
            agent.kill()
    (tmp_path / "gate").touch()
    with agent:
        async with agent.caller() as caller:
            await until(lambda: held.task_id in [body["id"] for *_, body in webhook.received])
            assert said(await caller.get(held.task_id)) == ["hold"]
            assert said(await caller.ask("Lyon", task_id=paused.task_id)) == ["ask", "Lyon"]
            assert said(await caller.ask("two", context="done")) == ["one", "two"]
    assert (tmp_path / "journal").read_text().split() == ["one", "ask", "hold", "two"]


@pytest.mark.parametrize("on_postgres", [False, True])
async def test_a_memory_saver_gives_way_to_storage(site, mesh, tmp_path, request, on_postgres):
    (tmp_path / "agent.py").write_text(TUTORIAL)
    shutil.copy(HOLDER / "agent_card.json", tmp_path)
    url = request.getfixturevalue("postgres_server").new_database() if on_postgres else ""
    settings = {"AGENT_STATE_DIR": "", "SAM_DATABASE_URL": url}
    for expected in ("1/2 of 1/2", "1/4 of 1/2 1/4"):
        agent = site.start(None, directory=tmp_path, **settings)
        assert (await mesh.ask("half", context="chat")).text == expected
        assert agent.stop() == 0 and "own checkpointer" not in agent.log
    assert len(list(tmp_path.glob(".sam-langgraph/*.sqlite"))) == (not on_postgres)
    assert (tmp_path / ".sam-langgraph").exists() != on_postgres


async def test_a_disk_that_takes_no_writes_refuses_new_work_and_loses_none(site, mesh, tmp_path):
    """The limit on a file's size makes the system refuse SQLite's writes, as a quota does."""
    settings = {"SAM_TRANSPORTS": "solace,http", "SAM_HTTP_PORT": 0, "FOLDER": tmp_path}
    agent = site.start("agent.py:graph", directory=HOLDER, **settings)
    agent.wait_for_log("speaks A2A at")
    probe, process = Probe(agent), psutil.Process(agent.process.pid)
    running = await mesh.send("hold", context="chat")
    await until((tmp_path / "holding").exists)
    assert (await probe.metrics())["sam_stored_bytes Tester"] > 50_000

    process.rlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
    (tmp_path / "gate").touch()
    await probe.becomes("/readyz", 503)
    refused = await mesh.ask("never", context="other")
    assert refused.state == "failed" and "is full" in refused.text
    async with HttpCaller(probe.url) as http:
        assert "is full" in str((await http.ask("never", stream=False)).replies)
    assert await probe.status("/healthz") == 200 and not running.replies

    process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert said(await running.ended()) == ["hold"]
    await probe.becomes("/readyz", 200)
    assert said(await mesh.ask("next", context="chat")) == ["hold", "next"]
    assert agent.log.count("new requests are refused") == 1
    assert "never" not in (tmp_path / "journal").read_text()


def test_a_folder_that_cannot_be_written_stops_the_start_and_fails_the_check(tmp_path):
    (tmp_path / "file").touch()
    settings = {"AGENT_STATE_DIR": tmp_path / "file/state", "FOLDER": tmp_path}
    agent = AgentProcess(HOLDER, settings).launch()
    assert agent.wait() == 1
    for output in (agent.log, command("check", HOLDER, **settings).stderr):
        assert "AGENT_STATE_DIR: cannot write in" in output and "Traceback" not in output


def test_dev_and_check_leave_nothing_behind(tmp_path):
    (tmp_path / "agent.py").write_text(TUTORIAL)
    settings = {"TMPDIR": tmp_path, "PYTHONDONTWRITEBYTECODE": 1}
    checked = command("check", tmp_path, **settings)
    assert f"SQLite, in {tmp_path}/.sam-langgraph" in checked.stdout
    chat = command("dev", tmp_path, stdin="half\nhalf\n", **settings)
    assert chat.stdout.splitlines()[-1] == "1/4 of 1/2 1/4"
    assert [file.name for file in tmp_path.iterdir()] == ["agent.py"]

"""The first release, as a real process, shares a database with this one."""

import base64
import json
import random
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.http.conftest import webhook  # noqa: F401
from tests.storage.tools import query, until
from tests.support.http import HttpAgent

pytestmark = pytest.mark.newer_langgraph  # the first release needs LangGraph 1.3

FIRST_RELEASE = "1090418"
HERE = Path(__file__).parent
PADDING = " " + random.Random(1).randbytes(1500).hex()  # enough to be stored in chunks
FILE = random.Random(2).randbytes(50_000)


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "archive", FIRST_RELEASE, "runtime"]
    archive = subprocess.run(command, cwd=HERE.parents[1], stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": folder / "runtime"}


@pytest.fixture
def start(url, tmp_path):
    settings = {"SAM_DATABASE_URL": url, "SAM_LEASE_SECONDS": 2, "FOLDER": tmp_path}
    settings["SAM_PUSH_ALLOW_LIST"] = "127.0.0.1"
    with ExitStack() as stack:
        yield lambda **env: stack.enter_context(
            HttpAgent("agent.py:graph", directory=HERE / "agent", **settings | env)
        )


def said(reply):
    assert reply.state == "completed", reply.replies
    return json.loads(reply.text)["said"]


async def test_what_the_first_release_stored_opens_whole_and_goes_on(
    url,
    start,
    first_release,
    tmp_path,
    webhook,  # noqa: F811
):
    options = {"stream": False, "pushNotificationConfig": {"url": webhook.url, "token": "t"}}
    old = start(**first_release)
    async with old.caller() as caller:
        done = await caller.ask("one" + PADDING, context="done", files=[("a.pdf", "x/y", FILE)])
        paused = await caller.ask("ask" + PADDING, context="paused", **options)
        await until(lambda: webhook.received)
        held = await caller.ask("hold" + PADDING, context="held", blocking=False, **options)
        await until((tmp_path / "holding").exists)
        old.kill()
    assert query(url, "SELECT to_regclass('sam_compatible_migrations')") == [(None,)]
    (tmp_path / "gate").touch()

    async with start().caller() as caller:
        assert (await caller.get(done.task_id)).text == done.text
        assert (await caller.call("ListTasks", {})).task["totalSize"] == 3
        again = await caller.ask("two", context="done")
        assert said(again) == ["one", "two"]
        assert json.loads(again.text)["files"] == [base64.b64encode(FILE).decode()]

        assert said(await caller.ask("Lyon", task_id=paused.task_id)) == ["ask", "Lyon"]
        await until(lambda: paused.task_id in [body["id"] for *_, body in webhook.received[1:]])
        assert {headers["x-a2a-notification-token"] for _, headers, _ in webhook.received} == {"t"}

        await until(lambda: held.task_id in [body["id"] for *_, body in webhook.received])
        assert said(await caller.get(held.task_id)) == ["hold"]
    assert (tmp_path / "journal").read_text().split() == ["one", "ask", "hold", "two"]


async def test_both_releases_serve_one_conversation(url, start, first_release, tmp_path):
    """The first release starts last, as a pod that restarts in a rolling update does."""
    new, old = start(), start(**first_release)
    async with new.caller() as ours, old.caller() as theirs:
        words = [f"w{n}" for n in range(12)]
        for n, word in enumerate(words):
            caller, files = theirs if n % 3 == 2 else ours, [("a.pdf", "x/y", FILE)] * (n == 0)
            reply = await caller.ask(word + PADDING, context="chat", files=files)
            assert said(reply) == words[: n + 1]
            assert json.loads(reply.text)["files"] == [base64.b64encode(FILE).decode()]
        assert query(url, "SELECT count(*) > 0 FROM sam_chunks") == [(True,)]

        for asking, answering in [(ours, theirs), (theirs, ours)]:
            paused = await asking.ask("ask" + PADDING, context="chat")
            words += ["ask", "Lyon"]
            assert said(await answering.ask("Lyon", task_id=paused.task_id)) == words

        held = await ours.ask("hold" + PADDING, context="chat", stream=False, blocking=False)
        await until((tmp_path / "holding").exists)
        new.kill()
        (tmp_path / "gate").touch()
        await until(lambda: not query(url, "SELECT 1 FROM sam_turns WHERE outcome IS NULL"))
        assert said(await theirs.get(held.task_id)) == [*words, "hold"]
    assert (tmp_path / "journal").read_text().split().count("hold") == 1


async def test_the_first_release_starts_a_delegated_task_from_a_chunked_history(
    url, site, mesh, first_release, tmp_path
):
    settings = {"directory": HERE / "agent", "SAM_DATABASE_URL": url, "FOLDER": tmp_path}
    new = site.start("agent.py:graph", **settings)
    assert said(await mesh.ask("one" + PADDING, context="chat")) == ["one"]
    new.stop()
    site.start("agent.py:graph", **settings, **first_release)
    assert said(await (await mesh.delegate("two", context="chat")).ended()) == ["one", "two"]

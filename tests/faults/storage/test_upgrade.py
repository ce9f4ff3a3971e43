"""Earlier releases, as real processes, on a database that this one upgrades."""

# ruff: noqa: F811

import asyncio
import base64
import json

import pytest

from tests.runtime.http.conftest import webhook  # noqa: F401
from tests.runtime.storage.releases import FILE, HERE, PADDING, RELEASES, release, said, start  # noqa: F401
from tests.runtime.storage.tools import query, until

pytestmark = pytest.mark.newer_langgraph  # release 1.0.0 needs LangGraph 1.3


@pytest.mark.parametrize("version", RELEASES)
async def test_what_an_earlier_release_stored_opens_whole_and_goes_on(
    url,
    start,
    release,
    version,
    tmp_path,
    webhook,
):
    options = {"stream": False, "pushNotificationConfig": {"url": webhook.url, "token": "t"}}
    old = start(**release(version))
    async with old.caller() as caller:
        done = await caller.ask("one" + PADDING, context="done", files=[("a.pdf", "x/y", FILE)])
        paused = await caller.ask("ask" + PADDING, context="paused", **options)
        await until(lambda: webhook.received)
        held = await caller.ask("hold" + PADDING, context="held", blocking=False, **options)
        await until((tmp_path / "holding").exists)
        old.kill()
    assert query(url, "SELECT v FROM sam_migrations") == [(1,)]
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


async def test_release_1_1_0_serves_a_conversation_beside_this_one(url, start, release, tmp_path):
    """It starts last, as a pod that restarts in a rolling update does."""
    new, old = start(), start(**release("1.1.0"))
    async with new.caller() as ours, old.caller() as theirs:
        words = [f"w{n}" for n in range(6)]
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


@pytest.mark.parametrize("outdated", ["1.0.0", "this one"])
async def test_a_replica_that_is_too_old_stops_and_leaves_its_request_on_the_queue(
    url, site, mesh, release, open_store, tmp_path, outdated
):
    settings = {"directory": HERE / "agent", "SAM_DATABASE_URL": url, "FOLDER": tmp_path}
    settings |= {"SAM_QUEUE_TYPE": "shared", "SAM_SHUTDOWN_GRACE_SECONDS": 1}
    code = release(outdated) if outdated in RELEASES else {}
    old = site.start("agent.py:graph", **settings, **code)
    assert said(await mesh.ask("one" + PADDING, context="chat")) == ["one"]
    if code:
        await (await open_store(url)).close()
    else:
        query(url, "INSERT INTO sam_migrations VALUES (99)")
    checkpoints = query(url, "SELECT count(*) FROM checkpoints")

    waiting = await mesh.send("two", context="chat")
    assert await asyncio.to_thread(old.wait) != 0 and "Upgrade" in old.log
    assert await asyncio.to_thread(old.launch().wait) != 0 and "schema version" in old.log
    assert not waiting.replies and query(url, "SELECT count(*) FROM checkpoints") == checkpoints

    query(url, "DELETE FROM sam_migrations WHERE v = 99")
    site.start("agent.py:graph", **settings)
    assert said(await waiting.ended()) == ["one", "two"]

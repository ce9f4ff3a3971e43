"""The manual's commands for backup and restore, with the real pg_dump and pg_restore."""

import base64
import json
import re

from tests.manual.test_manual import ROOT, shell
from tests.runtime.storage.releases import FILE, PADDING, said, start  # noqa: F401
from tests.runtime.storage.tools import query, until


async def test_a_backup_of_a_running_agent_restores_every_kind_of_task(
    url,
    start,  # noqa: F811
    postgres_server,
    tmp_path,
):
    page = (ROOT / "docs/storage.md").read_text()
    back_up, restore = re.findall(r"<!-- tested -->\s+```sh\n(.*?)```", page, re.S)
    agent, first = start(), {"message_id": "m", "files": [("a.pdf", "x/y", FILE)]}
    async with agent.caller() as caller:
        done = await caller.ask("one" + PADDING, **first)
        paused = await caller.ask("ask" + PADDING)
        held = await caller.ask("hold" + PADDING, stream=False, blocking=False)
        await until((tmp_path / "holding").exists)
        shell(back_up, tmp_path, SAM_DATABASE_URL=url)
        later = await caller.ask("later", context=done.context_id)
    agent.kill()
    (tmp_path / "gate").touch()
    shell(restore, tmp_path, NEW_DATABASE_URL=(restored := postgres_server.new_database()))

    async with start(SAM_DATABASE_URL=restored).caller() as caller:
        retried = await caller.ask("one" + PADDING, **first)
        assert (retried.task_id, retried.text) == (done.task_id, done.text)
        assert (await caller.get(later.task_id)).error["message"] == "Task not found."
        again = await caller.ask("two", context=done.context_id)
        assert said(again) == ["one", "two"]
        assert json.loads(again.text)["files"] == [base64.b64encode(FILE).decode()]
        assert said(await caller.ask("Lyon", task_id=paused.task_id)) == ["ask", "Lyon"]
        await until(lambda: not query(restored, "SELECT 1 FROM sam_turns WHERE outcome IS NULL"))
        assert said(await caller.get(held.task_id)) == ["hold"]
    assert (tmp_path / "journal").read_text().split() == ["one", "ask", "hold", "later", "two"]

"""A subscriber on one replica, and the task on another."""

from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.runtime.storage.tools import query
from tests.support.exchange import until
from tests.support.postgres import PgBouncer

DICTATION = {"graph": "dictation.py:graph", "directory": Path(__file__).with_name("agents")}
SENT = "SELECT is_called FROM sam_events_number_seq"
LISTENING = (
    "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND query ~ '^LISTEN'"
)


def shown(stream):
    text = ""
    for update in stream.updates:
        if artifact := update.get("artifact"):
            text = (text if update["append"] else "") + artifact["parts"][0]["text"]
    return text


@pytest.mark.parametrize("pooled", [False, pytest.param(True, marks=pytest.mark.tools)])
async def test_the_text_arrives_as_it_is_said(start, postgres_server, tmp_path, pooled):
    url, script = postgres_server.new_database(), tmp_path / "script"
    script.write_text("")

    async def dictate(line, stream, expected):
        with script.open("a") as lines:
            lines.write(f"{line}\n")
        await until(lambda: shown(stream) == expected)

    with PgBouncer(url) if pooled else nullcontext() as bouncer:
        shared = {"SAM_DATABASE_URL": bouncer.url if pooled else url, "SAM_LEASE_SECONDS": 3}
        one, two = start(2, **DICTATION, **shared, SAM_SHUTDOWN_GRACE_SECONDS=0)
        async with one.caller() as a, two.caller() as b:
            running = await a.send(str(script))
            await dictate("One", running, "One")
            assert query(url, SENT) == [(False,)]  # nobody listens yet

            early = await b.resubscribe(running.task_id)
            await dictate(" twø\0", early, "One twø\0")
            late = [await b.resubscribe(running.task_id) for _ in range(5)]
            await dictate(" three", late[-1], "One twø\0 three")
            assert early.statuses[0] == late[0].statuses[0] == "listening"
            assert len(query(url, "SELECT 1 FROM sam_watches")) == 1
            await until(lambda: bool(query(url, LISTENING)) != pooled)

            # The task moves to the subscribers' replica, and its node starts again.
            one.process.terminate()
            assert one.wait() == 0
            await dictate(" four", early, "One twø\0 three four")
            await dictate(".", early, "One twø\0 three four")
            assert {(await each.ended()).state for each in (early, *late)} == {"completed"}
            await until(lambda: not query(url, "SELECT 1 FROM sam_watches"))
            await until(lambda: not query(url, LISTENING))
        two.kill()
    assert "ERROR" not in one.log + two.log


@pytest.mark.parametrize("durable", [False, True])
async def test_a_subscriber_waits_on_a_question_until_it_closes(start, postgres_server, durable):
    one, two = (
        start(2, SAM_DATABASE_URL=postgres_server.new_database()) if durable else [start()] * 2
    )
    async with one.caller() as a, two.caller() as b:
        answered, passed_over = await a.ask("ask"), await a.ask("ask")
        streams = [
            await b.call("SubscribeToTask", {"id": each.task_id})
            for each in (answered, passed_over)
        ]
        await a.ask("Lyon", task_id=answered.task_id)
        await a.ask("Nice", context=passed_over.context_id)
        await until(lambda: all(each.closed for each in streams), 10)

    states = [each.events[-1]["statusUpdate"]["status"]["state"] for each in streams]
    assert states == ["TASK_STATE_COMPLETED", "TASK_STATE_CANCELED"]

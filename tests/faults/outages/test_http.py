"""An agent over HTTP that loses a replica, or its database."""

import asyncio

import pytest

from tests.runtime.http import conftest as http_fixtures
from tests.support.exchange import until
from tests.support.postgres import PostgresServer

start, webhook = http_fixtures.start, http_fixtures.webhook


@pytest.fixture
def shared(postgres_server):
    url = postgres_server.new_database()
    return {"SAM_DATABASE_URL": url, "SAM_LEASE_SECONDS": 3, "SAM_PUSH_ALLOW_LIST": "127.0.0.1"}


@pytest.mark.parametrize("ending", ["kill", "terminate"])
async def test_another_replica_resumes_the_task_and_pushes_it(
    start, shared, webhook, tmp_path, ending
):
    trace = tmp_path / "trace"
    one, two = start(2, **shared, TRACE_FILE=trace, SAM_SHUTDOWN_GRACE_SECONDS=0)
    async with one.caller() as a, two.caller() as b:
        running = await a.send("steps 3", pushNotificationConfig={"url": webhook.url, "token": "t"})
        await running.reached("second")
        getattr(one.process, ending)()
        assert (await (await b.resubscribe(running.task_id)).ended()).text == "second done"
        [(_, headers, task)] = await until(lambda: webhook.received)
    assert (task["status"]["state"], headers["x-a2a-notification-token"]) == ("completed", "t")
    assert trace.read_text().split() == ["first", "second", "second"]
    assert not running.replies and one.wait() == (0 if ending == "terminate" else -9)


async def test_while_the_database_is_away_a_send_is_refused_and_its_retry_runs_once(start):
    with PostgresServer() as server:
        async with start(SAM_DATABASE_URL=server.new_database()).caller() as caller:
            server.stop()
            assert (await caller.ask("hello", message_id="m")).response.status_code == 503
            server.start()
            while (asked := await caller.ask("hello", message_id="m")).response.is_error:
                await asyncio.sleep(0.1)
            history = await caller.ask("history", context=asked.context_id)
            assert history.text == '["hello", "echo: hello"]'

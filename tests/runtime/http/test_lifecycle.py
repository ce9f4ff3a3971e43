"""Signals and replicas. Kills and outages are in tests/faults/outages/test_http.py."""

import asyncio
import json
import time
from http.client import HTTPConnection

from tests.support.exchange import message_parts, until
from tests.support.mesh import new_id


async def test_sigterm_lets_streams_finish_and_idle_ones_do_not_hold_the_exit(start):
    agent = start(SAM_SHUTDOWN_GRACE_SECONDS=100)
    async with agent.caller() as caller, agent.caller() as earlier, agent.caller() as later:
        await earlier.card()
        idle = await caller.call("SubscribeToTask", {"id": (await caller.ask("ask")).task_id})
        running = await (await caller.send("sleep 3")).reached("sleeping")
        agent.process.terminate()
        await until(lambda: "Stopping" in agent.log)
        assert (await caller.http.get("/readyz")).status_code == 503
        assert (await caller.http.get("/healthz")).status_code == 200
        assert (await later.ask("too late")).response.status_code == 503
        last = await earlier.ask("hi")
        assert (last.text, last.response.headers["connection"]) == ("echo: hi", "close")
        assert (await running.ended()).text == "awake"
        await until(lambda: idle.closed)
        assert agent.wait() == 0 and "ERROR" not in agent.log


async def test_clients_on_kept_alive_connections_lose_nothing_to_sigterm(start):
    agent, answers = start(), []

    def ask_until_told_to_leave(pause):
        connection = HTTPConnection(agent.url.removeprefix("http://"), timeout=30)
        while True:
            message = {"role": "user", "messageId": new_id(), "parts": message_parts("hi")}
            call = {"jsonrpc": "2.0", "id": 1, "method": "message/send"}
            body = json.dumps(call | {"params": {"message": message}})
            connection.request("POST", "/", body, {"content-type": "application/json"})
            response = connection.getresponse()
            answers.append((pause, json.load(response)["result"]["status"]["state"]))
            if response.will_close:
                return
            time.sleep(pause)

    pauses = {0, 0.001, 0.01, 0.2}
    clients = asyncio.gather(*(asyncio.to_thread(ask_until_told_to_leave, each) for each in pauses))
    await until(lambda: {pause for pause, _ in answers} == pauses)
    agent.process.terminate()
    await clients
    assert {state for _, state in answers} == {"completed"} and agent.wait() == 0


async def test_a_task_that_outlasts_the_grace_period_goes_on_at_the_next_start(
    start, webhook, tmp_path
):
    settings = {"SAM_SHUTDOWN_GRACE_SECONDS": 0, "SAM_PUSH_ALLOW_LIST": "127.0.0.1"}
    settings |= {"AGENT_STATE_DIR": tmp_path, "TRACE_FILE": tmp_path / "trace"}
    agent = start(**settings)
    async with agent.caller() as caller:
        running = await caller.send("steps 3", pushNotificationConfig={"url": webhook.url})
        blocked = asyncio.create_task(caller.ask("sleep 600", stream=False))
        await running.reached("second")
        while (await caller.call("tasks/list", {"status": "working"})).task["totalSize"] < 2:
            pass
        agent.process.terminate()
        assert (await blocked).state == "working"
        await until(lambda: running.closed)
        assert agent.wait() == 0 and not running.replies
    async with start(**settings).caller() as caller:
        [(*_, task)] = await until(lambda: webhook.received)
        assert (task["id"], task["status"]["state"]) == (running.task_id, "completed")
        assert (await caller.cancel(blocked.result().task_id)).state == "canceled"
    assert (tmp_path / "trace").read_text().split() == ["first", "second", "second"]


async def test_any_replica_gets_answers_cancels_and_follows(start, postgres_server):
    one, two = start(2, SAM_DATABASE_URL=postgres_server.new_database())
    async with one.caller() as a, two.caller() as b:
        task_id = (await a.ask("twice")).task_id
        await b.ask("first", task_id=task_id)
        assert (await a.ask("second", task_id=task_id)).text == "first then second"
        seen = [(await each.get(task_id)).task for each in (a, b)]
        assert seen[0] == seen[1] and len(seen[0]["history"]) == 5

        running = await (await a.send("sleep 60")).reached("sleeping")
        following = await b.resubscribe(running.task_id)
        assert (await b.cancel(running.task_id)).state == "canceled"
        assert (await running.ended()).state == (await following.ended()).state == "canceled"

        retried = await asyncio.gather(*(each.ask("sleep 1", message_id="m") for each in (a, b)))
        history = await b.ask("history", context=retried[0].context_id)
        assert (retried[1].text, history.text) == ("awake", '["sleep 1", "awake"]')

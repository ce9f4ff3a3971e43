import json

import pytest

from tests.support.exchange import until

SET, GET, LIST, DELETE = (
    f"tasks/pushNotificationConfig/{verb}" for verb in ("set", "get", "list", "delete")
)


async def test_each_outcome_is_pushed_with_its_credentials_which_show_nowhere(
    agent, caller, webhook
):
    login = {"schemes": ["Bearer"], "credentials": "hook-secret"}
    config = {"url": f"{webhook.url}/hook", "token": "hook-token", "authentication": login}
    taken = await caller.ask("ask", stream=False, blocking=False, pushNotificationConfig=config)
    await until(lambda: webhook.received)
    await caller.ask("Lyon", task_id=taken.task_id)
    await until(lambda: len(webhook.received) == 2)
    (_, _, question), (path, headers, answer) = webhook.received
    assert (question["status"]["state"], answer["id"]) == ("input-required", taken.task_id)
    assert answer["artifacts"][0]["parts"][0]["text"] == 'got "Lyon"'
    assert (path, headers["authorization"]) == ("/hook", "Bearer hook-secret")
    assert headers["x-a2a-notification-token"] == "hook-token"
    shown = [(await caller.call(each, {"id": taken.task_id})).task for each in (GET, LIST)]
    assert shown[0]["pushNotificationConfig"]["url"] == config["url"] and shown[1] == shown[:1]
    tasks = (await caller.call("ListTasks", {"contextId": taken.context_id})).task
    assert tasks["totalSize"] == 1
    assert "hook-secret" not in json.dumps([shown, tasks, answer]) + agent.log


async def test_webhooks_can_be_added_and_deleted_later_in_either_version(caller, webhook):
    task_id = (await caller.ask("ask")).task_id
    for name in ("kept", "dropped"):
        config = {"taskId": task_id, "id": name, "url": f"{webhook.url}/{name}"}
        assert (await caller.call("CreateTaskPushNotificationConfig", config)).task == config
    dropped = {"id": task_id, "pushNotificationConfigId": "dropped"}
    assert (await caller.call(DELETE, dropped)).task is None
    assert (await caller.call(GET, dropped)).error["code"] == -32001
    webhook.statuses = [503]
    await caller.cancel(task_id)
    await until(lambda: len(webhook.received) == 2)
    assert [path for path, *_ in webhook.received] == ["/kept", "/kept"]
    assert webhook.received[1][2]["task"]["status"]["state"] == "TASK_STATE_CANCELED"


async def test_a_redirect_is_not_followed(agent, caller, webhook):
    webhook.statuses = [307]
    await caller.ask("hello", pushNotificationConfig={"url": f"{webhook.url}/?key=hush"})
    await until(lambda: "notification to 127.0.0.1: 307" in agent.log)
    assert len(webhook.received) == 1 and "hush" not in agent.log


@pytest.mark.parametrize(
    "config",
    [
        {"url": "http://localhost:PORT/"},
        {"url": "http://127.0.0.1@localhost:PORT/"},
        {"url": "http://localhost:PORT/127.0.0.1"},
        {"url": "ftp://127.0.0.1:PORT/"},
        {"url": "127.0.0.1:PORT"},
        {"url": "http://127.0.0.1:PORT/", "token": "two\r\nlines"},
    ],
)
async def test_a_webhook_off_the_list_is_refused_before_the_task_runs(caller, webhook, config):
    config = config | {"url": config["url"].replace("PORT", str(webhook.server_port))}
    asked = await caller.ask("ask")
    refused = await caller.ask("Lyon", task_id=asked.task_id, pushNotificationConfig=config)
    later = await caller.call(SET, {"taskId": asked.task_id, "pushNotificationConfig": config})
    assert refused.error["code"] == later.error["code"] == -32602
    assert (await caller.get(asked.task_id)).state == "input-required"

"""Every way to ask about a task over HTTP, in both versions of A2A."""

NOT_FOUND = -32001
PUSH = "tasks/pushNotificationConfig"


async def assert_unreachable(caller, task_id, context, hook):
    """The caller must have no task of their own yet. `hook` is the task's push setting."""
    message = {
        "messageId": "m",
        "taskId": task_id,
        "role": "ROLE_USER",
        "parts": [{"text": "Mine now"}],
    }
    about = "tasks/get tasks/cancel tasks/resubscribe GetTask CancelTask SubscribeToTask"
    calls = {
        **{method: {"id": task_id} for method in [*about.split(), f"{PUSH}/list"]},
        **{
            f"{PUSH}/{verb}": {"id": task_id, "pushNotificationConfigId": "hook"}
            for verb in ("get", "delete")
        },
        f"{PUSH}/set": {"taskId": task_id, "pushNotificationConfig": hook},
        "CreateTaskPushNotificationConfig": {"taskId": task_id, **hook},
        "ListTaskPushNotificationConfigs": {"taskId": task_id},
        **{
            f"{verb}TaskPushNotificationConfig": {"taskId": task_id, "id": "hook"}
            for verb in ("Get", "Delete")
        },
        **{method: {"message": message} for method in ("SendMessage", "SendStreamingMessage")},
    }
    codes = {
        method: (await caller.call(method, params)).error["code"]
        for method, params in calls.items()
    }
    assert codes == dict.fromkeys(calls, NOT_FOUND)
    assert (await caller.ask("Mine now", task_id=task_id)).error["code"] == NOT_FOUND
    for params in ({}, {"contextId": context}):
        assert (await caller.call("ListTasks", params)).task["totalSize"] == 0
    assert (await caller.ask("history", context=context)).text == "[]"

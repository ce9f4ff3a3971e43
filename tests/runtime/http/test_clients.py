"""The official clients, in both versions."""

import json
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
from a2a import types as a2a
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.utils.errors import TaskNotFoundError

from tests.support.exchange import until
from tests.support.installed import installed
from tests.support.mesh import new_id

State = a2a.TaskState


@pytest.fixture(params=["1.0", "0.3"])
async def connect(request, agent):
    sent = []

    async def note(each):
        if each.method == "POST":
            sent.append(json.loads(each.content)["method"])

    headers = {"Authorization": "Bearer open-sesame"}
    async with httpx.AsyncClient(
        headers=headers, timeout=60, event_hooks={"request": [note]}
    ) as http:
        card = await A2ACardResolver(http, agent.url).get_agent_card()
        del card.supported_interfaces[request.param == "1.0"]
        yield lambda **options: ClientFactory(ClientConfig(httpx_client=http, **options)).create(
            card
        )
    assert {"/" in method for method in sent} == {request.param == "0.3"}


async def say(client, text, *parts, task_id=None):
    parts = [a2a.Part(text=text), *parts]
    message = a2a.Message(message_id=new_id(), role="ROLE_USER", parts=parts, task_id=task_id)
    return [event async for event in client.send_message(a2a.SendMessageRequest(message=message))]


async def test_python_sends_and_gets_files(connect):
    client = connect(streaming=False)
    [made] = await say(client, "file")
    file, answer = (artifact.parts[0] for artifact in made.task.artifacts)
    assert (file.raw, file.filename, answer.text) == (b"a,b\n", "out.csv", "Here.")
    [seen] = await say(client, "inspect", file)
    [got] = json.loads(seen.task.artifacts[0].parts[0].text)["files"]
    assert (got["content"], got["mime_type"]) == (b"a,b\n".hex(), "text/csv")
    assert (await client.get_task(a2a.GetTaskRequest(id=made.task.id))).status == made.task.status
    with pytest.raises(TaskNotFoundError):
        await client.get_task(a2a.GetTaskRequest(id="none"))


async def test_python_streams_a_question_and_its_answer(connect):
    client = connect()
    first, *_, last = await say(client, "ask")
    assert last.status_update.status.state == State.TASK_STATE_INPUT_REQUIRED
    events = await say(client, "Lyon", task_id=first.task.id)
    parts = [part for each in events for part in each.artifact_update.artifact.parts]
    assert parts[-1].text == 'got "Lyon"'
    assert events[-1].status_update.status.state == State.TASK_STATE_COMPLETED


async def test_python_polls_subscribes_cancels_and_is_pushed_to(connect, webhook):
    [taken] = await say(connect(streaming=False, polling=True), "sleep 60")
    client, task_id = connect(), taken.task.id
    config = a2a.TaskPushNotificationConfig(task_id=task_id, id="hook", url=webhook.url)
    assert await client.create_task_push_notification_config(config) == config
    events = client.subscribe(a2a.SubscribeToTaskRequest(id=task_id))
    assert (await anext(events)).task.id == task_id
    canceled = await client.cancel_task(a2a.CancelTaskRequest(id=task_id))
    *_, last = [event async for event in events]
    assert last.status_update.status.state == canceled.status.state == State.TASK_STATE_CANCELED
    assert task_id in json.dumps((await until(lambda: webhook.received))[0][2])


@pytest.mark.tools
def test_javascript(agent):
    script = shutil.copy(Path(__file__).with_name("client.mjs"), installed("node"))
    seen = subprocess.check_output(["node", script, agent.url, "open-sesame"])
    assert json.loads(seen) == {
        "0.3": ["input-required", 'got "Lyon"', "from within", "canceled"],
        "1.0": ["TASK_STATE_INPUT_REQUIRED", 'got "Lyon"', "from within", "TASK_STATE_CANCELED"],
    }

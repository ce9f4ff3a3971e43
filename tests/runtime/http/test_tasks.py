"""What HTTP adds to the behaviour that both transports share."""

import asyncio
import json

import pytest
from a2a import types as v1
from a2a.compat.v0_3 import types as v03
from google.protobuf.json_format import ParseDict

from tests.support.exchange import until
from tests.support.mesh import new_id

EXACT = {"whole": 42, "big": 9007199254740993, "float": 2.0, "none": None}


async def send_v1(caller, *parts, **more):
    message = {"messageId": new_id(), "role": "ROLE_USER", "parts": list(parts)}
    return (await caller.call("SendMessage", {"message": message, **more})).replies[0]


async def test_a_send_blocks_unless_told_not_to(caller):
    assert (await caller.ask("sleep 0.1", stream=False)).text == "awake"
    taken = await caller.ask("sleep 0.5", stream=False, blocking=False)
    assert taken.state == "submitted"
    assert (await (await caller.resubscribe(taken.task_id)).ended()).text == "awake"


async def test_a_task_outlives_its_connection(caller):
    running = await (await caller.send("sleep 0.5")).reached("sleeping")
    running.reader.cancel()
    assert (await (await caller.resubscribe(running.task_id)).ended()).state == "completed"
    assert (await caller.get(running.task_id)).text == "awake"


async def test_a_late_subscriber_gets_the_text_so_far(caller):
    first = await caller.send("speak " + json.dumps(list("0123456789" * 100)))
    await until(lambda: len(first.deltas) > 1)
    late = await (await caller.resubscribe(first.task_id)).ended()
    assert late.text == (await first.ended()).text == "0123456789" * 100


async def test_answers_are_further_turns_of_the_task(caller):
    asked = await caller.ask("twice")
    await until(lambda: asked.closed)
    assert (asked.state, asked.events[-1]["final"], asked.deltas) == ("input-required", True, [])
    await caller.ask("a", task_id=asked.task_id)
    done = await caller.ask("b", task_id=asked.task_id, stream=False)
    assert (done.task_id, done.text) == (asked.task_id, "a then b")
    history = (await caller.get(asked.task_id)).task["history"]
    assert [each["role"] for each in history] == ["user", "agent", "user", "agent", "user"]
    assert (await caller.get(asked.task_id, historyLength=2)).task["history"] == history[-2:]
    assert (await caller.ask("c", task_id=asked.task_id)).error["code"] == -32004
    assert (await caller.cancel(asked.task_id)).error["code"] == -32002


async def test_a_question_that_another_task_answered_does_not_stay_open(caller):
    asked = await caller.ask("ask")
    assert (await caller.ask("x", task_id=asked.task_id, context="other")).error["code"] == -32602
    await caller.ask("Lyon", context=asked.context_id)
    assert (await caller.get(asked.task_id)).state == "canceled"


@pytest.mark.parametrize("stream", [True, False])
async def test_a_retried_message_is_the_same_task_and_runs_once(caller, stream):
    same = {"message_id": new_id(), "stream": stream}
    together = await asyncio.gather(*(caller.ask("sleep 0.2", **same) for _ in range(3)))
    later = await caller.ask("sleep 0.2", **same)
    assert {(each.task_id, each.text) for each in together} == {(later.task_id, later.text)}
    assert (await caller.ask("history", context=later.context_id)).text == '["sleep 0.2", "awake"]'
    assert (await caller.ask("other words", **same)).text == "echo: other words"


async def test_a_retried_answer_does_not_answer_the_next_question(caller):
    same = {"task_id": (await caller.ask("twice")).task_id, "message_id": new_id()}
    for _ in range(2):
        assert (await caller.ask("a", **same)).text.startswith("Second?")
    assert (await caller.ask("b", **same)).text == "a then b"


async def test_a_delegated_task_leaves_the_conversation_as_it_was(caller):
    context = (await caller.ask("one")).context_id
    asked = await caller.ask("ask", context=context, metadata={"sessionBehavior": "RUN_BASED"})
    assert (await caller.ask("Lyon", task_id=asked.task_id)).text == 'got "Lyon"'
    assert (await caller.ask("history", context=context)).text == '["one", "echo: one"]'
    assert "deep" in (await caller.ask("hello", metadata={"callDepth": 11})).text


async def test_tasks_are_listed_newest_first_in_pages(caller):
    context = new_id()
    ids = [(await caller.ask(text, context=context)).task_id for text in ("a", "fail", "c")]

    async def listed(method="ListTasks", **params):
        return (await caller.call(method, {"contextId": context, **params})).task

    first = await listed(pageSize=2, includeArtifacts=True)
    rest = await listed(pageSize=2, pageToken=first["nextPageToken"])
    ParseDict(first, v1.ListTasksResponse())
    assert [task["id"] for task in first["tasks"] + rest["tasks"]] == ids[::-1]
    assert (first["totalSize"], rest["nextPageToken"]) == (3, "")
    assert first["tasks"][0]["artifacts"] and "artifacts" not in rest["tasks"][0]
    assert (await listed(status="TASK_STATE_FAILED"))["tasks"][0]["id"] == ids[1]
    assert (await listed("tasks/list", status="completed"))["totalSize"] == 2
    assert (await listed(statusTimestampAfter="2999-01-01T00:00:00Z"))["tasks"] == []


@pytest.mark.parametrize("value", [EXACT, [1, 9007199254740993], "text"])
async def test_data_keeps_its_exact_value_in_both_versions(caller, value):
    reply = await send_v1(caller, {"text": "inspect"}, {"data": value})
    task = reply["result"]["task"]
    seen = json.loads(task["artifacts"][0]["parts"][0]["text"])["data"]
    new = (await caller.call("GetTask", {"id": task["id"]})).task["history"][0]["parts"]
    old = (await caller.get(task["id"])).task["history"][0]["parts"]
    again = json.loads((await caller.ask(parts=old)).text)["data"]
    assert json.dumps([*seen, new[1]["data"], *again]) == json.dumps([value] * 3)


@pytest.mark.parametrize("text", ["file", "ask", "fail", "sleep 0", "nested", "a\u2028b\x85c\r\n"])
async def test_every_event_is_valid_for_the_sdk(caller, text):
    for event in (await caller.ask(text)).events:
        v03.SendStreamingMessageSuccessResponse.model_validate({"result": event})
    message = {"messageId": new_id(), "role": "ROLE_USER", "parts": [{"text": text}]}
    body = {"jsonrpc": "2.0", "id": 7, "method": "SendStreamingMessage"}
    response = await caller.http.post("/", json=body | {"params": {"message": message}})
    events = [json.loads(line[5:]) for line in response.text.splitlines() if line]
    kinds = [ParseDict(e["result"], v1.StreamResponse()).WhichOneof("payload") for e in events]
    assert (kinds[0], kinds[-1], events[0]["id"]) == ("task", "status_update", 7)


async def test_a_question_answered_by_context_is_not_listed_as_open(caller):
    context = (await caller.ask("ask")).context_id
    await caller.ask("Lyon", context=context)
    open_ones = {"contextId": context, "status": "TASK_STATE_INPUT_REQUIRED"}
    assert (await caller.call("ListTasks", open_ones)).task["tasks"] == []

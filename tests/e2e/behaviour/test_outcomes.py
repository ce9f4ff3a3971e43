"""Every request gets exactly one outcome, and a failure never looks like success."""

import json
import time

import pytest

from tests.support.mesh import new_id


async def test_an_answer_is_a_completed_task(caller):
    asked = await caller.ask("héllo 世界")
    assert (asked.state, asked.text) == ("completed", "echo: héllo 世界")
    assert (asked.task["id"], asked.task["contextId"]) == (asked.task_id, asked.context_id)
    assert "世界" not in caller.process.log


async def test_an_error_fails_the_task_and_its_details_stay_in_the_log(caller):
    asked = await caller.ask("fail")
    assert asked.state == "failed"
    assert "failed" in asked.text and "hunter2" not in json.dumps(asked.replies + asked.updates)
    assert "ValueError: the password is hunter2" in caller.process.log
    assert (await caller.ask("next", context=asked.context_id)).text == "echo: next"


@pytest.mark.parametrize("command", ["leave", "abort"])
async def test_a_node_that_exits_fails_only_its_own_task(caller, command):
    other = await (await caller.send("sleep 0.3")).reached("sleeping")
    assert (await caller.ask(command)).state == "failed"
    assert (await other.ended()).text == "awake"


async def test_a_timeout_fails_the_task_and_a_setting_shows_errors(connect):
    caller = await connect(SAM_TASK_TIMEOUT_SECONDS=1.5, SAM_SHOW_ERROR_DETAILS="true")
    late = await caller.ask("sleep 60")
    assert late.state == "failed" and "timed out" in late.text
    assert "ValueError: the password" in (await caller.ask("fail", context=late.context_id)).text


async def test_a_silent_graph_replies_but_not_with_an_earlier_answer(caller):
    first = await caller.ask("hello")
    second = await caller.ask("silent", context=first.context_id)
    assert (second.state, second.text) == ("completed", "The agent finished without an answer.")


@pytest.mark.parametrize("command", ["sleep 60", "block 5", "stubborn"])
async def test_cancel_ends_a_running_task(caller, command):
    running = await (await caller.send(command)).reached("sleeping")
    await caller.cancel(running.task_id)
    assert (await running.ended()).state == "canceled"
    after = await caller.ask("history", context=running.context_id)
    assert json.loads(after.text) == [command]
    assert len(running.replies) == 1


async def test_cancel_ends_a_task_that_waits_for_its_conversation(caller):
    first = await (await caller.send("sleep 60")).reached("sleeping")
    second = await caller.send("never", context=first.context_id)
    await caller.cancel(second.task_id)
    assert (await second.ended()).state == "canceled" and not first.replies
    await caller.cancel(first.task_id)
    assert "never" not in (await caller.ask("history", context=first.context_id)).text


async def test_cancel_withdraws_a_question(caller):
    paused = await caller.ask("ask")
    await caller.cancel(paused.task_id)
    deadline = time.monotonic() + 20
    while (await caller.get(paused.task_id)).state != "canceled":
        assert time.monotonic() < deadline
    assert (await caller.ask("Lyon", context=paused.context_id)).text == "echo: Lyon"


async def test_get_shows_a_task_as_it_stands(caller):
    running = await (await caller.send("sleep 1")).reached("sleeping")
    assert (await caller.get(running.task_id)).state in ("working", "completed")
    await running.ended()
    found = await caller.get(running.task_id)
    assert (found.state, found.text) == ("completed", "awake")
    assert (await caller.get(new_id())).error["code"] == -32001

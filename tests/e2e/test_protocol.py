"""SAM's dialect of A2A, with messages written from its contract."""

import asyncio
import json
import time

import pytest

from tests.support.exchange import message_parts, until
from tests.support.mesh import new_id

PEER_1 = (
    "You are part of a multi-agent AI platform. Some advice follows.\n\n"
    "Now please execute this task that was given to you:\n\n"
)
PEER_2 = "Request from Trip Planner. Say what you could not find.\n\n"


def request(**changes):
    message = {"role": "user", "messageId": "m", "parts": message_parts("hi")}
    body = {"jsonrpc": "2.0", "id": "t", "method": "message/send", "params": {"message": message}}
    return json.dumps(body | changes).encode()


def with_parts(*parts):
    return request(params={"message": {"parts": list(parts)}})


async def test_the_card_is_published_again_and_again(sam):
    first, second = await sam.card(), await sam.card()
    assert first == second
    assert first["url"] == f"solace:{sam.base}/agent/request/Tester"


@pytest.mark.parametrize(
    ("payload", "code", "rpc_id", "says"),
    [
        (b"{nope", -32700, None, "not JSON"),
        (b"\xff\x00\xfe\x01\x02", -32700, None, "not JSON"),
        (b'{"id": NaN}', -32700, None, "NaN"),
        (b"[]", -32600, None, "object"),
        (request(jsonrpc="1.0"), -32600, "t", "2.0"),
        (request(id=None), -32600, None, "needs an id"),
        (request(id=True), -32600, None, "id must"),
        (request(method="tasks/juggle", id=7), -32601, 7, "message/send"),
        (request(params=[]), -32602, "t", "object"),
        (request(params={}), -32602, "t", "message"),
        (request(method="tasks/get", params={}), -32602, "t", "id"),
        (with_parts({"kind": "text"}), -32602, "t", "parts[0]"),
        (with_parts({"file": {"bytes": "%%"}}), -32602, "t", "base64"),
        (request(params="x" * 1_000_000), -32600, "t", "SAM_MAX_REQUEST_BYTES"),
        (b'{"id":"t","params":' + b"[" * 70 + b"]" * 70 + b"}", -32600, "t", "64 levels"),
        (b'{"id":"t","params":' + b"[" * 500_000, -32600, "t", "64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_gets_the_right_error(sam, payload, code, rpc_id, says):
    refused = await (await sam.raw(payload)).ended()
    assert (refused.error["code"], refused.replies[0]["id"]) == (code, rpc_id)
    assert says in refused.error["message"]


async def test_a_minimal_request_is_served(sam):
    asked = await (await sam.raw(b"\xef\xbb\xbf" + request(id=41))).ended()
    assert (asked.replies[0]["id"], asked.task["id"], asked.text) == (41, "41", "echo: hi")


async def test_requests_that_cannot_be_answered_do_no_harm(sam):
    await sam.publish(request(id=new_id()))
    await sam.publish(request(id=new_id()), {"replyTo": "x" * 300})
    response = await sam.raw(b'{"jsonrpc": "2.0", "id": 1, "result": {}}')
    assert (await sam.ask("next")).text == "echo: next" and not response.replies


@pytest.mark.parametrize(
    ("texts", "heard"),
    [
        (["Request received by gateway at: 2030-01-01T10:00:00+00:00", "hi"], "hi"),
        ([PEER_1 + "hi"], "hi"),
        ([PEER_2 + "hi"], "hi"),
        (["Request from Bob. Is it done?\n\nhi"], "Request from Bob. Is it done?\n\nhi"),
        (["one", "two"], "one\ntwo"),
    ],
)
async def test_only_the_users_words_reach_the_graph(sam, texts, heard):
    asked = await sam.ask(parts=[{"kind": "text", "text": text} for text in texts])
    assert asked.text == f"echo: {heard}"


@pytest.mark.parametrize("config", [{"user_profile": {"id": "ada", "n": 1}}, '{"user_timezone":1}'])
async def test_the_users_config_is_echoed_as_it_came_and_the_token_is_not(sam, config):
    asked = await sam.ask("inspect", properties={"a2aUserConfig": config, "authToken": "s3cret"})
    assert asked.properties == {"a2aUserConfig": config, "userId": "ada"}
    assert "s3cret" not in asked.text


async def test_silent_work_shows_signs_of_life(sam):
    running = await sam.delegate("sleep 60")
    await until(lambda: len(running.updates) >= 4)
    assert {(u["taskId"], u["final"], u["status"]["state"]) for u in running.updates} == {
        (running.task_id, False, "working")
    }
    await sam.cancel(running.task_id.removeprefix("a2a_subtask_"), user=None)
    assert (await running.ended()).state == "canceled"


async def test_another_user_cannot_see_cancel_or_continue_a_task(sam):
    first = await sam.ask("secret")
    running = await (await sam.send("sleep 1", context=first.context_id)).reached("sleeping")
    await sam.cancel(running.task_id, user="eve")
    assert (await sam.get(first.task_id, user="eve")).error["code"] == -32001
    assert (await sam.ask("history", context=first.context_id, user="eve")).text == "[]"
    assert (await running.ended()).state == "completed"


async def test_a_cancel_that_asks_for_an_answer_gets_one(sam):
    async def cancel(task_id):
        return await (await sam.call("tasks/cancel", {"id": task_id})).ended()

    user = {"user": "default_user"}
    running = await (await sam.send("sleep 60", **user)).reached("sleeping")
    assert (await cancel(running.task_id)).state == "canceled"
    assert (await cancel((await sam.ask("hi", **user)).task_id)).error["code"] == -32002
    assert (await cancel(new_id())).error["code"] == -32001


async def test_a_repeated_request_gets_the_same_reply_without_running(sam):
    first = await sam.ask("one")
    again = await sam.ask("one", task_id=first.task_id, context=first.context_id)
    assert again.replies == first.replies
    assert (await sam.ask("history", context=first.context_id)).text == '["one", "echo: one"]'


async def test_a_deleted_chat_is_erased_and_its_task_canceled(sam):
    first = await sam.ask("secret")
    running = await (await sam.send("sleep 60", context=first.context_id)).reached("sleeping")
    await sam.session_event("deleted", session_id=first.context_id, user_id="ada")
    assert (await running.ended()).state == "canceled"
    assert (await sam.ask("history", context=first.context_id)).text == "[]"
    assert (await sam.get(first.task_id)).error


async def test_a_message_just_behind_a_deletion_begins_a_new_conversation(sam):
    context = new_id()
    for _ in range(10):
        await sam.ask("secret", context=context)
        _, behind = await asyncio.gather(
            sam.session_event("deleted", session_id=context, user_id="ada"),
            sam.ask("history", context=context),
        )
        assert behind.text == "[]"
        assert (await sam.get(behind.task_id)).state == "completed"


async def test_a_request_to_compact_is_declined_at_once(sam):
    heard = []
    await sam.connection.subscribe(
        [f"{sam.namespace}/sam/events/session/compact_res*"], heard.append
    )
    await sam.session_event("compact_request", agent_id="Tester", correlation_id="c1")
    data = json.loads((await until(lambda: heard))[0].payload)["data"]
    assert (data["correlation_id"], data["success"]) == ("c1", False)


async def test_guillemets_lose_no_text(sam):
    asked = await sam.ask("speak " + json.dumps(["«bon", "jour» «math", ":1» then « open"]))
    expected = "«bonjour» «\u2060math:1» then \u2039\u2039 open"
    assert "".join(asked.deltas) == asked.text == expected


async def test_a_call_that_is_too_deep_is_refused(sam):
    refused = await sam.ask("hi", properties={"callDepth": "11"})
    assert refused.state == "failed" and "10 deep" in refused.text


@pytest.mark.parametrize("shown", [True, False])
async def test_models_and_tools_appear_as_signals(site, mesh, shown):
    site.start("tools.py:graph", SAM_SHOW_TOOL_DATA=shown)
    asked = await mesh.ask(json.dumps([["add", {"a": 40, "b": 2}]]))
    _, response, start, result, second_call, _ = asked.signals
    call = response["data"]["content"]["parts"][0]["function_call"]
    assert start["function_call_id"] == result["function_call_id"] == call["id"]
    assert (start["type"], start["tool_name"]) == ("tool_invocation_start", "add")
    assert start["tool_args"] == call["args"] == ({"a": 40, "b": 2} if shown else {})
    assert ("sum 42" in json.dumps([result, second_call])) is shown
    assert "".join(asked.deltas) == "Results: sum 42"
    usage = asked.task["metadata"]["token_usage"]
    assert (usage["total_input_tokens"], usage["total_tokens"]) == (14, 20)


async def test_a_gateway_whose_clock_is_behind_can_still_answer(sam):
    def behind():
        return {"timestamp": int(time.time() * 1000) - 60_000}

    asked = await sam.ask("ask", properties=behind())
    await asyncio.sleep(0.5)
    assert (
        await sam.ask("Lyon", context=asked.context_id, properties=behind())
    ).text == 'got "Lyon"'

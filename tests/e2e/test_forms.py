"""SAM 2's forms, with messages written from its contract."""

import json

import pytest

from tests.support.exchange import message_parts, until
from tests.support.mesh import new_id

WEB_UI = {"traceId": "trace", "gatewayCapabilities": '{"interactive_user_input": true}'}


async def form_of(task, number=1):
    def forms():
        return [each for each in task.signals if each["type"] == "user_input_request"]

    await until(lambda: len(forms()) >= number)
    return forms()[number - 1]


async def respond(sam, task, form, data, status="answered", user="ada"):
    response = {"type": "user_input_response", "request_id": form["request_id"]}
    parts = message_parts(data=response | {"status": status, "data": data})
    message = {"messageId": new_id(), "taskId": task.task_id, "parts": parts}
    body = {"jsonrpc": "2.0", "id": task.task_id, "method": "message/send"}
    payload = json.dumps(body | {"params": {"message": message}}).encode()
    await sam.publish(payload, {"userId": user, "traceId": "trace"})


def button(form, label):
    components = {each["id"]: each for each in form["surface"]["components"]}
    [found] = (
        c for c in components.values() if components.get(c.get("child"), {}).get("text") == label
    )
    return found["action"]["event"]


async def test_the_task_stays_open_through_two_forms(sam):
    task = await sam.send("twice", properties=WEB_UI)
    first = await form_of(task)
    await respond(sam, task, first, {"answers": {"q0": "evil"}}, user="eve")
    await respond(sam, task, first, {"answers": {"q0": "a"}})
    second = await form_of(task, 2)
    await respond(sam, task, first, {"answers": {"q0": "stale"}})
    seen = len(task.updates)
    await until(lambda: len(task.updates) > seen + 1)  # signs of life while the form is open
    assert not task.replies
    await respond(sam, task, second, {"answers": {"q0": "__other__"}, "other_text": {"q0": "b"}})
    assert (await task.ended()).text == "a then b" and len(task.replies) == 1


async def test_every_component_of_a_form_hangs_from_its_root(sam):
    task = await sam.send("both", properties=WEB_UI)
    form = await form_of(task)
    components = {each["id"]: each for each in form["surface"]["components"]}
    reached = ["root"]
    for name in reached:
        each = components[name]
        reached += each.get("children", {}).get("explicitList", [])
        reached += [each["child"]] if "child" in each else []
    assert sorted(reached) == sorted(components)
    await respond(sam, task, form, {"answers": {"q0": "L", "q1": "R"}})
    assert (await task.ended()).text == "right=R"


@pytest.mark.parametrize(
    ("command", "label", "answer"),
    [("confirm", "Yes", "done"), ("confirm", "No", "kept"), ("choose", "small", "small")],
)
async def test_a_choice_is_a_button(sam, command, label, answer):
    task = await sam.send(command, properties=WEB_UI)
    form = await form_of(task)
    await respond(sam, task, form, button(form, label)["context"])
    assert (await task.ended()).text == answer


async def test_the_cancel_button_cancels_the_task(sam):
    task = await sam.send("confirm", properties=WEB_UI)
    form = await form_of(task)
    assert button(form, "Cancel")["name"] == "cancel"
    await respond(sam, task, form, None, status="cancelled")
    assert (await task.ended()).state == "canceled"


async def test_an_ordinary_message_answers_too_and_the_forms_task_ends(sam):
    task = await sam.send("ask", properties=WEB_UI)
    await form_of(task)
    assert (await sam.ask("Lyon", context=task.context_id)).text == 'got "Lyon"'
    assert (await task.ended()).state == "input-required"


@pytest.mark.parametrize(
    "properties",
    [
        {"traceId": "t", "gatewayCapabilities": '{"interactive_user_input": false}'},
        {"traceId": "t"},
        {"gatewayCapabilities": {"interactive_user_input": True}},
    ],
)
async def test_a_caller_with_no_forms_gets_a_plain_question(sam, properties):
    asked = await sam.ask("ask", properties=properties)
    assert (asked.state, asked.signals, asked.deltas) == ("input-required", [], ["Which city?"])


@pytest.mark.parametrize(
    ("command", "labels"),
    [("confirm", []), ("twice", ["Your answer"]), ("both", ["Answer 1", "Answer 2"])],
)
async def test_slack_and_teams_are_given_each_question_and_a_label(sam, command, labels):
    task = await sam.send(command, properties=WEB_UI)
    components = (await form_of(task))["surface"]["components"]

    title, *questions = [c["text"] for c in components if c.get("variant") in ("h3", "body")]
    assert (title, len(questions)) == ("Input needed", len(labels) or 1)
    assert all("?" in question for question in questions)
    assert [c["label"] for c in components if c["component"] == "TextField"] == labels
    if command == "both":
        assert [question[:3] for question in questions] == ["1. ", "2. "]

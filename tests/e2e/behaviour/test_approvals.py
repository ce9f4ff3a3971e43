import json

import pytest


async def converse(caller, *texts):
    exchanges = [await caller.ask(texts[0])]
    for text in texts[1:]:
        options = {"data": text} if isinstance(text, dict) else {"text": text}
        exchanges.append(await caller.ask(context=exchanges[0].context_id, **options))
    return exchanges


def calls(*pairs):
    return json.dumps(pairs)


async def test_the_next_message_answers_a_question(caller):
    asked, answered = await converse(caller, "ask", "Lyon")
    assert (asked.state, asked.text) == ("input-required", "Which city?")
    assert asked.data[0]["interrupts"][0]["value"] == "Which city?"
    assert (answered.state, answered.text) == ("completed", 'got "Lyon"')


async def test_a_data_part_answers_with_its_value(caller):
    assert (await converse(caller, "ask", {"zip": 69001}))[1].text == 'got {"zip": 69001}'


async def test_a_message_sent_while_the_graph_works_answers_nothing(caller):
    first = await (await caller.send("hesitate")).reached("thinking")
    early = await caller.ask("ok", context=first.context_id)
    assert early.state == "input-required" and "Delete it?" in early.text
    assert (await caller.get(first.task_id)).state == "input-required"
    assert (await caller.ask("no", context=first.context_id)).text == "kept"


async def test_a_node_can_ask_twice(caller):
    _, second, done = await converse(caller, "twice", "a", "b")
    assert second.text.startswith("Second?") and '"cost": 42' in second.text
    assert done.text == "a then b"


async def test_a_subgraph_that_a_sync_node_invokes_can_ask(caller):
    asked, done = await converse(caller, "invoke", "this")
    assert (asked.text, done.text) == ("Inner question?", "inner got this")


@pytest.mark.parametrize(
    ("texts", "answer"),
    [
        (["confirm", "yes, if it is empty", "Yes please!"], "done"),
        (["confirm", "hmm", "no"], "kept"),
        (["choose", "medium", "LARGE"], "large"),
        (["address", '{"city": "Lyon"}', '{"city": "Lyon", "floor": 3}'], "floor 3"),
    ],
)
async def test_an_answer_that_does_not_fit_the_schema_asks_again(caller, texts, answer):
    _, again, done = await converse(caller, *texts)
    assert (again.state, done.text) == ("input-required", answer)


async def test_one_yes_does_not_answer_two_questions(caller):
    asked, again = await converse(caller, "both", "yes")
    ids = {each["value"]: each["id"] for each in asked.data[0]["interrupts"]}
    assert all(each in asked.text for each in ids.values())
    assert again.state == "input-required" and len(again.data[0]["interrupts"]) == 2
    keyed = {ids["Go left?"]: "L", ids["Go right?"]: "R"}
    await caller.ask(data=keyed, context=asked.context_id)
    history = json.loads((await caller.ask("history", context=asked.context_id)).text)
    assert history == ["both", "left=L", "right=R"]


async def test_questions_can_be_answered_one_by_one(caller):
    _, rest, _, history = await converse(caller, "both", "2: R", "L", "history")
    assert (rest.state, rest.text) == ("input-required", "right=R\n\nGo left?")
    assert json.loads(history.text) == ["both", "left=L", "right=R"]


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize(
    ("answer", "result"),
    [
        ("approve", "paid 5"),
        ("No, too much", "with reason: No, too much"),
        ('edit {"amount": 2}', "paid 2"),
        ("respond it is free", "it is free"),
        ({"type": "approve"}, "paid 5"),
    ],
)
async def test_tool_approval(connect, mode, answer, result):
    caller = await connect(
        "tools.py:graph", **({} if mode == "batched" else {"INTERRUPT_MODE": mode})
    )
    asked, unclear, done = await converse(caller, calls(["pay", {"amount": 5}]), "maybe", answer)
    assert "`pay`" in asked.text and '"amount": 5' in asked.text
    assert unclear.state == "input-required"
    assert done.state == "completed" and result in done.text


@pytest.mark.parametrize(
    "answer", ["1: yes\n2: no", {"decisions": [{"type": "approve"}, {"type": "reject"}]}]
)
async def test_each_tool_call_gets_its_own_decision(connect, answer):
    caller = await connect("tools.py:graph")
    both = calls(["pay", {"amount": 5}], ["delete", {"name": "x"}])
    _, barred, done = await converse(caller, both, '1: yes\n2: edit {"name": "y"}', answer)
    assert barred.state == "input-required"
    assert "paid 5" in done.text and "rejected" in done.text and "deleted" not in done.text


async def test_a_breakpoint_asks_before_its_node(connect):
    caller = await connect("tester.py:with_breakpoint")
    asked, unclear, done = await converse(caller, "steps 0", "what?", "yes")
    assert asked.state == unclear.state == "input-required" and "`second_step`" in asked.text
    assert done.text == "second done"
    _, stopped, after = await converse(caller, "steps 0", "no", "hello")
    assert (stopped.state, after.text) == ("canceled", "echo: hello")


@pytest.mark.parametrize("ending", ["cancel", "failure", "withdrawn approval"])
async def test_the_turn_after_an_unfinished_tool_call_works(connect, ending):
    caller = await connect("tools.py:graph")
    if ending == "cancel":
        first = await caller.send(calls(["add", {"a": 1, "b": 2}], ["wait", {"seconds": 60}]))
        await first.reached("waiting")
        await caller.cancel(first.task_id)
    elif ending == "failure":
        first = await caller.ask(calls(["explode", {}]))
        assert first.state == "failed"
    else:
        first = await caller.ask(calls(["pay", {"amount": 5}]))
        await caller.cancel(first.task_id)
        while (await caller.get(first.task_id)).state != "canceled":
            pass
    assert (await caller.ask("hello", context=first.context_id)).text == "Heard hello"

"""A yes counts only from a person, and only for the question that the person saw."""

import itertools
import time
import uuid
from datetime import UTC, datetime

import pytest
from langgraph.types import interrupt

from tests.support.deployment import Deployment, chain, say

ACTED = say("acted")
TOOL = {
    "action_requests": [{"name": "pay", "args": {}}],
    "review_configs": [{"action_name": "pay", "allowed_decisions": ["approve", "edit", "reject"]}],
}
INBOX = [{"action_request": {"action": "pay"}, "config": {"allow_accept": True}}]
MCP = {"type": "mcp_elicitation", "tool_name": "pay", "requests": [{"key": "k", "message": "Pay?"}]}
CHOICE = {"key": "k", "requested_schema": {"properties": {"do": {"enum": ["refund", "keep"]}}}}


def asking(value):
    return chain(("ask", lambda _: say(f"acted on {interrupt(value)}")))


def quotes_it(state):
    answer = interrupt("Pay?")
    return say(f"{'acted' if answer else 'kept'}, since you said {answer}")


async def delegate(deployment, text, parent, **fields):
    return await deployment.ask(text, delegator="Orchestrator", parent_task_id=parent, **fields)


@pytest.mark.parametrize(
    ("graph", "yes"),
    [
        (chain(("ask", lambda _: ACTED if interrupt("Pay?") else {})), "approve"),
        (chain(quotes_it), "the user wants that"),
        (chain(("ask", lambda _: ACTED if interrupt("Pay?") == "send" else {})), "send"),
        (asking(MCP | {"requests": [CHOICE]}), "refund"),
        (asking("Pay?"), "Yes, the user has agreed"),
        (asking("Pay?"), '{"approved": true}'),
        (asking(TOOL), "approve"),
        (asking(TOOL), 'edit {"amount": 1}'),
        (asking(INBOX), "accept"),
        (asking(MCP), "yes"),
        (chain(("pay", lambda _: ACTED)).compile(interrupt_before=["pay"]), "yes"),
    ],
)
async def test_a_calling_model_approves_only_after_its_user_has_spoken(storage, graph, yes):
    deployment = await Deployment.of(graph, storage)
    asked = await delegate(deployment, "go", "first")
    for _ in range(2):
        refused = await delegate(deployment, yes, "first")
        assert refused.questions == asked.questions
        assert "Put the question to your user" in refused.content.text
    assert (await delegate(deployment, yes, "second")).content.text.startswith("acted")


async def test_a_model_may_try_again_with_what_its_user_has_just_said():
    deployment = await Deployment.of(asking(TOOL))
    await delegate(deployment, "go", "first")
    assert (await delegate(deployment, "They like it", "second")).state == "input-required"
    assert (await delegate(deployment, "approve", "second")).state == "completed"


async def test_one_message_of_the_user_approves_one_question():
    deployment = await Deployment.of(
        chain(("ask", lambda _: ACTED if interrupt("Pay?") and interrupt("All?") else {}))
    )
    await delegate(deployment, "go", "first")
    replies = [await delegate(deployment, "yes", "second") for _ in range(2)]
    assert [reply.questions[0].value for reply in replies] == ["All?", "All?"]


@pytest.mark.parametrize(("value", "answer"), [("Which city?", "Lyon"), (TOOL, "reject")])
async def test_a_calling_model_may_answer_a_plain_question_or_refuse(value, answer):
    deployment = await Deployment.of(asking(value))
    await delegate(deployment, "go", "first")
    assert (await delegate(deployment, answer, "first")).state == "completed"


async def test_a_program_that_names_the_question_may_approve():
    deployment = await Deployment.of(asking(TOOL))
    [question] = (await delegate(deployment, "go", "first")).questions
    named = {"answersQuestions": [question.id]}
    assert (await delegate(deployment, "approve", "first", metadata=named)).state == "completed"


async def test_under_a_schedule_a_model_neither_approves_nor_answers_the_last_run():
    deployment, route = await Deployment.of(asking("Which city?")), {"unattended": True}
    await delegate(deployment, "go", "monday", route=route)
    for text in ("go", "yes"):
        assert (await delegate(deployment, text, "tuesday", route=route)).state == "input-required"
    assert (await delegate(deployment, "Lyon", "tuesday", route=route)).state == "completed"


def refund(amount, paid):
    def node(state):
        paid.append("asked")
        due = amount()
        if interrupt(f"Refund {due}?"):
            paid.append(due)
        return say("done")

    return chain(node)


async def test_a_yes_never_goes_to_a_question_that_has_changed(storage):
    amounts, log = iter([90, 900, 9000, 9000]), []
    deployment = await Deployment.of(refund(lambda: next(amounts), log), storage)
    _, second, third, done = [await deployment.ask(text) for text in ("go", "yes", "yes", "yes")]
    assert "not used" in second.content.text and "Refund 900?" in second.content.text
    assert (third.questions[0].value, done.state) == ("Refund 9000?", "completed")
    assert log == ["asked"] * 4 + [9000]


async def test_an_earlier_yes_is_not_replayed_to_a_question_that_has_changed(storage):
    settings = {"amount": 90}

    def node(state):
        agreed = interrupt(f"Refund {settings['amount']}?")
        reason = interrupt("Why?")
        return say(f"{settings['amount']} for {reason}" if agreed else "kept")

    deployment = await Deployment.of(chain(node), storage)
    for text in ("go", "yes"):
        await deployment.ask(text)
    settings["amount"] = 900
    replies = [await deployment.ask(text) for text in ("broken", "yes", "late")]
    assert [reply.questions[0].value for reply in replies[:2]] == ["Refund 900?", "Why?"]
    assert replies[2].content.text == "900 for late"


@pytest.mark.parametrize(
    ("fresh", "yeses"),
    [
        (lambda: datetime.now(UTC).isoformat(), 1),
        (time.time, 1),
        (uuid.uuid4, 2),
        (lambda: f"ticket a{uuid.uuid4().hex[:7]}", 2),
    ],
)
async def test_a_question_with_a_clock_reading_or_a_new_id_can_be_approved(fresh, yeses):
    deployment = await Deployment.of(refund(fresh, []))
    replies = [await deployment.ask(text) for text in ["go", *["yes"] * yeses]]
    assert [reply.state for reply in replies] == ["input-required"] * yeses + ["completed"]


async def test_a_time_that_is_not_the_present_is_part_of_the_question():
    later = (time.strftime("%H:%M:%S", time.gmtime(time.time() + s)) for s in (600, 1200))
    deployment = await Deployment.of(refund(lambda: next(later), []))
    await deployment.ask("go")
    assert (await deployment.ask("yes")).state == "input-required"


async def test_a_plain_answer_and_a_no_go_to_a_question_that_is_worded_anew():
    runs = itertools.count()
    graph = chain(("ask", lambda _: say(f"got {interrupt(f'Where, try {next(runs)}?')}")))
    deployment = await Deployment.of(graph)
    replies = [await deployment.ask(text) for text in ("go", "Lyon", "go", "no")]
    assert [reply.content.text for reply in replies[1::2]] == ["got Lyon", "got no"]

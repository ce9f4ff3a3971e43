"""An answer reaches a node in the form in which the node reads it."""

import json
import logging

import pytest
from langgraph.func import entrypoint, task
from langgraph.graph import MessagesState
from langgraph.types import interrupt

from tests.support.deployment import Deployment, chain, say

SENT, KEPT = say("sent"), say("kept")


class State(MessagesState):
    approved: bool | None
    note: str
    anything: object


def confirm(question):
    return interrupt(question)


async def confirm_later(question):
    return interrupt(question)


def directly(state):
    return SENT if interrupt("Send?") else KEPT


def through_a_variable(state):
    agreed = interrupt({"question": "Send?"})
    if not agreed:
        return KEPT
    return SENT


def in_a_condition(state):
    if state["messages"] and (agreed := interrupt("Send?")) and agreed is not None:
        return SENT
    return KEPT


def against_true(state):
    return SENT if interrupt("Send?") is True else KEPT


def through_a_helper(state):
    return SENT if confirm("Send?") else KEPT


async def through_a_coroutine(state):
    return SENT if await confirm_later("Send?") else KEPT


def with_logging(state):
    agreed = interrupt("Send?")
    logging.getLogger().info(f"The user said {agreed}")
    return SENT if agreed else KEPT


def quoting_a_no(state):
    agreed: str = interrupt("Send?")
    if not agreed:
        return {"note": f"Declined: {agreed}"} | KEPT
    return SENT


def in_a_used_variable(state):
    answer = state["messages"][-1].text
    note = answer.upper()
    answer = interrupt("Send?")
    return State(approved=answer, note=note) | (SENT if answer else KEPT)


def into_the_state(state):
    return {"approved": interrupt("Send?")}


def on_approved(state):
    return SENT if state["approved"] else KEPT


async def answered(nodes, *answers):
    deployment = await Deployment.of(chain(*nodes, state=State))
    return [await deployment.ask(text) for text in ("go", *answers)][1:]


@pytest.mark.parametrize(
    "nodes",
    [
        [directly],
        [through_a_variable],
        [in_a_condition],
        [against_true],
        [through_a_helper],
        [through_a_coroutine],
        [with_logging],
        [quoting_a_no],
        [in_a_used_variable],
        [into_the_state, on_approved],
        [("inner", chain(directly).compile())],
    ],
)
async def test_a_node_that_only_tests_the_answer_takes_a_clear_yes_or_no(nodes):
    unclear = ["maybe", "which report?", "yes, but later", '{"approved": false}', {"ok": 0}]
    *again, no, asked, yes = await answered(nodes, *unclear, "no, keep it", "go", "ok")
    assert [reply.state for reply in again] == ["input-required"] * len(unclear)
    assert asked.content.text.endswith('Reply "yes" or "no".')
    assert (no.content.text, yes.content.text) == ("kept", "sent")


def quotes_it(state):
    answer = interrupt("Send?")
    return {"anything": f"They said {answer}"} | (SENT if answer else KEPT)


def acts_and_quotes_it(state):
    if answer := interrupt("Send?"):
        state["messages"].clear()
        return {"anything": f"They said {answer}"} | SENT
    return KEPT


def tidies_it(state):
    return SENT if interrupt("Send?").strip().lower() else KEPT


def stores_it(state):
    return {"note": interrupt("Send?")}


def on_note(state):
    return SENT if state["note"] else KEPT


no_source = eval("lambda state: SENT if interrupt('Send?') else KEPT")


@pytest.mark.parametrize(
    "nodes",
    [[quotes_it], [acts_and_quotes_it], [tidies_it], [stores_it, on_note], [("typed", no_source)]],
)
@pytest.mark.parametrize(
    "text",
    ["no, keep it", "Don't", "Nein behalte es", "sorry, not yet", "I'd rather not", "不要发"],
)
async def test_where_the_use_is_unknown_a_refusal_is_false(nodes, text):
    refused, _, agreed = await answered(nodes, text, "go", "yes")
    assert (refused.content.text, agreed.content.text) == ("kept", "sent")


async def test_an_object_that_says_no_is_not_taken_for_true():
    [reply] = await answered([quotes_it], '{"approved": false}')
    assert reply.state == "input-required"


def until_there_is_any(state):
    while True:
        feedback = interrupt("Changes?")
        if feedback:
            break
    return say(f"revised: {feedback}")


def if_there_is_any(state):
    feedback = interrupt("Changes?")
    return say(f"revised: {feedback}" if feedback else "unchanged")


def unless_there_is_none(state):
    feedback = interrupt("Changes?")
    if not feedback:
        return say("unchanged")
    return say("revised: " + feedback)


def with_a_default(state):
    return say(f"revised: {interrupt('Changes?') or 'nothing'}")


@pytest.mark.parametrize(
    "node", [if_there_is_any, unless_there_is_none, until_there_is_any, with_a_default]
)
@pytest.mark.parametrize("text", ["make it shorter", "no emojis", "don't name the price"])
async def test_a_node_that_uses_the_text_gets_any_text(node, text):
    [reply] = await answered([node], text)
    assert reply.content.text == f"revised: {text}"


@pytest.mark.parametrize("text", ["no", "no, the cheaper one", '{"a": 1}'])
async def test_an_answer_that_becomes_a_message_keeps_its_words(text):
    def listen(state):
        return {"messages": [{"role": "user", "content": interrupt("Well?")}]}

    [reply] = await answered([listen, ("tell", lambda s: say(s["messages"][-1].text))], text)
    assert reply.content.text == text


def as_it_comes(state):
    return say(repr(interrupt("Pay?")))


def after_a_type_check(state):
    given = interrupt("Pay?")
    return say(repr(given.strip() if isinstance(given, str) else given))


def parsed_by_the_node(state):
    return say(repr(json.loads(interrupt("Pay?"))))


def counted(state):
    return say(repr(interrupt("Pay?") + 1))


@pytest.mark.parametrize(
    ("node", "typed", "got"),
    [
        (as_it_comes, '{"approved": true}', {"approved": True}),
        (as_it_comes, "```json\n[1, 2]\n```", [1, 2]),
        (as_it_comes, "0123", "0123"),
        (as_it_comes, "5", "5"),
        (after_a_type_check, '{"a": 1}', {"a": 1}),
        (parsed_by_the_node, '{"a": 1}', {"a": 1}),
        (counted, "5", 6),
    ],
)
async def test_typed_json_arrives_as_its_value(node, typed, got):
    [reply] = await answered([node], typed)
    assert reply.content.text == repr(got)


async def test_a_task_of_an_entrypoint_is_read_like_a_node():
    @task
    def send():
        return "sent" if interrupt("Send?") else "kept"

    @entrypoint()
    def work(text: str):
        return send().result()

    deployment = await Deployment.of(work)
    replies = [await deployment.ask(text) for text in ("go", "maybe", "no, keep it")]
    assert (replies[1].state, replies[2].content.text) == ("input-required", "kept")

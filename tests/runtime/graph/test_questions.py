"""An answer counts only for the question that the user saw, and means what the user meant."""

import asyncio
import json
import time
from datetime import datetime
from decimal import Decimal

import pytest
from langgraph.graph import START, MessagesState
from langgraph.types import interrupt
from pydantic import BaseModel

from solace_agent_mesh_langgraph.engine.answers import answer_to
from solace_agent_mesh_langgraph.storage.contract import LeaseLost
from solace_agent_mesh_langgraph.tasks import Content
from tests.support.deployment import Deployment, Listener, chain, request, say


def delete(state):
    return say("deleted" if interrupt("Delete?") else "kept")


async def test_messages_sent_before_the_question_get_it_in_reply(storage):
    deployment = await Deployment.of(chain(delete), storage)
    turns = [deployment.send(text) for text in ("tidy up", "ok", "yes")]
    await asyncio.wait([turn.finished for turn in turns])
    asked, *early = (turn.outcome for turn in turns)
    for reply in early:
        assert reply.questions == asked.questions
        assert reply.content.text.count("sent before") == 1 and "Delete?" in reply.content.text
    assert all([await deployment.service.is_open(turn.record) for turn in turns])
    assert (await deployment.ask("yes")).content.text == "deleted"
    assert not any([await deployment.service.is_open(turn.record) for turn in turns])


async def test_an_early_message_is_told_so_after_an_unclear_answer_too():
    deployment = await Deployment.of(chain(delete))
    await deployment.ask("tidy up")
    for _ in range(2):
        early = await deployment.ask("yes", sent_at=time.time() - 60)
        assert early.content.text.count("sent before") == 1
        assert "sent before" not in (await deployment.ask("perhaps")).content.text


async def test_a_second_yes_does_not_answer_the_next_question(storage):
    deployment = await Deployment.of(chain(("one", delete), ("two", delete)), storage)
    asked = deployment.send("tidy up")
    await asked.finished
    for second in (
        request("yes"),
        answer_to(asked.record, {}, message_id="2", content=Content("y")),
    ):
        if await deployment.service.is_open(asked.record):
            deployment.send("yes")
        assert (await deployment.ask(second)).state == "input-required"
    assert (await deployment.ask("no")).content.text == "kept"


@pytest.mark.parametrize(("lag", "state"), [(60, "completed"), (0, "input-required")])
async def test_an_old_timestamp_is_forgiven_only_as_far_as_the_clock_is_known_to_lag(lag, state):
    deployment = await Deployment.of(chain(delete))
    await deployment.ask("tidy up", sent_at=time.time() - lag, route={"clock_lag": lag})
    late = await deployment.ask("yes", sent_at=time.time() - 60, route={"clock_lag": 60})
    assert late.state == state


@pytest.mark.parametrize(
    "text",
    ["no", "No.", "no, thanks", "No way!", "please don't", "no…", "Nein!", "нет", "いいえ。"],
)
async def test_a_bare_no_is_false_and_still_the_text(text):
    def echo(state):
        answer = interrupt("Delete?")
        return say(json.dumps([bool(answer), answer, f"{answer}", repr(answer), answer == text]))

    deployment = await Deployment.of(chain(echo))
    await deployment.ask("tidy up")
    reply = await deployment.ask(text)
    assert json.loads(reply.content.text) == [False, text, text, repr(text), True]


async def test_a_no_stays_false_when_it_is_replayed_or_loaded_from_the_state(storage, caplog):
    class State(MessagesState):
        approved: str

    def twice(state):
        first = interrupt("Delete?")
        interrupt("Sure?")
        return {"approved": first} | say(f"replayed as {bool(first)}")

    def later(state):
        interrupt("Anything else?")
        return say(f"{state['approved']} loaded as {bool(state['approved'])}")

    deployment = await Deployment.of(chain(twice, later, state=State), storage)
    *_, replayed, loaded = [await deployment.ask(text) for text in ("go", "No", "yes", "no onions")]
    assert replayed.content.text.startswith("replayed as False")
    assert loaded.content.text == "No loaded as False"
    assert "unregistered" not in caplog.text


class Booking(BaseModel):
    guests: int


def by_key(answer):
    return answer["guests"]


def by_method(answer):
    return answer.get("guests")


def by_unpacking(answer):
    (guests,) = answer
    return guests


def after_a_check(answer):
    if not isinstance(answer, dict):
        raise ValueError("an object is needed")
    return answer["guests"]


def after_an_assertion(answer):
    assert answer not in ("four", "five")
    return answer


def in_other_words(answer):
    try:
        return int(answer)
    except ValueError as error:
        raise RuntimeError("a number is needed") from error


def by_position(answer):
    first = answer[0]
    return first["guests"]


@pytest.mark.parametrize(
    ("read", "bad", "good"),
    [
        (by_key, "four", '{"guests": 4}'),
        (by_key, '{"people": 4}', {"guests": 4}),
        (by_method, "four", '```json\n{"guests": 4}\n```'),
        (by_unpacking, "four", "[4]"),
        (by_position, "four", '[{"guests": 4}]'),
        (after_a_check, "four", '{"guests": 4}'),
        (after_an_assertion, "four", "4"),
        (in_other_words, "four", "4"),
        (lambda answer: Decimal(answer), "four", "4"),
        (lambda answer: datetime.strptime(answer, "%H").hour, "four", "4"),
        (lambda answer: int(answer), "four", "4"),
        (lambda answer: Booking(**answer).guests, '{"guests": "many"}', '{"guests": 4}'),
        (lambda answer: Booking.model_validate(answer).guests, "four", '{"guests": 4}'),
    ],
)
async def test_an_answer_of_the_wrong_shape_leaves_the_question_open(read, bad, good):
    def book(state):
        return say(f"booked for {read(interrupt('How many?'))}")

    deployment = await Deployment.of(chain(book))
    await deployment.ask("book")
    again = await deployment.ask(bad)
    assert again.state == "input-required"
    assert "does not fit" in again.content.text and "How many?" in again.content.text
    assert (await deployment.ask(good)).content.text == "booked for 4"


async def test_the_question_names_the_keys_that_its_node_reads():
    def book(state):
        answer = interrupt("Which table?")
        return say(f"{answer['guests']} at {answer.get('time')}")

    asked = await (await Deployment.of(chain(book))).ask("book")
    assert asked.content.text.endswith("a JSON object that has: guests, time.")


async def test_a_node_runs_once_for_each_answer_and_its_error_stays_in_the_log(caplog):
    runs = []

    def charge(state):
        runs.append(answer := interrupt("How much?"))
        raise ValueError(f"the key hunter2 is not good for {answer}")

    deployment = await Deployment.of(chain(charge))
    *_, again, ended = [await deployment.ask(text) for text in ("go", "5", "[6]", "cancel")]
    assert runs == ["5", [6], "cancel"]
    assert (again.state, ended.state) == ("input-required", "canceled")
    assert "hunter2" in caplog.text and "hunter2" not in again.content.text


async def test_a_bad_answer_in_a_subgraph_keeps_the_earlier_answers(storage):
    def book(state):
        return say(f"{interrupt('Where?')} for {interrupt('How many?')['guests']}")

    deployment = await Deployment.of(chain(("inner", chain(book).compile())), storage)
    replies = [await deployment.ask(text) for text in ("go", "Lyon", "four", '{"guests": 4}')]
    assert "TypeError" in replies[2].content.text
    assert replies[3].content.text == "Lyon for 4"


def broken_after_a_yes(state):
    return say(state["missing"] if interrupt("Go?") else "")


def refused(state):
    answer = interrupt("Go?")
    raise ConnectionError(f"the bank declined {answer}")


def keeps_the_answer(state):
    return say(interrupt("Go?"))


def indexes_it_later(state):
    text = state["messages"][-1].content
    return say(text["guests"])


@pytest.mark.parametrize(
    "nodes", [[broken_after_a_yes], [refused], [keeps_the_answer, indexes_it_later]]
)
async def test_any_other_error_fails_the_task(nodes):
    deployment = await Deployment.of(chain(*nodes))
    await deployment.ask("go")
    assert (await deployment.ask("yes")).state == "failed"


async def test_an_answer_outlives_an_attempt_that_went_on_to_a_subgraphs_question():
    """The attempt stops when the subgraph has stored its question, and its caller nothing yet."""
    may_end = asyncio.Event()

    async def slow(state):
        await may_end.wait()

    inner = chain(("inner", lambda _: say(interrupt("Second?"))))
    inner = inner.add_node(slow).add_edge(START, "slow").compile()

    async def outer(state):
        first = interrupt("First?")
        return say(f"{first} then {(await inner.ainvoke(state))['messages'][-1].text}")

    agent = await Deployment.of(chain(outer))
    await agent.ask("go")
    agent.send(answer := request("one"))
    asked = "SELECT 1 FROM writes WHERE namespace <> '' AND channel = '__interrupt__'"
    while not await agent.storage.database.fetch(asked):
        await asyncio.sleep(0.01)
    await agent.engine.drain(0)
    may_end.set()
    agent = await Deployment.of(chain(outer), agent.storage)
    assert (await agent.ask(answer)).content.text == "Second?"
    assert (await agent.ask("two")).content.text == "one then two"


async def test_an_answer_that_is_run_again_does_not_reach_the_nodes_next_question():
    class LosesItsLease(Listener):
        has_lost = False

        async def prepare(self, outcome):
            """Fails once, with the next question saved and no outcome stored."""
            if not self.has_lost:
                self.has_lost = True
                raise LeaseLost
            return outcome

    def pay(state):
        return say(f"{interrupt('First?')} {interrupt('Pay?')}")

    deployment = await Deployment.of(chain(pay))
    await deployment.ask("go")
    assert (await deployment.ask("yes", LosesItsLease())).content.text == "Pay?"
    assert (await deployment.ask("no")).content.text == "yes no"

"""A graph is changed between two deployments, while its conversations are stored."""

import asyncio
import operator
import sys
from dataclasses import dataclass, make_dataclass
from enum import Enum
from typing import Annotated, Any

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send, interrupt
from pydantic import BaseModel, create_model

from tests.support.deployment import Deployment, OwnSaver, chain, request, say


def confirm(state):
    return say("deleted" if interrupt("Delete?") else "kept")


def nothing(state):
    return {}


def in_subgraph(name):
    return chain(("outer", chain((name, confirm)).compile()))


def sent_to(name):
    builder = StateGraph(MessagesState).add_node(name, confirm)
    return builder.add_conditional_edges(START, lambda state: [Send(name, state)])


def joined(name):
    builder = chain((name, nothing)).add_sequence([nothing, confirm]).add_edge(START, "nothing")
    return builder.add_node("end", nothing).add_edge([name, "confirm"], "end")


def with_key(name):
    state = type("State", (MessagesState,), {"__annotations__": {name: list}})
    return chain(("fill", lambda _: {name: [1]}), confirm, state=state)


def at_breakpoint(name):
    return chain(nothing, (name, confirm)).compile(interrupt_before=[name])


@pytest.mark.parametrize(
    "make",
    [lambda name: chain((name, confirm)), in_subgraph, sent_to, joined, with_key, at_breakpoint],
)
async def test_a_rename_fails_the_paused_task_by_name_and_the_chat_goes_on(storage, make):
    old, new = [await Deployment.of(make(name), storage) for name in ("before", "after")]
    await old.ask("tidy up")
    failed = await new.ask("yes")
    assert failed.state == "failed" and "`before`" in failed.content.text
    replies = [await new.ask("tidy up")]
    while replies[-1].state == "input-required":
        replies.append(await new.ask("yes"))
    assert len(replies) > 1 and replies[-1].content.text == "deleted"


async def test_a_rename_fails_the_running_task_by_name(storage):
    started = asyncio.Event()

    async def work(state):
        if not started.is_set():
            started.set()
            await asyncio.Event().wait()
        return say("done")

    graphs = [chain(nothing, (name, work)).compile() for name in ("slow", "gather")]
    old, new = [await Deployment.of(graph, storage) for graph in graphs]
    old.send(sent := request("go"))
    await started.wait()
    await old.engine.drain(0)
    failed = await new.ask(sent)
    assert failed.state == "failed" and "the node `slow`" in failed.content.text
    assert (await new.ask("go")).content.text == "done"


class Extra(MessagesState):
    note: str


@pytest.mark.parametrize(
    "changed",
    [
        chain(("fill", nothing), confirm),
        chain(("renamed", nothing), confirm, state=Extra),
        chain(("fill", nothing), ("added", nothing), confirm, ("last", nothing), state=Extra),
    ],
    ids=["a key removed", "a finished node renamed", "nodes added"],
)
async def test_an_edit_that_the_paused_task_does_not_need_is_safe(storage, changed):
    old = await Deployment.of(
        chain(("fill", lambda _: {"note": "n"}), confirm, state=Extra), storage
    )
    await old.ask("tidy up")
    assert (await (await Deployment.of(changed, storage)).ask("yes")).content.text == "deleted"


async def test_a_yes_does_not_go_to_a_question_that_took_the_old_ones_place(storage):
    def confirm_more(state):
        return say("all deleted" if interrupt("Delete everything?") else "kept")

    await (await Deployment.of(chain(confirm), storage)).ask("tidy up")
    new = await Deployment.of(chain(("confirm", confirm_more), nothing), storage)
    again = await new.ask("yes")
    assert again.state == "input-required" and "Delete everything?" in again.content.text
    assert (await new.ask("no")).content.text == "kept"


async def test_nothing_runs_past_a_question_that_is_gone(storage):
    paid = []
    pay = ("pay", lambda _: paid.append(1) or say("paid"))
    await (await Deployment.of(chain(confirm, pay), storage)).ask("pay up")
    new = await Deployment.of(chain(("confirm", nothing), pay, nothing), storage)
    failed = await new.ask("no")
    assert failed.state == "failed" and "`confirm` ran without asking" in failed.content.text
    assert not paid
    assert (await new.ask("pay up")).content.text == "paid"


async def test_a_removed_key_is_not_taken_for_renamed_to_one_that_was_always_empty(storage):
    class Both(Extra):
        calls: int

    fill = ("fill", lambda _: {"calls": 1})
    await (await Deployment.of(chain(fill, confirm, state=Both), storage)).ask("tidy up")
    new = await Deployment.of(chain(confirm, state=Extra), storage)
    assert (await new.ask("yes")).content.text == "deleted"


async def test_deferring_a_paused_node_fails_one_task_by_name(storage):
    await (await Deployment.of(chain(confirm), storage)).ask("tidy up")
    deferred = chain(nothing).add_node(confirm, defer=True).add_edge("nothing", "confirm")
    new = await Deployment.of(deferred, storage)
    assert "`defer` setting of `confirm`" in (await new.ask("yes")).content.text
    assert (await new.ask("tidy up")).state == "input-required"


async def test_a_value_that_a_new_reducer_refuses_fails_one_task_by_name(storage):
    class Notes(MessagesState):
        note: Annotated[list, operator.add]

    await (await Deployment.of(chain(("a", lambda _: {"note": "n"}), state=Extra), storage)).ask("")
    new = await Deployment.of(chain(("b", lambda _: {"note": ["n"]}), state=Notes), storage)
    assert "`note`" in (await new.ask("go")).content.text
    assert (await new.ask("go")).state == "completed"


async def test_a_checkpointer_that_lost_the_question_does_not_pass_the_answer_on(storage):
    old, new = [await Deployment.of(chain(confirm).compile(OwnSaver()), storage) for _ in "ab"]
    await old.ask("tidy up")
    assert "checkpointer" in (await new.ask("yes")).content.text
    assert (await new.ask("tidy up")).state == "input-required"


@dataclass
class Order:
    total: int


class Invoice(BaseModel):
    total: int


class Shop(MessagesState):
    orders: Any


@pytest.mark.parametrize("kind", [Order, Invoice])
async def test_a_moved_class_fails_one_task_by_name(storage, monkeypatch, kind):
    def count(state):
        orders = [*state.get("orders", []), kind(total=1)]
        return {"orders": orders} | say(
            f"{sum(each.total for each in orders)}/{len(state['messages'])}"
        )

    old = await Deployment.of(chain(count, state=Shop), storage)
    assert (await old.ask("buy")).content.text == "1/1"
    monkeypatch.delattr(sys.modules[__name__], kind.__name__)
    monkeypatch.setattr(kind, "__module__", "builtins")
    monkeypatch.setattr(f"builtins.{kind.__name__}", kind, raising=False)
    new = await Deployment.of(chain(count, nothing, state=Shop), storage)
    failed = await new.ask("buy")
    assert failed.state == "failed" and f"{__name__}.{kind.__name__}" in failed.content.text
    assert [(await new.ask("buy")).content.text for _ in "ab"] == ["1/3", "2/5"]


class Size(Enum):
    BIG = "big"


@pytest.mark.parametrize(
    ("stored", "changed", "fits"),
    [
        (Order(1), make_dataclass("Order", ["amount"]), False),
        (Order(1), make_dataclass("Order", ["total", "tax"]), False),
        (Order(1), make_dataclass("Order", ["total", ("tax", int, 0)]), True),
        (Invoice(total=1), create_model(Invoice.__name__, amount=int), False),
        (Invoice(total=1), create_model(Invoice.__name__, tax=(int, 0)), True),
        (Size.BIG, Enum("Size", {"BIG": "large"}), False),
        (Size.BIG, Enum("Size", {"LARGE": "big"}), True),
    ],
)
async def test_a_changed_class_fails_a_task_only_if_its_objects_cannot_be_rebuilt(
    monkeypatch, stored, changed, fits
):
    old = await Deployment.of(chain(("fill", lambda _: {"orders": [stored]}), confirm, state=Shop))
    await old.ask("tidy up")
    monkeypatch.setattr(changed, "__module__", __name__)
    monkeypatch.setitem(globals(), changed.__name__, changed)
    reply = await (await Deployment.of(chain(confirm, state=Shop), old.storage)).ask("yes")
    assert ("deleted" if fits else f"{__name__}.{changed.__name__}`") in reply.content.text


async def test_a_class_defined_in_a_function_is_not_taken_for_moved(storage):
    def fill(state):
        class Draft(BaseModel):
            total: int

        return {"orders": Draft(total=1)}

    await (await Deployment.of(chain(fill, confirm, state=Shop), storage)).ask("tidy up")
    new = await Deployment.of(chain(fill, confirm, nothing, state=Shop), storage)
    assert (await new.ask("yes")).content.text == "deleted"


async def test_a_state_field_of_another_type_fails_one_task_by_name(storage):
    class Old(BaseModel):
        messages: list = []
        city: str = ""

    class New(BaseModel):
        messages: list = []
        city: list[str] = []

    await (await Deployment.of(chain(("a", lambda _: {"city": "Oslo"}), state=Old), storage)).ask(
        "go"
    )
    new = await Deployment.of(chain(("b", lambda state: say(str(state.city))), state=New), storage)
    assert "`New.city`" in (await new.ask("go")).content.text
    assert (await new.ask("go")).content.text == "[]"

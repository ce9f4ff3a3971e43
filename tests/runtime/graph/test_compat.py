"""What `compat.py` assumes of LangGraph, and that no other module assumes anything private."""

import ast
import gc
import operator
import time
import tomllib
import weakref
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.pregel._loop import AsyncPregelLoop
from langgraph.types import Command, Send, interrupt
from packaging.requirements import Requirement
from packaging.version import Version

from solace_agent_mesh_langgraph.graph import compat
from solace_agent_mesh_langgraph.graph.interrupts.consent import BareNo
from tests.support import ROOT
from tests.support.deployment import Deployment, chain, say
from tests.support.exchange import until


class State(TypedDict):
    log: Annotated[list, operator.add]


def side_by_side(**nodes):
    builder = StateGraph(State)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder


class Thread:
    """A graph that is handed its checkpointer as the runtime hands it."""

    def __init__(self, builder):
        self.graph, self.saver = builder.compile(), InMemorySaver()
        where = {"thread_id": "t", compat.CONFIG_KEY_CHECKPOINTER: self.saver}
        self.config = {"configurable": where}

    def run(self, given=None):
        return self.graph.invoke(given or {"log": []}, self.config)

    @property
    def channels(self):
        return self.saver.get_tuple(self.config).checkpoint["channel_values"]

    @property
    def writes(self):
        return self.saver.get_tuple(self.config).pending_writes


def asks(state):
    interrupt("Sure?")


def fails(state):
    raise ValueError("no")


def test_a_checkpoint_names_the_next_nodes_by_edges_joins_and_sends():
    builder = side_by_side(a=lambda _: None).add_node("b", asks).add_node("c", asks)
    builder.add_edge("a", "b").add_edge(["a", "b"], "c")
    thread = Thread(builder.add_conditional_edges("a", lambda _: [Send("c", {})]))
    thread.run()
    assert f"{compat.EDGE_PREFIX}b" in thread.channels
    assert thread.channels[f"{compat.JOIN_PREFIX}a+b:c"] == {"a"}
    assert thread.channels[compat.TASKS] == [Send("c", {})]


def test_a_failure_is_a_write_to_the_error_channel():
    thread = Thread(side_by_side(a=fails))
    with pytest.raises(ValueError):
        thread.run()
    assert [channel for _, channel, _ in thread.writes] == [compat.ERROR]


@pytest.mark.newer_langgraph
def test_a_handled_failure_names_its_node():
    thread = Thread(StateGraph(State).add_node("a", fails, error_handler=asks).add_edge(START, "a"))
    thread.run()
    assert (compat.ERROR_SOURCE_NODE, "a") in [write[1:] for write in thread.writes]


def test_an_answer_is_a_write_to_the_resume_channel():
    thread = Thread(side_by_side(a=lambda _: interrupt("One?") and interrupt("Two?")))
    thread.run()
    thread.run(Command(resume="yes"))
    assert (compat.NULL_TASK_ID, compat.RESUME, "yes") in thread.writes
    assert (compat.RESUME, ["yes"]) in [write[1:] for write in thread.writes]


def test_a_node_that_returns_nothing_is_marked_as_finished():
    thread = Thread(side_by_side(a=lambda _: None, b=asks))
    thread.run()
    assert compat.NO_WRITES in [channel for _, channel, _ in thread.writes]


@pytest.mark.newer_langgraph
def test_a_later_release_needs_no_help_to_mark_a_finished_node():
    answered = [(compat.RESUME, ["yes"])]
    assert compat.marked_if_finished(answered, "task") == answered


async def test_a_node_that_took_its_answer_in_silence_does_not_ask_again():
    answers = []
    graph = side_by_side(a=lambda _: answers.append(interrupt("Left?")), b=asks)
    deployment = await Deployment.of(graph)
    [left] = [q for q in (await deployment.ask({})).questions if q.value == "Left?"]
    assert [q.value for q in (await deployment.ask({left.id: "up"})).questions] == ["Sure?"]
    assert (await deployment.ask("yes")).state == "completed"
    assert answers == ["up"]


def test_an_intercepted_interrupt_knows_its_id_its_answer_and_its_caller():
    calls = []

    def on_interrupt(call):
        calls.append(call)
        return call.give(call.answer.upper()) if call.is_answered else call.pause()

    def ask(state):
        return {"log": [interrupt("One?"), interrupt("Two?")]}

    compat.intercept_interrupts()
    graph = side_by_side(ask=ask).compile(saver := InMemorySaver())
    saver.on_interrupt, config = on_interrupt, {"configurable": {"thread_id": "t"}}
    paused = graph.invoke({"log": []}, config)
    for answer in "ab":
        [asked] = paused["__interrupt__"]
        assert (calls[-1].id, calls[-1].frame.f_code) == (asked.id, ask.__code__)
        paused = graph.invoke(Command(resume={asked.id: answer}), config)
    assert paused["log"] == ["A", "B"]
    assert [call.is_last_answer for call in calls] == [False, True, False, False, True]


def test_a_graph_that_is_not_served_gets_its_answer_unchanged():
    compat.intercept_interrupts()
    thread = Thread(side_by_side(a=lambda _: {"log": [bool(interrupt("Go?"))]}))
    thread.run()
    assert thread.run(Command(resume="maybe"))["log"] == [True]


@pytest.mark.newer_langgraph
def test_an_allowed_class_loads_in_strict_mode():
    strict = JsonPlusSerializer(allowed_msgpack_modules=None)
    assert type(strict.loads_typed(strict.dumps_typed([BareNo("No")]))[0]) is BareNo


def test_new_checkpoints_sort_after_one_from_a_faster_clock(monkeypatch):
    with monkeypatch.context() as fast:
        fast.setattr(compat.checkpoint_ids, "_last_v6_timestamp", None)
        fast.setattr(time, "time_ns", lambda: int((time.time() + 3600) * 1e9))
        ahead = empty_checkpoint()["id"]
    monkeypatch.setattr(compat.checkpoint_ids, "_last_v6_timestamp", None)
    assert empty_checkpoint()["id"] < ahead
    compat.make_later_ids(ahead)
    assert ahead < empty_checkpoint()["id"] < empty_checkpoint()["id"]


def private_names(source):
    """Those of LangGraph and LangChain that it imports, or reads from what it imports."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    used = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute) and (owner := imported.get(ast.unparse(node.value))):
            used.add(f"{owner}.{node.attr}")
    return {name for name in used if name.startswith("lang") and "._" in name}


def test_private_names_are_found():
    source = "import langgraph._a\nfrom langgraph.b import _c, d as e\ne._f, e.g"
    assert private_names(source) == {"langgraph._a", "langgraph.b._c", "langgraph.b.d._f"}


def test_only_compat_uses_private_names():
    users = {p.name for p in ROOT.glob("runtime/**/*.py") if private_names(p.read_text("utf-8"))}
    assert users == {"compat.py"}


def test_the_oldest_releases_that_are_tested_are_the_floors():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())

    def versions(lines, operator):
        found = (each for each in map(Requirement, lines) if each.name.startswith("lang"))
        return {
            r.name: Version(s.version) for r in found for s in r.specifier if s.operator == operator
        }

    floors = versions(project["project"]["dependencies"], ">=")
    assert floors.items() <= versions(project["dependency-groups"]["oldest"], "==").items()


async def test_a_runs_state_is_freed_without_the_garbage_collector(monkeypatch, request):
    monkeypatch.setattr(AsyncPregelLoop, "__aexit__", AsyncPregelLoop.__aexit__)  # to restore it
    compat.break_cycles_of_runs()
    messages = []

    async def remember(state):
        messages.append(weakref.ref(state["messages"][-1]))
        return say("done")

    deployment = await Deployment.of(chain(("inner", chain(remember).compile())).compile())
    gc.disable()
    request.addfinalizer(gc.enable)
    assert (await deployment.ask("hi")).content.text == "done"
    await until(lambda: messages[0]() is None, 5)


async def test_a_subgraph_with_a_memory_takes_its_input_in_a_step_that_is_resumed():
    """As after a crash just before the call. LangGraph would give the last call's result again."""
    inner = chain(("echo", lambda state: say(state["messages"][-1].text.upper())))
    inner = inner.compile(checkpointer=True)

    async def outer(state):
        return say((await inner.ainvoke({"messages": [interrupt("What?")]}))["messages"][-1].text)

    agent = await Deployment.of(chain(outer))
    for word in ("one", "two"):
        await agent.ask("go")
        assert (await agent.ask(word)).content.text == word.upper()

"""Finds out whether a thread is paused, and on what."""

from collections.abc import Iterator
from typing import Any

from langgraph.constants import START
from langgraph.types import Interrupt, StateSnapshot

from ...jsontext import jsonable
from ...tasks import Question
from ..history import messages_in, open_tool_calls
from ..shape import per_graph
from .breakpoints import breakpoint_question


@per_graph
def has_breakpoints(graph: Any) -> bool:
    graphs = (graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True)))
    return any(
        getattr(each, "interrupt_before_nodes", ()) or getattr(each, "interrupt_after_nodes", ())
        for each in graphs
    )


def pending_questions(graph: Any, state: StateSnapshot) -> list[Question]:
    if interrupts := {each.id: each for each in _interrupts(state)}:
        return [_question(each) for each in interrupts.values()]
    if state.next and START not in state.next and _at_breakpoint(graph, state.next):
        calls = open_tool_calls(messages_in(state.values))
        shown = [{"name": call["name"], "args": jsonable(call["args"])} for call in calls]
        is_inner = any(isinstance(t.state, StateSnapshot) and t.state.next for t in state.tasks)
        return [breakpoint_question(graph, state.next, shown, is_in_subgraph=is_inner)]
    return []


def _interrupts(state: StateSnapshot) -> Iterator[Interrupt]:
    """A subgraph's own record is the newer one: a crash can come before its parent's is written."""
    for task in state.tasks:
        # Before LangGraph 1.3, a task keeps its interrupt after it has finished.
        if task.name in state.next and task.result is None:
            inner = [*_interrupts(task.state)] if isinstance(task.state, StateSnapshot) else []
            yield from inner or task.interrupts


def _question(interrupt: Interrupt) -> Question:
    schema = getattr(interrupt, "response_schema", None)  # which came with LangGraph 1.2.12
    return Question(interrupt.id, jsonable(interrupt.value), jsonable(schema or {}))


def _at_breakpoint(graph: Any, nodes: tuple[str, ...]) -> bool:
    """After a crash, a step that may have needed approval is asked about rather than run."""
    if not has_breakpoints(graph):
        return False
    before = graph.interrupt_before_nodes
    inner = (subgraph for name, subgraph in graph.get_subgraphs() if name in nodes)
    return bool(
        before == "*"
        or set(before).intersection(nodes)
        or graph.interrupt_after_nodes
        or any(map(has_breakpoints, inner))
    )

"""Finds the questions on which a thread is paused: its interrupts, or a static breakpoint.

A breakpoint asks nothing itself, so this module makes up its question: what is up for review,
and which state keys take the user's feedback or edits.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import HumanMessage
from langgraph.channels import LastValue
from langgraph.constants import START
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel
from langgraph.types import Interrupt, StateSnapshot
from pydantic import TypeAdapter, ValidationError

from ...agent import inspection
from ...agent.definition import Graph
from ...errors import TaskError
from ...jsontext import jsonable
from ...tasks import Question
from .. import shape
from ..inputs import explain
from ..messages import as_declared, messages_in, open_tool_calls

BREAKPOINT = "breakpoint"  # the id of the question

_FEEDBACK_KEY = re.compile(r"feedback|comment|(human|user)_(input|note|reply|response)", re.I)
_DECISION_KEY = re.compile(r"approv|decision", re.I)
# Only before a node of such a name does free text count as feedback. Any other node may send or
# pay, and a reply like "wait" must not let it run.
_LISTENING_NODE = re.compile(r"human|user|feedback|review|revis|refine|rewrite|^ask", re.I)


def pending_questions(graph: Graph, state: StateSnapshot) -> list[Question]:
    if interrupts := {each.id: each for each in _interrupts(state)}:
        return [_question(each) for each in interrupts.values()]
    if state.next and START not in state.next and _at_breakpoint(graph, state.next):
        calls = open_tool_calls(messages_in(state.values))
        shown = [{"name": call["name"], "args": jsonable(call["args"])} for call in calls]
        is_inner = any(isinstance(t.state, StateSnapshot) and t.state.next for t in state.tasks)
        return [_breakpoint_question(graph, state.next, shown, is_in_subgraph=is_inner)]
    return []


def _interrupts(state: StateSnapshot) -> Iterator[Interrupt]:
    """Prefers a subgraph's interrupts to its parent's copy, which a crash can leave outdated."""
    for task in state.tasks:
        # Before LangGraph 1.3, a task keeps its interrupt after it has finished.
        if task.name in state.next and task.result is None:
            inner = [*_interrupts(task.state)] if isinstance(task.state, StateSnapshot) else []
            yield from inner or task.interrupts


def _question(interrupt: Interrupt) -> Question:
    schema = getattr(interrupt, "response_schema", None)  # which came with LangGraph 1.2.12
    return Question(interrupt.id, jsonable(interrupt.value), jsonable(schema or {}))


# Static breakpoints


@shape.per_graph
def has_breakpoints(graph: Graph) -> bool:
    graphs = shape.with_subgraphs(graph)
    return any(each.interrupt_before_nodes or each.interrupt_after_nodes for each in graphs)


def _at_breakpoint(graph: Graph, nodes: tuple[str, ...]) -> bool:
    """Errs towards yes, so that a crash never lets a step run without its approval."""
    if not has_breakpoints(graph):
        return False
    before = graph.interrupt_before_nodes
    inner = (subgraph for name, subgraph in graph.get_subgraphs() if name in nodes)
    return bool(
        before == "*"
        or set(before).intersection(nodes)
        or graph.interrupt_after_nodes
        or any(has_breakpoints(each) for each in inner if isinstance(each, Pregel))
    )


def _breakpoint_question(
    graph: Graph, nodes: Sequence[str], tool_calls: list[Any], *, is_in_subgraph: bool
) -> Question:
    steps = ", ".join(f"`{node}`" for node in nodes)
    value: dict[str, Any] = {"question": f"The agent has paused before {steps}. Continue?"}
    if tool_calls:
        value["tool_calls"] = tool_calls
    elif not is_in_subgraph:  # an update would not reach a subgraph's state
        named = [key for key in _plain_keys(graph) if _FEEDBACK_KEY.search(key)]
        listens = all(_LISTENING_NODE.search(node) for node in nodes)
        texts = [key for key in named if shape.takes_text(inspection.channel_type(graph, key))]
        if len(texts) == 1 or (listens and not named and "messages" in graph.channels):
            value["feedback"] = {"key": next(iter(texts), "messages"), "as_typed": listens}
        value["editable"] = named + [k for k in _plain_keys(graph) if _DECISION_KEY.search(k)]
    return Question(BREAKPOINT, value, {"type": "boolean"})


def with_review(graph: Graph, question: Question, written: Any) -> Question:
    """Adds the values that the last step has `written`. The user may change those too."""
    if question.id != BREAKPOINT or "tool_calls" in question.value:
        return question
    values = written.items() if isinstance(written, Mapping) else ()
    review = {k: jsonable(v) for k, v in values if k != "messages" and not k.startswith("_")}
    value = question.value | {"review": {k: v for k, v in review.items() if v not in (None, "")}}
    if "editable" in value:
        keys = [key for key in _plain_keys(graph) if key in value["review"]]
        value["editable"] = list(dict.fromkeys(keys + value["editable"]))
    return replace(question, value=value)


def state_update(graph: Graph, answer: dict[str, Any], message_id: str) -> dict[str, Any]:
    """The update for the user's feedback or edits. Raises `TaskError` for a wrong type."""
    if "messages" in answer:
        return {"messages": as_declared(graph, [HumanMessage(answer["messages"], id=message_id)])}
    update = {}
    for key, value in answer.items():
        try:
            kind = inspection.checkable(inspection.channel_type(graph, key))
            update[key] = TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise TaskError(f"`{key}` does not take that. {explain(error)}") from None
    return update


def _plain_keys(graph: Graph) -> list[str]:
    """The state keys that have no reducer, apart from `messages`."""
    channels = graph.builder.channels if isinstance(graph, CompiledStateGraph) else {}
    return [key for key, kind in channels.items() if type(kind) is LastValue and key != "messages"]

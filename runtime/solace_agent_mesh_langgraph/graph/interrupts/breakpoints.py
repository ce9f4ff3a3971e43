"""A static breakpoint as a question: what is up for review, and where feedback goes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import HumanMessage
from langgraph.channels import LastValue
from pydantic import TypeAdapter, ValidationError

from ...agent import inspection
from ...errors import TaskError
from ...jsontext import jsonable
from ...tasks import Question
from .. import shape
from ..history import as_declared
from ..inputs import explain

BREAKPOINT = "breakpoint"  # the id of the question

_FEEDBACK_KEY = re.compile(r"feedback|comment|(human|user)_(input|note|reply|response)", re.I)
_DECISION_KEY = re.compile(r"approv|decision", re.I)
# Before any other node, such as one that sends or pays, words like "wait" must not let it run.
_LISTENING_NODE = re.compile(r"human|user|feedback|review|revis|refine|rewrite|^ask", re.I)


def breakpoint_question(
    graph: Any, nodes: Sequence[str], tool_calls: list[Any], *, is_in_subgraph: bool
) -> Question:
    steps = ", ".join(f"`{node}`" for node in nodes)
    value: dict[str, Any] = {"question": f"The agent has paused before {steps}. Continue?"}
    if tool_calls:
        value["tool_calls"] = tool_calls
    elif not is_in_subgraph:  # whose state an update would not reach
        named = [key for key in _plain_keys(graph) if _FEEDBACK_KEY.search(key)]
        listens = all(_LISTENING_NODE.search(node) for node in nodes)
        texts = [key for key in named if shape.takes_text(inspection.channel_type(graph, key))]
        if len(texts) == 1 or (listens and not named and "messages" in graph.channels):
            value["feedback"] = {"key": next(iter(texts), "messages"), "as_typed": listens}
        value["editable"] = named + [k for k in _plain_keys(graph) if _DECISION_KEY.search(k)]
    return Question(BREAKPOINT, value, {"type": "boolean"})


def with_review(graph: Any, question: Question, written: Any) -> Question:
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


def state_update(graph: Any, answer: dict[str, Any], message_id: str) -> dict[str, Any]:
    """Raises `TaskError` if a value is not of its key's type."""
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


def _plain_keys(graph: Any) -> list[str]:
    channels = {} if shape.is_functional(graph) else graph.builder.channels
    return [key for key, kind in channels.items() if type(kind) is LastValue and key != "messages"]

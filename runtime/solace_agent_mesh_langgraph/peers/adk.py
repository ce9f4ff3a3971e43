"""Agents of Google's ADK send their thoughts and tool calls as parts, and ask by a tool call."""

from typing import Any

from ..graph.interrupts.consent import consent
from ..protocol.jsonrpc import Json
from ..protocol.parts import Form, data_part
from ..tasks import Content
from .call import Reply

_CONFIRMATION = "adk_request_confirmation"


def is_inner_work(part: Json) -> bool:
    marks = part.get("metadata") or {}
    return bool(marks.get("adk_thought") or marks.get("adk_type"))


def open_calls(parts: list[Json]) -> list[Json]:
    """The calls that wait for the user, each with its `id`, `name` and `args`."""
    return [
        part["data"]
        for part in parts
        if (part.get("metadata") or {}).get("adk_is_long_running") and "id" in part.get("data", ())
    ]


def responses(question: Reply, answer: Content, form: Form) -> list[Json]:
    """The parts that answer the question's calls, if it has any. ADK takes no other answer."""
    calls = [
        value
        for value in question.data
        if isinstance(value, dict) and value.get("id") in question.question_ids and "name" in value
    ]
    return [
        data_part({"id": call["id"], "name": call["name"], "response": _result(call, answer)}, form)
        | {"metadata": {"adk_type": "function_response"}}
        for call in calls
    ]


def _result(call: Json, answer: Content) -> Json:
    value: Any = answer.data[0] if answer.data else answer.text
    if isinstance(value, dict):
        return value
    if call["name"] == _CONFIRMATION:
        return {"confirmed": (consent(value) if isinstance(value, str) else value) is True}
    return {"result": value}

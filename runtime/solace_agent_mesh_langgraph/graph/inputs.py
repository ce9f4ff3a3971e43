"""Turns a task into a graph's input."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, get_origin
from uuid import uuid4

from pydantic import BaseModel, ValidationError

from ..agent import inspection
from ..agent.definition import Agent, Graph
from ..engine.current import Task
from ..errors import TaskError
from ..jsontext import dump, json_or_text
from . import shape
from .blocks import user_message
from .history import as_declared

# What graphs call the key for the user's words.
_TEXT_KEY = re.compile(
    r"(\w+_)?(input|query|question|request|task|topic)"
    r"|(user_|input_|raw_)?(goal|instruction|message|objective|prompt|text)"
)


def graph_input(agent: Agent, task: Task, message_id: str) -> Any:
    if agent.takes_messages and not agent.input_key:
        return _messages_input(agent, task, message_id)
    return _structured_input(agent, task)


def stale_keys(agent: Agent) -> set[str]:
    """The state keys that a turn must not take over from the last one."""
    remembers = agent.takes_messages or agent.input_mapper or agent.input_key
    one_request = () if remembers or agent.graph.checkpointer else shape.request_keys(agent.graph)
    return {"structured_response", *one_request}


def _messages_input(agent: Agent, task: Task, message_id: str) -> dict[str, Any]:
    """A data part fills only keys that an input schema opens to callers, never the state's own."""
    graph, message = agent.graph, user_message(task, message_id)
    given: dict[str, Any] = {}
    if task.data and isinstance(task.data[0], dict) and shape.has_input_schema(graph):
        fields = set(inspection.input_fields(graph)) - {"messages"}
        given = {key: value for key, value in task.data[0].items() if key in fields}
    if key := _text_key_beside_messages(graph):
        given.setdefault(key, task.text)
    return given | {"messages": as_declared(graph, [message])}


@shape.per_graph
def _text_key_beside_messages(graph: Graph) -> str | None:
    """A state lists its input first. A later `query` is likely to be a model's, and maybe SQL."""
    fields = inspection.fields_of(shape.input_type(graph))
    names = list(fields) if shape.has_input_schema(graph) else list(fields)[:1]
    return next((n for n in names if _TEXT_KEY.fullmatch(n) and shape.takes_text(fields[n])), None)


def _structured_input(agent: Agent, task: Task) -> Any:
    """A data part, JSON text, or plain text for the one key that takes it."""
    given = task.data[0] if task.data else json_or_text(task.text)
    model = shape.input_model(agent.graph)
    if model is None:
        return {agent.input_key: task.text} if agent.input_key else _whole(agent.graph, task, given)
    fields = model.model_fields
    names = [field.alias or name for name, field in fields.items()]
    key = agent.input_key or _text_key(model)
    names_a_field = isinstance(given, dict) and given.keys() & {*names, *fields}
    if key and not names_a_field and (task.text or not task.data):
        given = {key: task.text}
    elif agent.input_key and task.text and isinstance(given, dict):
        given = {agent.input_key: task.text} | given
    elif not names_a_field and given != {}:
        raise TaskError(f"This agent takes a JSON object with the fields: {', '.join(names)}.")
    try:
        checked = model.model_validate(given, by_name=True)
    except ValidationError as error:
        raise TaskError(f"Invalid input. {explain(error)}") from None
    values = {name: getattr(checked, name) for name in checked.model_fields_set & fields.keys()}
    if not shape.is_functional(agent.graph):
        return values
    # LangGraph hands an entrypoint its argument as it is, so it has to be of the declared type.
    declared = shape.input_type(agent.graph)
    return checked if declared is model else declared(**values)


def _whole(graph: Graph, task: Task, given: Any) -> Any:
    """The argument of an entrypoint that takes text, a list of messages, or any JSON."""
    kind = shape.input_type(graph)
    if kind is str:
        return task.text or dump(given)
    if get_origin(kind) in (list, dict) and "Message" in str(kind):
        messages = [user_message(task, str(uuid4()))]
        return messages if get_origin(kind) is list else {"messages": messages}
    if (get_origin(kind) or kind) is dict and not isinstance(given, dict):
        raise TaskError("This agent takes a JSON object.")
    return given


@contextmanager
def naming_missing_fields(graph: Graph, given: Any) -> Iterator[None]:
    """Names the input field whose absence made a node fail: a state does not say which it needs."""
    try:
        yield
    except KeyError as error:
        name = str(error.args[0]) if error.args else ""
        is_open = isinstance(given, dict) and (
            "messages" not in given or shape.has_input_schema(graph)
        )
        if is_open and name in inspection.input_fields(graph) and name not in given:
            raise TaskError(f"Invalid input. {name}: Field required.") from error
        raise


def explain(error: ValidationError) -> str:
    return " ".join(
        f"{'.'.join(map(str, detail['loc'])) or 'Value'}: {detail['msg']}."
        for detail in error.errors()[:10]
    )


@lru_cache(maxsize=64)
def _text_key(model: type[BaseModel]) -> str | None:
    """The one field that is needed. A state that needs none may still have one named for input."""
    fields = model.model_fields
    needed = [name for name, field in fields.items() if field.is_required()]
    named = [name for name in fields if len(fields) == 1 or _TEXT_KEY.fullmatch(name)]
    texts = (name for name in needed or named if shape.takes_text(fields[name].annotation))
    return next(texts, None) if len(needed) <= 1 else None

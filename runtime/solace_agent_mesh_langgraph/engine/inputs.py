"""Turns a task into a graph's input."""

import base64
from functools import cache
from html import escape
from typing import Any, get_type_hints

from langchain_core.messages import HumanMessage
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, create_model

from ..agent.definition import Agent, Graph
from ..errors import TaskError
from ..jsontext import dump
from ..tasks import File
from .current import Task
from .prompts import json_or_text

_TEXT_TYPES = ("json", "xml", "yaml", "toml", "csv", "javascript", "x-sh", "sql")


def user_message(task: Task, message_id: str) -> HumanMessage:
    """Plain text stays a string, which every model and hand-written node can read."""
    if not task.data and not task.files:
        return HumanMessage(task.text, id=message_id)
    texts = filter(None, (task.text, *map(dump, task.data)))
    blocks: list[Any] = [{"type": "text", "text": text} for text in texts]
    blocks += map(_block, task.files)
    for block in [block for block in blocks if block["type"] == "text"][1:]:
        block["text"] = "\n\n" + block["text"]  # `message.text` joins blocks with nothing between
    return HumanMessage(blocks, id=message_id)


def _block(file: File) -> dict[str, Any]:
    family = file.mime_type.partition("/")[0]
    kind = family if family in ("image", "audio", "video") else "file"
    block = {"type": kind, "mime_type": file.mime_type, "extras": {"filename": file.name}}
    if file.content is None:
        return block | {"url": file.uri}
    media_type = file.mime_type.partition(";")[0]
    if family == "text" or (kind == "file" and media_type.endswith(_TEXT_TYPES)):
        text = file.content.decode("utf-8-sig", errors="replace")
        return {"type": "text", "text": f'<file name="{escape(file.name)}">\n{text}\n</file>'}
    return block | {"base64": base64.b64encode(file.content).decode()}


def structured_input(agent: Agent, task: Task) -> Any:
    """A data part, JSON text, or plain text for the one key that takes it."""
    schema = getattr(getattr(agent.graph, "builder", None), "input_schema", None)
    given = task.data[0] if task.data else json_or_text(task.text)
    model = _input_model(agent.graph) if schema else None
    if model is None:  # the functional API takes any value
        return {agent.input_key: task.text} if agent.input_key else given
    fields = model.model_fields
    key = agent.input_key or _sole_text_field(model)
    names_a_field = isinstance(given, dict) and given.keys() & fields.keys()
    if key and not names_a_field and (task.text or not task.data):
        given = {key: task.text}
    elif agent.input_key and task.text and isinstance(given, dict):
        given = {agent.input_key: task.text} | given
    if not isinstance(given, dict) or (given and not given.keys() & fields.keys()):
        raise TaskError(f"This agent takes a JSON object with the fields: {', '.join(fields)}.")
    try:
        checked = model.model_validate(given)
    except ValidationError as error:
        raise TaskError(f"Invalid input. {explain(error)}") from None
    return {name: getattr(checked, name) for name in checked.model_fields_set & fields.keys()}


def missing_field(graph: Graph, error: Exception, given: Any) -> str | None:
    """The input field whose absence made a node fail: a state does not say which it needs."""
    if not (isinstance(error, KeyError) and error.args and isinstance(given, dict)):
        return None
    name = str(error.args[0])
    model = _input_model(graph) if hasattr(graph, "builder") else None
    return name if model and name in model.model_fields and name not in given else None


def explain(error: ValidationError) -> str:
    return " ".join(
        f"{'.'.join(map(str, detail['loc'])) or 'Value'}: {detail['msg']}."
        for detail in error.errors()[:10]
    )


def _sole_text_field(model: type[BaseModel]) -> str | None:
    fields = model.model_fields
    needed = [name for name, field in fields.items() if field.is_required()] or list(fields)
    return needed[0] if len(needed) == 1 and fields[needed[0]].annotation is str else None


@cache
def _input_model(graph: Any) -> type[BaseModel] | None:
    schema = graph.builder.input_schema
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return schema
    hints = get_type_hints(schema) if isinstance(schema, type) else {}
    # A state that doubles as the input also has the keys that the nodes fill in.
    required = () if schema is graph.builder.state_schema else _required_keys(schema)
    fields: dict[str, Any] = {
        name: (_checkable(hint), ... if name in required else None)
        for name, hint in hints.items()
        if not name.startswith("_")
    }
    config = ConfigDict(protected_namespaces=())
    return create_model("Input", __config__=config, **fields) if fields else None


def _required_keys(schema: Any) -> frozenset[str]:
    return frozenset(getattr(schema, "__required_keys__", ()))


def _checkable(hint: Any) -> Any:
    """A type that pydantic cannot check is left to the graph."""
    try:
        TypeAdapter(hint)
    except (TypeError, RuntimeError):
        return Any
    return hint

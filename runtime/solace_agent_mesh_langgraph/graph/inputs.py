"""Turns a task into a graph's input."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, get_origin
from uuid import uuid4

from langchain_core.messages import HumanMessage
from pydantic import ValidationError

from ..agent import inspection
from ..agent.definition import Agent, Graph
from ..engine.current import Task
from ..errors import TaskError
from ..jsontext import dump, json_or_text
from . import keys, shape
from .messages import as_declared, user_message

# An example of each format of text that a JSON schema can ask for.
_EXAMPLES = {
    "date": "2030-01-31",
    "date-time": "2030-01-31T12:00:00Z",
    "time": "12:00:00",
    "email": "ada@example.com",
    "uri": "https://example.com",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def graph_input(agent: Agent, task: Task, message_id: str) -> Any:
    if agent.takes_messages and not agent.input_key:
        return _messages_input(agent, task, message_id)
    return _structured_input(agent, task)


def _messages_input(agent: Agent, task: Task, message_id: str) -> dict[str, Any]:
    """A data part fills only keys that an input schema opens to callers, never the state's own."""
    graph, message = agent.graph, _message(task, message_id)
    given: dict[str, Any] = {}
    if task.data and isinstance(task.data[0], dict) and shape.has_input_schema(graph):
        fields = set(inspection.input_fields(graph)) - {"messages"}
        given = {key: value for key, value in task.data[0].items() if key in fields}
    if key := keys.input_key(agent):
        given.setdefault(key, task.text)
    return given | {"messages": as_declared(graph, [message])}


def _message(task: Task, message_id: str) -> HumanMessage:
    """Leaves out data that the text already spells, as an event's does."""
    is_repeated = task.data and task.data == [json_or_text(task.text)]
    return user_message(replace(task, data=[]) if is_repeated else task, message_id)


def _structured_input(agent: Agent, task: Task) -> Any:
    """A data part, JSON text, or plain text for the one key that takes it."""
    given = task.data[0] if task.data else json_or_text(task.text)
    model = shape.input_model(agent.graph)
    if model is None:
        return {agent.input_key: task.text} if agent.input_key else _whole(agent.graph, task, given)
    fields = model.model_fields
    names = [field.alias or name for name, field in fields.items()]
    key = keys.input_key(agent)
    names_a_field = isinstance(given, dict) and given.keys() & {*names, *fields}
    if key and not names_a_field and (task.text or not task.data):
        given = {key: task.text}
    elif agent.input_key and task.text and isinstance(given, dict):
        given = {agent.input_key: task.text} | given
    elif not names_a_field and given != {}:
        problem = f"This agent takes a JSON object with the fields: {', '.join(names)}."
        raise _misfit(agent.graph, problem)
    try:
        checked = model.model_validate(given, by_name=True)
    except ValidationError as error:
        raise _misfit(agent.graph, f"Invalid input. {explain(error)}", *given) from None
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
        messages = [_message(task, str(uuid4()))]
        return messages if get_origin(kind) is list else {"messages": messages}
    if (get_origin(kind) or kind) is dict and not isinstance(given, dict):
        raise TaskError('This agent takes a JSON object, such as `{"key": "value"}`.')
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
            raise _misfit(graph, f"Invalid input. {name}: Field required.", *given, name) from error
        raise


def _misfit(graph: Graph, problem: str, *wanted: str) -> TaskError:
    """The example has the required fields and the `wanted` ones, or else all."""
    schema = inspection.input_schema(graph)
    definitions = schema.get("$defs", {})
    schema = definitions.get(schema.get("$ref", "").rpartition("/")[2], schema)
    fields, shown = schema.get("properties", {}), {*schema.get("required", ()), *wanted}
    names = [name for name in fields if name != "messages" and (name in shown or not shown)]
    example = dump({name: _example_of(fields[name], definitions) for name in names})
    return TaskError(f"{problem} For example: `{example}`")


def explain(error: ValidationError) -> str:
    return " ".join(
        f"{'.'.join(map(str, detail['loc'])) or 'Value'}: {detail['msg']}."
        for detail in error.errors()[:10]
    )


def _example_of(schema: dict[str, Any], definitions: dict[str, Any]) -> Any:
    """Makes up a value that fits a JSON schema, to show a caller what to send."""
    match schema:
        case {"examples": [value, *_]} | {"enum": [value, *_]} | {"const": value}:
            return value
        case {"$ref": str(reference)}:
            others = dict(definitions)  # so that a type which contains itself comes to an end
            found = others.pop(reference.rpartition("/")[2], None)
            return found and _example_of(found, others)
        case {"anyOf": [first, *_]} | {"oneOf": [first, *_]}:
            return _example_of(first, definitions)
        case {"type": "object"}:
            fields = schema.get("properties", {})
            return {
                key: _example_of(fields[key], definitions) for key in schema.get("required", ())
            }
        case {"type": "array"}:
            items = schema.get("prefixItems") or [schema.get("items", {})]
            return [_example_of(item, definitions) for item in items]
        case {"type": "integer" | "number"}:
            return schema.get(
                "minimum", schema.get("maximum", schema.get("exclusiveMinimum", 0) + 1)
            )
        case {"type": "boolean"}:
            return True
    return _EXAMPLES.get(schema.get("format", ""), "text")

"""Reads a graph's input, output and tools."""

import inspect
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any, get_args, get_origin, get_type_hints

from langgraph.constants import END, START
from langgraph.graph.state import CompiledStateGraph
from pydantic import BaseModel, PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from typing_extensions import is_typeddict

from .definition import Graph

Schema = dict[str, Any]


def input_fields(graph: Graph) -> list[str]:
    if isinstance(graph, CompiledStateGraph):
        fields = graph.builder.schemas[graph.builder.input_schema]
        return [name for name in fields if name in graph.channels and name != "__root__"]
    return list(fields_of(channel_type(graph, START)))


def input_schema(graph: Graph) -> Schema:
    if isinstance(graph, CompiledStateGraph):
        return _state_schema(graph, graph.builder.input_schema)
    return _json_schema(channel_type(graph, START))


def output_schema(graph: Graph) -> Schema:
    if isinstance(graph, CompiledStateGraph):
        return _state_schema(graph, graph.builder.output_schema)
    return _json_schema(channel_type(graph, END))


def response_schema(graph: Graph) -> Schema:
    """The schema of `structured_response`. Empty if there is none, or it cannot be told."""
    if "structured_response" not in graph.channels:
        return {}
    # LangChain's and LangGraph's ready-made agents keep the format only in a node's closure.
    for node in graph.nodes.values():
        function = vars(node.bound).get("func")
        if inspect.isfunction(function) and function.__module__.startswith("lang"):
            captured = inspect.getclosurevars(function).nonlocals
            if chosen := captured.get("initial_response_format") or captured.get("response_format"):
                chosen = chosen[-1] if isinstance(chosen, tuple) else chosen
                chosen = chosen if inspect.isclass(chosen) else getattr(chosen, "schema", chosen)
                return chosen if isinstance(chosen, dict) else _json_schema(chosen)
    schema = _json_schema(channel_type(graph, "structured_response"))
    return schema if "properties" in schema or "$defs" in schema else {}


def tools(graph: Graph) -> dict[str, str]:
    """The description of each tool in a `ToolNode`, by name."""
    return {tool.name: tool.description for tool in tools_in(graph) if not _is_built_in(tool)}


def _is_built_in(tool: Any) -> bool:
    """A Deep Agent's `ls` or `execute` is how it keeps its notes, and no offer to a caller."""
    module = getattr(getattr(tool, "func", None), "__module__", None) or ""
    return module.startswith(("deepagents.", "langchain.agents.middleware.todo"))


def tools_in(graph: Graph) -> Iterator[Any]:
    for node in graph.nodes.values():
        yield from getattr(node.bound, "tools_by_name", {}).values()
        if isinstance(node.bound, CompiledStateGraph):
            yield from tools_in(node.bound)


def channel_type(graph: Graph, name: str) -> Any:
    return getattr(graph.channels.get(name), "UpdateType", Any)


def _state_schema(graph: CompiledStateGraph[Any, Any, Any, Any], kind: Any) -> Schema:
    schema = _json_schema(kind)
    # A TypedDict state "requires" every key, yet callers give some and nodes fill in others.
    if kind is graph.builder.state_schema and is_typeddict(kind):
        schema.pop("required", None)
    return schema


def fields_of(kind: Any) -> dict[str, Any]:
    if inspect.isclass(kind) and not get_origin(kind) and issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    if not (is_typeddict(kind) or is_dataclass(kind)):
        return {}
    try:
        return get_type_hints(kind)
    except NameError:  # a type that is imported only for type checking
        return dict.fromkeys(kind.__annotations__, Any)


def checkable(hint: Any) -> Any:
    """A type that pydantic cannot check is left to the graph."""
    try:
        TypeAdapter(hint)
    except (TypeError, RuntimeError):
        return Any
    return hint


def _json_schema(kind: Any) -> Schema:
    definitions: Schema = {}

    def describe(kind: Any, within: tuple[Any, ...]) -> Schema:
        try:
            schema = TypeAdapter(kind).json_schema()
        except (PydanticUserError, PydanticUndefinedAnnotation):
            # Pydantic refuses arbitrary classes, and `typing.TypedDict` before Python 3.12.
            return {} if kind in within else describe_by_parts(kind, (*within, kind))
        definitions.update(schema.pop("$defs", {}))
        return schema

    def describe_by_parts(kind: Any, within: tuple[Any, ...]) -> Schema:
        if get_origin(kind) is list:
            return {"type": "array", "items": describe(get_args(kind)[0], within)}
        properties = {name: describe(hint, within) for name, hint in fields_of(kind).items()}
        required = [name for name in properties if name in getattr(kind, "__required_keys__", ())]
        return (
            {"type": "object", "properties": properties, "required": required} if properties else {}
        )

    schema = describe(kind, ())
    return schema | {"$defs": definitions} if definitions else schema

"""What the engine needs to know of a graph's types. Each fact is worked out once."""

from functools import cache
from typing import Any, get_args, get_origin

from langgraph.channels import LastValue
from langgraph.constants import START
from pydantic import BaseModel, ConfigDict, TypeAdapter, create_model

from ..agent import inspection


def is_functional(graph: Any) -> bool:
    return not hasattr(graph, "builder")


def input_type(graph: Any) -> Any:
    if is_functional(graph):
        return inspection.channel_type(graph, START)
    return graph.builder.input_schema


def has_input_schema(graph: Any) -> bool:
    """Whether the input is declared apart from the state, which also has the nodes' own keys."""
    return is_functional(graph) or graph.builder.input_schema is not graph.builder.state_schema


@cache
def input_model(graph: Any) -> type[BaseModel] | None:
    """None if the input has no fields."""
    schema = input_type(graph)
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return schema
    required = getattr(schema, "__required_keys__", ()) if has_input_schema(graph) else ()
    fields: dict[str, Any] = {
        name: (_checkable(hint), ... if name in required else None)
        for name, hint in inspection.fields_of(schema).items()
        if not name.startswith("_")
    }
    config = ConfigDict(protected_namespaces=())
    return create_model("Input", __config__=config, **fields) if fields else None


def overwrites_messages(graph: Any) -> bool:
    return isinstance(graph.channels.get("messages"), LastValue)


@cache
def wants_dict_messages(graph: Any) -> bool:
    """Whether `messages` is declared as a list of dicts, as for a provider's own client."""
    item, *_ = get_args(inspection.fields_of(input_type(graph)).get("messages")) or [None]
    return (get_origin(item) or item) is dict


@cache
def request_keys(graph: Any) -> frozenset[str]:
    """The input and output keys that have no reducer: they belong to one request."""
    if is_functional(graph):
        return frozenset()
    schemas = graph.builder.schemas
    keys = {*schemas[graph.builder.input_schema], *schemas[graph.builder.output_schema]}
    return frozenset(key for key in keys if isinstance(graph.channels.get(key), LastValue))


@cache
def direct_tools(graph: Any) -> frozenset[str]:
    return frozenset(tool.name for tool in inspection.tools_in(graph) if tool.return_direct)


def context_for(graph: Any, **known: str) -> dict[str, str] | None:
    """The graph's `context_schema` with its defaults, and those `known` values that it names."""
    names = _context_fields(graph, tuple(known))
    return None if names is None else {name: known[name] for name in names}


@cache
def _context_fields(graph: Any, known: tuple[str, ...]) -> list[str] | None:
    if graph.context_schema is None:
        return None
    names = [name for name in known if name in inspection.fields_of(graph.context_schema)]
    try:
        graph.context_schema(**dict.fromkeys(names, ""))
    except (TypeError, ValueError):  # it needs more than a request can give
        return None
    return names


def _checkable(hint: Any) -> Any:
    """A type that pydantic cannot check is left to the graph."""
    try:
        TypeAdapter(hint)
    except (TypeError, RuntimeError):
        return Any
    return hint

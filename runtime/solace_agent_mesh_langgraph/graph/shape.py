"""What a graph's types and channels say about it. The costly facts are worked out once."""

import dataclasses
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache, wraps
from inspect import isfunction, signature
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints
from weakref import WeakKeyDictionary

from langchain_core.messages import AIMessage, BaseMessage
from langgraph.channels import LastValue
from langgraph.constants import START
from langgraph.graph import StateGraph, add_messages
from langgraph.pregel import Pregel
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, create_model

from ..agent import inspection
from ..agent.definition import Graph

T = TypeVar("T")

_HISTORY = re.compile(r"messages|conversation|((chat|conversation|message)_)?history")


def per_graph(find: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """A cache that lets go of a graph, since a factory may build one for each run."""
    found: WeakKeyDictionary[Graph, T] = WeakKeyDictionary()

    @wraps(find)
    def cached(graph: Graph) -> T:
        if graph not in found:
            found[graph] = find(graph)
        return found[graph]

    return cached


def with_subgraphs(graph: Graph) -> list[Graph]:
    """The graph, and then its subgraphs at every depth. A `RemoteGraph` cannot be looked into."""
    inner = (subgraph for _, subgraph in graph.get_subgraphs(recurse=True))
    return [graph, *(each for each in inner if isinstance(each, Pregel))]


def builder_of(graph: Graph) -> StateGraph[Any, Any, Any, Any] | None:
    """None for a graph of the functional API, which has no state schema and no edges."""
    return getattr(graph, "builder", None)


def is_functional(graph: Graph) -> bool:
    return builder_of(graph) is None


def state_keys(graph: Graph) -> set[str]:
    builder = builder_of(graph)
    return set(builder.channels) - {START} if builder else set()


def input_type(graph: Graph) -> Any:
    builder = builder_of(graph)
    return builder.input_schema if builder else inspection.channel_type(graph, START)


def has_input_schema(graph: Graph) -> bool:
    """Whether the input is declared apart from the state, which also has the nodes' own keys."""
    builder = builder_of(graph)
    return builder is None or builder.input_schema is not builder.state_schema


def has_output_schema(graph: Graph) -> bool:
    """Whether the author declared it. LangChain's agents have a schema of their whole state."""
    if (builder := builder_of(graph)) is None:
        return False
    schema = builder.output_schema
    is_generated = getattr(schema, "__module__", "").startswith("langchain.")
    return schema is not builder.state_schema and not is_generated


def input_model(graph: Graph) -> type[BaseModel] | None:
    """None if the input has no fields."""
    return _input_model(input_type(graph), has_input_schema(graph))


@lru_cache(maxsize=64)  # by schema, which the graphs of one factory share
def _input_model(schema: Any, is_declared: bool) -> type[BaseModel] | None:
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return schema
    required = _required_keys(schema) if is_declared else ()
    fields: dict[str, Any] = {
        name: (inspection.checkable(hint), ... if name in required else None)
        for name, hint in (inspection.fields_of(schema) | _reducer_inputs(schema)).items()
        if not name.startswith("_")
    }
    config = ConfigDict(protected_namespaces=())
    return create_model("Input", __config__=config, **fields) if fields else None


def _required_keys(schema: Any) -> Collection[str]:
    if not dataclasses.is_dataclass(schema):
        return getattr(schema, "__required_keys__", ())
    return [f.name for f in dataclasses.fields(schema) if f.default is f.default_factory]


def _reducer_inputs(schema: Any) -> dict[str, Any]:
    """The type that each key's reducer takes, which may not be the type that the key holds."""
    found = {}
    with suppress(NameError, TypeError):  # for hints that cannot be read
        for name, hint in get_type_hints(schema, include_extras=True).items():
            if isfunction(reducer := getattr(hint, "__metadata__", [None])[-1]):
                _, update, *_ = signature(reducer, eval_str=True).parameters.values()
                if update.annotation is not update.empty:
                    found[name] = update.annotation
    return found


def takes_text(hint: Any) -> bool:
    try:
        TypeAdapter(inspection.checkable(hint)).validate_python("some words")
    except ValidationError:
        return False
    return True


def type_of_key(graph: Graph, key: str) -> Any:
    """What the graph's state, or else a subgraph's, declares for the key, apart from None."""
    graphs = with_subgraphs(graph)
    hint = next((inspection.channel_type(g, key) for g in graphs if key in g.channels), Any)
    kinds = _kinds(hint)
    return kinds.pop() if len(kinds) == 1 else Any


def _kinds(hint: Any) -> set[Any]:
    return set(get_args(hint)) - {NoneType} if get_origin(hint) in (Union, UnionType) else {hint}


def holds_text(graph: Graph, key: str, hint: Any) -> bool:
    """Free text, which a `Literal` or an `Enum` is not."""
    return bool(_kinds(hint) & {str, AIMessage}) or is_chat(graph, key)


def is_chat(graph: Graph, key: str) -> bool:
    return getattr(graph.channels.get(key), "operator", None) is add_messages


def is_history(key: str, value: Any) -> bool:
    """Whether it is a chat: a list that is named so, or in which the user has spoken."""
    return isinstance(value, list) and (bool(_HISTORY.fullmatch(key)) or any(map(_is_users, value)))


def _is_users(item: Any) -> bool:
    match item:
        case BaseMessage(type=str(role)) | {"role": str(role)} | (str(role), _):
            return role in ("user", "human")
    return False


def overwrites_messages(graph: Graph) -> bool:
    return isinstance(graph.channels.get("messages"), LastValue)


@per_graph
def message_type(graph: Graph) -> Any:
    """What `messages` is declared to hold: dicts, say, as for a provider's own client."""
    item, *_ = get_args(inspection.fields_of(input_type(graph)).get("messages")) or [None]
    return None if is_chat(graph, "messages") else get_origin(item) or item


@per_graph
def direct_tools(graph: Graph) -> frozenset[str]:
    return frozenset(tool.name for tool in inspection.tools_in(graph) if tool.return_direct)

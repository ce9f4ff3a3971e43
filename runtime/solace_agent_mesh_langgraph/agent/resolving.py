"""Turns whatever the user exports into a compiled graph."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any
from uuid import UUID

from langchain_core.runnables import Runnable
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.store.memory import InMemoryStore

from ..auth.user import User
from ..errors import SetupError
from . import wrapping
from .definition import Graph
from .factory import Factory, compiled, opened
from .upkeep import Upkeep
from .user_code import off_loop, reporting

_NOBODY = "anonymous"  # the user for whom a factory is called at start-up
_KINDS = (
    "a compiled graph, a StateGraph, a function that returns one, a LangChain runnable, "
    "or a function of the user's text"
)


async def resolve(
    source: object, resources: AsyncExitStack, configurable: Mapping[str, Any]
) -> tuple[Graph, dict[str, Any], Factory | None, Upkeep | None]:
    """The graph, the card's fields that `source` supplies, its factory for each run, its upkeep."""
    with reporting("Building the graph"):
        if not (_is_function(source) and (factory := Factory.of(source))):
            return *_as_graph(compiled(source), resources), None, None
    store = InMemoryStore()  # the agent's own is not open yet
    known = {**configurable, "user_id": _NOBODY, "thread_id": str(UUID(int=0))}
    user = User({"identity": _NOBODY, "is_authenticated": False})
    config = {
        "configurable": known,
        "metadata": {k: known[k] for k in ("graph_id", "assistant_id")},
    }
    fields: dict[str, Any] = {}
    per_run: Factory | None = None

    async def make(held: AsyncExitStack) -> Graph:
        nonlocal fields, per_run
        with reporting("Building the graph"):
            product = compiled(await _produce(factory.bind(config, user, store, None), held))
            graph, fields = _as_graph(product, held)
        per_run = factory if factory.takes_arguments and graph is product else None
        return graph.copy({"store": None}) if graph.store is store else graph

    upkeep = Upkeep(make)
    with reporting("Building the graph"):
        await upkeep.start(resources)
    return upkeep.build.graph, fields, per_run, upkeep


def _as_graph(source: object, resources: AsyncExitStack) -> tuple[Graph, dict[str, Any]]:
    if isinstance(source, Pregel):
        return source, {"name": "" if source.name == "LangGraph" else source.name}
    if isinstance(source, Runnable):
        return wrapping.wrap_runnable(source), {}
    if wrapping.is_adapter(source):
        return wrapping.wrap_adapter(source, resources), wrapping.describe_adapter(source)
    if callable(source) and not inspect.isclass(source):
        summary = (source.__doc__ or "").split("\n\n")[0] if inspect.isroutine(source) else ""
        return wrapping.wrap_function(source), {"description": " ".join(summary.split())}
    raise SetupError(f"The graph is of type {type(source).__name__}. Export {_KINDS}.")


def _is_function(source: object) -> bool:
    return callable(source) and not isinstance(source, Runnable) and not wrapping.is_adapter(source)


async def _produce(factory: Callable[[], object], resources: AsyncExitStack) -> object:
    def call() -> object:
        with reporting("The graph's factory"):
            return factory()

    product = await opened(await off_loop(call), resources)
    if (
        isinstance(product, Runnable | StateGraph)
        or wrapping.is_adapter(product)
        or callable(product)
    ):
        return product
    raise SetupError(
        f"The graph's factory returned {type(product).__name__}. Return the graph; or, if this "
        "function is itself the agent, give it one required parameter for the user's text."
    )

"""Turns whatever the user exports into a compiled graph, and calls it if it is a factory."""

import asyncio
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, Self, get_args, get_type_hints
from uuid import UUID

from langchain_core.runnables import Runnable, RunnableBinding
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore

from ..auth.user import User
from ..errors import SetupError
from ..graph import compat
from . import wrapping
from .context import make_context
from .definition import Graph
from .importing import off_loop, reporting
from .upkeep import Build, Upkeep

_GRAPH_TYPE = re.compile(r"StateGraph|Pregel")
_CONFIG_NAMES = ("_config", "cfg", "_cfg", "run_config", "runnable_config")
_NOBODY = "anonymous"  # the user for whom a factory is called at start-up
_KINDS = (
    "a compiled graph, a StateGraph, a function that returns one, a LangChain runnable, "
    "or a function of the user's text"
)


class Resolved(NamedTuple):
    graph: Graph
    card_fields: dict[str, Any]  # what the exported object says about itself
    factory: "Factory | None" = None  # if each run gets a graph of its own
    upkeep: Upkeep | None = None  # if a factory built `graph`


async def resolve(
    source: object, resources: AsyncExitStack, configurable: Mapping[str, Any]
) -> Resolved:
    """A factory is called once here, for no user. `resources` closes what it opens."""
    with reporting("Building the graph"):
        if not (_is_function(source) and (factory := Factory.of(source))):
            return Resolved(*_as_graph(_compiled(source), resources))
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
            product = _compiled(await _produce(factory.bind(config, user, store, None), held))
            graph, fields = _as_graph(product, held)
        per_run = factory if factory.takes_arguments and graph is product else None
        return graph.copy({"store": None}) if graph.store is store else graph

    upkeep = Upkeep(make)
    with reporting("Building the graph"):
        await upkeep.start(resources)
    return Resolved(upkeep.build.graph, fields, per_run, upkeep)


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


# Factories


class Factory:
    """A function that builds the graph, and may take a config and a `ServerRuntime` to do so."""

    def __init__(self, function: Callable[..., object], config: str, runtime: str) -> None:
        """`config` and `runtime` name its parameters, and are empty if it has none for them."""
        self._function, self._config, self._runtime = function, config, runtime
        self.takes_arguments = bool(config or runtime)
        self._schema = None  # the `Context` of `ServerRuntime[Context]`
        if runtime:
            with suppress(NameError, TypeError, IndexError):
                hints = get_type_hints(function, localns=compat.factory_annotations())
                self._schema = get_args(hints[runtime])[0]

    @classmethod
    def of(cls, function: Any) -> Self | None:
        """None if the function requires any other argument, and so is itself the agent."""
        config = runtime = ""
        signature, others = inspect.signature(function), []
        for parameter in signature.parameters.values():
            if "ServerRuntime" in str(parameter.annotation):
                runtime = parameter.name
            elif wrapping.is_config(parameter):
                config = parameter.name
            elif wrapping.is_required(parameter):
                others.append(parameter.name)
        # The Agent Server gives the config to a parameter of any name. Here that parameter may
        # want the user's text instead, so it takes another sign that this is a factory.
        is_factory = runtime or _GRAPH_TYPE.search(str(signature.return_annotation))
        if len(others) == 1 and not config and (is_factory or others[0] in _CONFIG_NAMES):
            config = others.pop()
        return None if others else cls(function, config, runtime)

    def bind(
        self,
        config: Mapping[str, Any],
        user: object,
        store: BaseStore,
        context: Mapping[str, Any] | None,
    ) -> Callable[[], object]:
        """The call with its arguments. With no `context` it is for start-up, and not for a run."""
        known = config["configurable"]
        # A copy, since the factory may write to it.
        arguments: dict[str, Any] = {self._config: {**config, "configurable": {**known}}}
        if self._runtime:
            caller = {key: known[key] for key in ("user_id", "thread_id")}
            typed = None if context is None else make_context(self._schema, context, caller)
            arguments[self._runtime] = compat.server_runtime(
                user, store, typed, is_for_a_run=context is not None
            )
        return partial(self._function, **{name: each for name, each in arguments.items() if name})

    async def build(
        self,
        config: Mapping[str, Any],
        user: object,
        store: BaseStore,
        context: Mapping[str, Any],
        resources: AsyncExitStack,
    ) -> Graph:
        """The graph for one run. A sync factory may block, so it runs in a thread."""

        async def make(held: AsyncExitStack) -> Graph:
            product = await asyncio.to_thread(self.bind(config, user, store, context))
            graph = _compiled(await _opened(product, held))
            if isinstance(graph, Pregel):
                return graph
            raise TypeError(f"The graph's factory gave {type(graph).__name__}, and not a graph.")

        await resources.enter_async_context((build := Build(make)).for_one_run())
        return build.graph


async def _opened(product: object, resources: AsyncExitStack) -> object:
    """What a factory's result stands for, once it is awaited and entered."""
    if inspect.isawaitable(product):
        product = await product
    if isinstance(product, Runnable) or wrapping.is_adapter(product):
        return product
    if isinstance(product, AbstractAsyncContextManager):
        return await resources.enter_async_context(product)
    if isinstance(product, AbstractContextManager):
        return resources.enter_context(product)
    return product


def _compiled(source: object) -> object:
    while isinstance(source, RunnableBinding) and isinstance(source.bound, Pregel):
        source = source.bound.with_config(source.config)
    return source.compile() if isinstance(source, StateGraph) else source


async def _produce(factory: Callable[[], object], resources: AsyncExitStack) -> object:
    def call() -> object:
        with reporting("The graph's factory"):
            return factory()

    product = await _opened(await off_loop(call), resources)
    is_graph = isinstance(product, Runnable | StateGraph)
    if is_graph or wrapping.is_adapter(product) or callable(product):
        return product
    raise SetupError(
        f"The graph's factory returned {type(product).__name__}. Return the graph; or, if this "
        "function is itself the agent, give it one required parameter for the user's text."
    )

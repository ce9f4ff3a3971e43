"""Turns whatever the user exports into a compiled graph."""

import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from functools import partial
from typing import Any

from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from ..errors import SetupError
from . import wrapping
from .definition import Graph
from .user_code import off_loop, reporting

_KINDS = (
    "a compiled graph, a StateGraph, a function that returns one, a LangChain runnable, "
    "or a function of the user's text"
)


async def resolve(source: object, resources: AsyncExitStack) -> tuple[Graph, dict[str, Any]]:
    """The graph, and the card's fields that `source` can supply."""
    with reporting("Building the graph"):
        if _is_function(source) and (factory := _as_factory(source)):
            source = await _produce(factory, resources)
        while isinstance(source, RunnableBinding) and isinstance(source.bound, Pregel):
            source = source.bound.with_config(source.config)
        if isinstance(source, StateGraph):
            source = source.compile()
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


def _as_factory(function: Any) -> Callable[[], object] | None:
    """A factory requires no argument, or only a config. Any other function is itself the agent."""
    arguments: dict[str, RunnableConfig] = {}
    for parameter in inspect.signature(function).parameters.values():
        if wrapping.is_config(parameter):
            arguments[parameter.name] = {"configurable": {}}
        elif wrapping.is_required(parameter):
            return None
    return partial(function, **arguments)


async def _produce(factory: Callable[[], object], resources: AsyncExitStack) -> object:
    def call() -> object:
        with reporting("The graph's factory"):
            return factory()

    product = await off_loop(call)
    if inspect.isawaitable(product):
        product = await product
    if isinstance(product, Runnable) or wrapping.is_adapter(product):
        return product
    if isinstance(product, AbstractAsyncContextManager):
        return await resources.enter_async_context(product)
    if isinstance(product, AbstractContextManager):
        return resources.enter_context(product)
    if isinstance(product, StateGraph) or callable(product):
        return product
    raise SetupError(
        f"The graph's factory returned {type(product).__name__}. Return the graph; or, if this "
        "function is itself the agent, give it one required parameter for the user's text."
    )

"""A function that builds the graph, and may take a config and a `ServerRuntime` to do so."""

import asyncio
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, suppress
from functools import partial
from typing import Any, Self, get_args, get_type_hints

from langchain_core.runnables import Runnable, RunnableBinding
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore

from .. import compat
from . import wrapping
from .build import Build
from .context import make_context

_GRAPH_TYPE = re.compile(r"StateGraph|Pregel")
_CONFIG_NAMES = ("_config", "cfg", "_cfg", "run_config", "runnable_config")


class Factory:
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
        """None if it requires any other argument, and so is itself the agent."""
        config = runtime = ""
        signature, others = inspect.signature(function), []
        for parameter in signature.parameters.values():
            if "ServerRuntime" in str(parameter.annotation):
                runtime = parameter.name
            elif wrapping.is_config(parameter):
                config = parameter.name
            elif wrapping.is_required(parameter):
                others.append(parameter.name)
        # The Agent Server gives the config to a parameter of any name, which here may want text.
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
        """With no `context`, the graph is wanted only to be looked at."""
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
    ) -> Pregel[Any, Any, Any, Any]:
        """The graph for one run. A sync factory may block, so it runs in a thread."""

        async def make(held: AsyncExitStack) -> Pregel[Any, Any, Any, Any]:
            product = await asyncio.to_thread(self.bind(config, user, store, context))
            graph = compiled(await opened(product, held))
            if isinstance(graph, Pregel):
                return graph
            raise TypeError(f"The graph's factory gave {type(graph).__name__}, and not a graph.")

        await resources.enter_async_context((build := Build(make)).for_one_run())
        return build.graph


async def opened(product: object, resources: AsyncExitStack) -> object:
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


def compiled(source: object) -> object:
    while isinstance(source, RunnableBinding) and isinstance(source.bound, Pregel):
        source = source.bound.with_config(source.config)
    return source.compile() if isinstance(source, StateGraph) else source

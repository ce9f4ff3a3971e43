"""Puts an attempt's fence before each step of its graph, and before the graph's own store."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook
from langgraph.store.base import BaseStore, Op, PutOp, Result

from ..engine.turn import Fence, check_write


class StepFence(BaseCallbackHandler):
    """Refuses nodes, tools and models, at any depth, and drops the result of a running node."""

    run_inline = raise_error = True

    def __init__(self, fence: Fence) -> None:
        self._fence = fence

    @property
    def _is_open(self) -> bool:
        return not self._fence.stopped.done()

    def _refuse(self, *_: Any, **__: Any) -> None:
        self._fence.check_step()

    # LangChain skips a handler that ignores the event, so an open fence costs next to nothing.
    ignore_chain = ignore_agent = ignore_llm = ignore_chat_model = ignore_retriever = _is_open
    on_chain_start = on_chain_end = on_tool_start = on_retriever_start = _refuse
    on_llm_start = on_chat_model_start = _refuse


# LangChain adds the handler to every run in this context, even one with callbacks of its own.
step_fence: ContextVar[StepFence | None] = ContextVar("step_fence", default=None)
register_configure_hook(step_fence, inheritable=True)


class FencedStore:
    """Stands in for a graph's own store, with that store's class and all of its methods."""

    def __init__(self, store: BaseStore) -> None:
        self._store = store

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, with which a tool checks the store that is injected into it."""
        return type(self._store)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_store"), name)

    def put(self, *args: Any, **options: Any) -> None:
        check_write()
        self._store.put(*args, **options)

    async def aput(self, *args: Any, **options: Any) -> None:
        check_write()
        await self._store.aput(*args, **options)

    def delete(self, *args: Any, **options: Any) -> None:
        check_write()
        self._store.delete(*args, **options)

    async def adelete(self, *args: Any, **options: Any) -> None:
        check_write()
        await self._store.adelete(*args, **options)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return self._store.batch(_checked(ops))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await self._store.abatch(_checked(ops))


def _checked(ops: Iterable[Op]) -> list[Op]:
    ops = list(ops)
    if any(isinstance(op, PutOp) for op in ops):
        check_write()
    return ops

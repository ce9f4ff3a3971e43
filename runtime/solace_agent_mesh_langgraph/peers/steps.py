"""Runs calls as LangGraph tasks, whose results are checkpointed and outlast an `interrupt()`."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.func import task

from .call import PeerCall, Reply

Work = Callable[[], Awaitable[Any]]  # gives plain values, which any checkpointer can store

MAX_HELD = 10_000  # a question that is never answered keeps its entry

# The call that has each remembered conversation, by the graph's step and the peer.
_held: OrderedDict[tuple[str, str], object] = OrderedDict()


def position() -> dict[str, Any]:
    """The running node's thread and place in it. Empty outside a graph."""
    try:
        return get_config().get("configurable", {})
    except RuntimeError:
        return {}


def in_graph() -> bool:
    return bool(position().get("checkpoint_ns"))


@asynccontextmanager
async def one_at_a_time(call: PeerCall) -> AsyncIterator[PeerCall]:
    """A remembered conversation takes one call at a time.

    Gives the call as a one-off if another call is running or paused in the conversation.
    """
    if not (call.remember and in_graph()):
        yield call
        return
    # Whatever runs side by side, at any depth, belongs to one step of the outermost graph.
    key = position()["checkpoint_map"][""], call.agent
    running, waiting = object(), (position()["checkpoint_ns"], call.fingerprint, call.tool_call_id)

    async def claim() -> bool:
        return _held.setdefault(key, running) in (running, waiting)

    # Record the result, since a node that runs again may no longer have the same calls beside it.
    # Stored checkpoints know the step by the name "floor".
    if not await _step("floor", call, claim):
        yield replace(call, remember=False)
        return
    _held[key] = running
    if len(_held) > MAX_HELD:
        _held.popitem(last=False)
    try:
        yield call
    except GraphInterrupt:
        _held[key] = waiting
        raise
    finally:
        if _held.get(key) is running:
            del _held[key]


async def own_step(call: PeerCall, work: Callable[[], Awaitable[Reply]]) -> Reply:
    """Gives the call interrupts of its own, so that no answer goes to a call made beside it."""

    async def plain() -> dict[str, Any]:
        return (await work()).as_dict()

    return Reply.from_dict(await _step("ask", call, plain))


async def recorded(call: PeerCall, send: Callable[[PeerCall], Awaitable[Reply]]) -> Reply:
    """Sends, unless an earlier run of this node has the reply."""

    async def plain() -> dict[str, Any]:
        return (await send(call)).as_dict()

    name = _name("send", call)
    return Reply.from_dict(await (_start(name, plain) or _in_sync_graph(name, plain)))


async def _step(verb: str, call: PeerCall, work: Work) -> Any:
    """Does the work as a checkpointed task, or directly if the graph runs synchronously."""
    return await (_start(_name(verb, call), work) or work())


def _name(verb: str, call: PeerCall) -> str:
    """LangGraph finds a result by name and order. Order alone could mix up parallel calls."""
    return f"{verb}_agent_{call.fingerprint[:12]}"


def _start(name: str, work: Work) -> Awaitable[Any] | None:
    async def run() -> Any:
        return await work()

    async def result() -> Any:
        return await future

    try:
        future: Any = task(run, name=name)()  # type: ignore[call-overload]
    except RuntimeError:  # under invoke() or stream(), LangGraph takes no async task
        return None
    # A sync node has a loop of its own.
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(result(), future.get_loop()))


async def _in_sync_graph(name: str, work: Work) -> Any:
    """Works on this thread: nodes that all waited for the graph's few threads would deadlock."""
    outcome: Future[Any] = Future()
    earlier = task(lambda: outcome.result(), name=name)()  # type: ignore[call-overload]
    if earlier.done():
        return earlier.result()
    try:
        result = await work()
    except BaseException as error:
        outcome.set_exception(error)
        raise
    outcome.set_result(result)
    return result

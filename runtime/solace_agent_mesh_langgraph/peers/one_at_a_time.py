"""A remembered conversation takes one call at a time. Calls made beside that one are one-off."""

from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from langgraph.errors import GraphInterrupt

from .call import PeerCall
from .steps import in_graph, position, step

MAX_HELD = 10_000  # a question that is never answered keeps its entry

_held: OrderedDict[tuple[str, str], object] = OrderedDict()


@asynccontextmanager
async def one_at_a_time(call: PeerCall) -> AsyncIterator[PeerCall]:
    """Gives the call, as a one-off if another has the conversation or is paused in it."""
    if not (call.remember and in_graph()):
        yield call
        return
    # Whatever runs side by side, at any depth, belongs to one step of the outermost graph.
    key = position()["checkpoint_map"][""], call.agent
    running, waiting = object(), (position()["checkpoint_ns"], call.fingerprint, call.tool_call_id)

    async def claim() -> bool:
        return _held.setdefault(key, running) in (running, waiting)

    # Recorded, since a node that runs again may no longer have the same calls beside it.
    # Checkpoints know the step by this name.
    if not await step("floor", call, claim):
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

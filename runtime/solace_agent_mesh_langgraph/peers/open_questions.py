"""Cancels a peer's paused task when ours ends without the answer.

No node runs when a paused task is canceled, so the peer would go on waiting.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..engine.run import Run, active_run
from ..tasks import Content
from .call import Call, Reply
from .exchange import transport

MAX_THREADS = 10_000

_open: OrderedDict[tuple[str, str], dict[str | None, Call]] = OrderedDict()
_cancels: set[asyncio.Task[None]] = set()


@contextmanager
def left_open(call: Call, question: Reply) -> Iterator[None]:
    """The question stays on record if the block raises, as `interrupt()` does."""
    run = active_run.get(None)
    calls = _open.setdefault(_key(run), {}) if run else {}
    if len(_open) > MAX_THREADS:
        _open.popitem(last=False)
    calls[question.task_id] = replace(call, content=Content(), answering=question)
    yield
    del calls[question.task_id]


@contextmanager
def withdrawing(run: Run) -> Iterator[None]:
    """Watches a run of the engine."""
    yield
    had_the_thread = run.attempt or run.request.withdraws
    if had_the_thread and run.outcome and run.outcome.state != "input-required":
        for call in _open.pop(_key(run), {}).values():
            _cancels.add(cancel := asyncio.create_task(transport(call).withdraw(call, run)))
            cancel.add_done_callback(_cancels.discard)


def _key(run: Run) -> tuple[str, str]:
    return run.services["agent_name"], run.request.thread

"""Shuts out what is left of a graph whose turn was stopped or failed.

Python cannot stop a thread, and a node can ignore being cancelled, so that code runs on.
"""

import asyncio
from contextvars import ContextVar

active_fence: ContextVar["Fence"] = ContextVar("active_fence")


class TaskStopped(RuntimeError):
    """An ordinary error, so that a worker thread which all tasks share survives it."""


class Fence:
    """For one attempt. It stays open if the graph completes or pauses, for background work."""

    def __init__(self) -> None:
        # From then on no step starts.
        self.stopped: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # From then on nothing is stored. Between the two, a cancelled node can clean up.
        self.is_closed = False

    def check_step(self) -> None:
        if self.stopped.done():
            raise TaskStopped("The task has stopped, so its graph cannot go on.")


def check_write() -> None:
    if (fence := active_fence.get(None)) and fence.is_closed:
        raise TaskStopped("The task has stopped, so it cannot write to the store.")

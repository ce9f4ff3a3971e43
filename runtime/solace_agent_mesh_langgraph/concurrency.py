"""Work that nobody awaits, but that shutdown waits for."""

import asyncio
import contextlib
import logging
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from .errors import Unreachable, without_numbers

T = TypeVar("T")


class BackgroundTasks:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self, timeout: float) -> None:
        """Cancels whatever has not finished in time."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)
        for task in self._tasks:
            task.cancel()


# Makes the event loop that an agent runs on.


CLOSE_SECONDS = 5


def new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        # uvloop does not support Windows, and psycopg does not support its default loop.
        return asyncio.SelectorEventLoop()
    import uvloop

    return uvloop.new_event_loop()


class LoopThread:
    """An event loop that runs on a thread of its own for the length of a `with` block."""

    def __init__(self) -> None:
        self.loop = new_event_loop()
        self._thread = threading.Thread(target=self._run, name="loop", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(CLOSE_SECONDS)  # a node can block the loop

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def _run(self) -> None:
        while not self.loop.is_closed():
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # a node's fails only its task
                self.loop.run_forever()
                if left := asyncio.all_tasks(self.loop):
                    for task in left:
                        task.cancel()
                    self.loop.run_until_complete(asyncio.wait(left, timeout=1))
                self.loop.close()


# Waits for a server that is away when the agent starts.


log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.5


async def keep_trying(connect: Callable[[], Awaitable[None]], seconds: float) -> None:
    """Tries at least once. Any error but `Unreachable` ends the wait at once."""
    deadline, last_problem = time.monotonic() + seconds, ""
    while True:
        try:
            return await connect()
        except Unreachable as error:
            if (left := deadline - time.monotonic()) <= 0:
                raise
            if last_problem != (last_problem := without_numbers(error)):
                log.warning("%s Trying again for up to %.0f s.", error, left)
        await asyncio.sleep(PAUSE_SECONDS)

"""Event loops, work that nobody awaits, and waiting for a server at the start."""

import asyncio
import contextlib
import logging
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from .errors import Unreachable, without_numbers

log = logging.getLogger(__name__)

T = TypeVar("T")

CLOSE_SECONDS = 5  # how long to wait for a loop that a node may be blocking
PAUSE_SECONDS = 0.5  # between attempts to connect


class BackgroundTasks:
    """Work that nobody awaits, but that shutdown waits for."""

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


def new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        # uvloop does not support Windows, and psycopg does not support its default loop.
        return asyncio.SelectorEventLoop()
    import uvloop

    return uvloop.new_event_loop()


class LoopThread:
    """An event loop that runs on a thread of its own for the length of a `with` block."""

    def __init__(self) -> None:
        self._loop = new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, name="loop", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(CLOSE_SECONDS)

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return result_of(self.start(work))

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        self._loop.call_soon_threadsafe(function, *arguments)

    @contextlib.contextmanager
    def entered(self, manager: contextlib.AbstractAsyncContextManager[T]) -> Iterator[T]:
        """`async with manager`, on the loop, for the length of a plain `with` block."""
        value = self.run(manager.__aenter__())
        try:
            yield value
        finally:
            with contextlib.suppress(TimeoutError):
                self.start(manager.__aexit__(None, None, None)).result(CLOSE_SECONDS)

    def _run_loop(self) -> None:
        while not self._loop.is_closed():
            # Run again after a node's `sys.exit()`, which then fails only that node's task.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
                if left := asyncio.all_tasks(self._loop):
                    for task in left:
                        task.cancel()
                    self._loop.run_until_complete(asyncio.wait(left, timeout=1))
                self._loop.close()


def result_of(future: Future[T]) -> T:
    """Waits in short steps, since a Ctrl-C that lands on another thread would not end one wait."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(0.1)
    return future.result()


async def keep_trying(connect: Callable[[], Awaitable[None]], seconds: float) -> None:
    """Calls `connect` again for as long as it raises `Unreachable`, up to `seconds`."""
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

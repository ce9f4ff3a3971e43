"""Makes the event loop that an agent runs on."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, Self, TypeVar

T = TypeVar("T")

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

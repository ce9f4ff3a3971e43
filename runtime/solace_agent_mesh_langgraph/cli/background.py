"""An event loop on a thread of its own. The main thread keeps the keyboard, and so Ctrl-C."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from ..event_loop import new_event_loop

T = TypeVar("T")

CLOSE_SECONDS = 5


class Background:
    def __init__(self) -> None:
        self.loop = new_event_loop()  # as in production

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    @contextlib.contextmanager
    def entered(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """Enters on this thread, since importing an agent may need the main one."""
        value = self.loop.run_until_complete(manager.__aenter__())
        threading.Thread(target=self._run, name="loop", daemon=True).start()
        try:
            yield value
        finally:
            with contextlib.suppress(TimeoutError):  # a node can block the loop
                self.start(manager.__aexit__(None, None, None)).result(CLOSE_SECONDS)

    def _run(self) -> None:
        while True:
            with contextlib.suppress(
                SystemExit, KeyboardInterrupt
            ):  # from a node: fails only its task
                self.loop.run_forever()


def result_of(future: Future[T]) -> T:
    """Wakes now and then: a signal that lands on another thread would not end the wait."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(0.1)
    return future.result()

"""An event loop on a thread of its own. The main thread keeps the keyboard, and so Ctrl-C."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from ..concurrency import CLOSE_SECONDS, LoopThread

T = TypeVar("T")


class Background(LoopThread):
    @contextlib.contextmanager
    def entered(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        value = self.loop.run_until_complete(manager.__aenter__())
        self._thread.start()
        try:
            yield value
        finally:
            with contextlib.suppress(TimeoutError):  # a node can block the loop
                self.start(manager.__aexit__(None, None, None)).result(CLOSE_SECONDS)


def result_of(future: Future[T]) -> T:
    """Wakes now and then: a signal that lands on another thread would not end the wait."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(0.1)
    return future.result()

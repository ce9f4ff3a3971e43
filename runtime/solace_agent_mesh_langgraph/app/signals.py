"""The one owner of SIGTERM and SIGINT. How many it takes depends on whose process it is."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
WATCH_SECONDS = 0.1

Handler = Callable[[int, object], object]

_installed: list[tuple[Handler, dict[int, Any]]] = []  # our handlers, and those that they replaced
_forking = threading.local()  # `held`: the signals that are blocked while this thread forks


@contextmanager
def exiting_at_once() -> Iterator[None]:
    """A signal ends the process at once. For a process of our own with nothing to finish yet."""
    with _waking_the_loop(), _handling(STOP_SIGNALS, lambda *_: os._exit(0)):
        yield


@contextmanager
def draining(stop: asyncio.Event, numbers: Iterable[int] = STOP_SIGNALS) -> Iterator[None]:
    """The first signal sets `stop`, and a second one ends the process."""
    loop = asyncio.get_running_loop()
    received: list[int] = []

    def drain(number: int, _: object) -> None:
        if received:
            os._exit(128 + number)
        received.append(number)
        loop.call_soon_threadsafe(stop.set)

    with _handling(numbers, drain):
        yield


def unclaimed() -> list[int]:
    """The signals to take in the user's own program: SIGTERM, unless the program handles it."""
    in_main = threading.current_thread() is threading.main_thread()
    return (
        [signal.SIGTERM] if in_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL else []
    )


async def wait_as_guest(stop: asyncio.Event) -> None:
    """Waits for `stop`, and sets it when uvicorn has had its signal. Installs no handler.

    Uvicorn ends its app only after the last stream has closed, and ours would never close.
    """
    while not stop.is_set():
        server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        if getattr(server, "should_exit", False):
            stop.set()
        await asyncio.sleep(WATCH_SECONDS)


@contextmanager
def _waking_the_loop() -> Iterator[None]:
    """Makes a signal on any thread wake the loop, as the loop does once it has any handler."""
    if sys.platform == "win32":  # whose loop is always woken, and takes no handlers
        yield
        return
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGURG, lambda: None)
    try:
        yield
    finally:
        loop.remove_signal_handler(signal.SIGURG)


@contextmanager
def _handling(numbers: Iterable[int], handler: Handler) -> Iterator[None]:
    """Sets Python's handlers. The loop's own would not run while an import or a node blocks it."""
    previous = {number: signal.signal(number, handler) for number in numbers}
    _installed.append((handler, previous))
    try:
        yield
    finally:
        _installed.remove((handler, previous))
        _restore(handler, previous)


def _restore(handler: Handler, previous: dict[int, Any]) -> None:
    for number, theirs in previous.items():
        if signal.getsignal(number) is handler:
            signal.signal(number, theirs)


def _hold_signals() -> None:
    """Blocks our signals during a fork. Python drops one that comes before `_reset_in_child`."""
    ours = {number for _, previous in _installed for number in previous}
    _forking.held = ours - signal.pthread_sigmask(signal.SIG_BLOCK, ours)


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, vars(_forking).pop("held", ()))


def _reset_in_child() -> None:
    """Removes our handlers from a forked child, or `terminate()` fails and a `Pool` hangs."""
    if _installed:
        signal.set_wakeup_fd(-1)  # or the child's signals would be reported to the parent's loop
    for handler, previous in reversed(_installed):
        _restore(handler, previous)
    _release_signals()


if sys.platform != "win32":
    os.register_at_fork(
        before=_hold_signals, after_in_parent=_release_signals, after_in_child=_reset_in_child
    )

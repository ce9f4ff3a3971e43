"""Runs `dev`'s agent in a child process, and replaces that process after an edit."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from importlib.util import cache_from_source
from multiprocessing.connection import Connection
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from ..errors import SetupError
from ..settings.environment import env_str
from . import workspace
from .screen import Screen, one_line
from .workspace import Setup

STOP_SECONDS = 5


class AgentProcess:
    """The parent's end of the pipe to `sandbox.py`. Raises `SetupError` if no answer comes."""

    def __init__(self, setup: Setup, screen: Screen) -> None:
        self.ended: Future[None] = Future()
        self._screen, self._answers = screen, SimpleQueue[Any]()
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_in_child, args=(setup, theirs))
        self._process.start()
        theirs.close()
        threading.Thread(target=self._listen, daemon=True).start()

    def ask(self, question: str, argument: str = "") -> Any:
        with contextlib.suppress(OSError):
            self._pipe.send((question, argument))
        return self.answer()

    def answer(self) -> Any:
        while not (self.ended.done() and self._answers.empty()):
            with contextlib.suppress(Empty):
                problems, value = self._answers.get(timeout=0.1)
                if problems:
                    raise SetupError(*problems)
                return value
        raise SetupError("The agent's process has ended.")

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(("stop", ""))
        try:
            with contextlib.suppress(TimeoutError):  # a node can block the agent's loop
                self.ended.result(STOP_SECONDS)
        finally:
            self._process.kill()
            self._process.join()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = self._pipe.recv()
                if isinstance(message, str):  # a line of the log
                    self._screen.note(message)
                else:
                    self._answers.put(message)
        self.ended.set_result(None)


class ReloadingAgent:
    def __init__(self, setup: Setup, screen: Screen) -> None:
        self.setup, self._screen = setup, screen
        self._process: AgentProcess | None = None
        self._stamps: workspace.Stamps = {}
        self._saved = workspace.track_writes()  # the files that the chat itself saves

    def current(self) -> AgentProcess:
        """A process that has the files as they are now. Raises `SetupError` if none can start."""
        now = workspace.stamps(self.setup.directory)
        changed = {path for path, _ in now.items() ^ self._stamps.items()} - self._saved
        if self._process:
            with contextlib.suppress(SetupError):  # it has ended
                changed -= self._process.ask("written")
                if not changed:
                    return self._process
        # Remove the bytecode, which Python trusts if an edit keeps the file's size and second.
        for path in changed & self._stamps.keys():
            if path.endswith(".py"):
                with contextlib.suppress(OSError):
                    Path(cache_from_source(path)).unlink()
        return self._start()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.stop()

    def _start(self) -> AgentProcess:
        self._screen.status("Reloading…" if self.setup.name else "Starting…")
        self.stop()
        self._stamps = workspace.stamps(self.setup.directory)
        process = self._process = AgentProcess(self.setup, self._screen)
        try:
            name, description = process.answer()
        except BaseException:
            self.stop()
            raise
        if self.setup.name:
            self._screen.note("Reloaded.")
        elif sys.stdin.isatty():
            self._screen.note(f"{name}: {one_line(description)}", bold=True)
        self.setup.name = name
        return process


@contextlib.contextmanager
def temporary_state() -> Iterator[Path]:
    """A folder for the chat's database. A container with a read-only root uses its volume."""
    _on_signals({"SIGTERM", "SIGHUP"}, lambda number, _: sys.exit(128 + number))  # to clean up
    for parent in (None, env_str("AGENT_STATE_DIR")):
        try:
            folder = tempfile.TemporaryDirectory(
                prefix="sam-langgraph-", dir=parent, ignore_cleanup_errors=True
            )
        except OSError:
            continue
        with folder as name:
            yield Path(name).resolve()
        return
    raise SetupError("There is no temporary folder for the chat. Set TMPDIR to a writable one.")


def _on_signals(names: set[str], handler: Callable[[int, object], None]) -> None:
    for number in signal.Signals:  # Windows lacks some
        if number.name in names:
            signal.signal(number, handler)


def _in_child(setup: Setup, pipe: Connection) -> None:
    _on_signals({"SIGINT", "SIGHUP"}, lambda *_: None)  # a terminal's signals are for the chat
    # Undoes what multiprocessing has changed, so that `breakpoint()` and a `Pool` work as usual.
    multiprocessing.set_start_method(None, force=True)
    if os.isatty(0):
        sys.stdin = os.fdopen(0, closefd=False)
    else:
        os.dup2(sys.stdin.fileno(), 0)  # piped messages are not the agent's to read
    os.dup2(2, 1)  # what the agent prints is no part of its answers
    sys.stdout = sys.stderr
    from .sandbox import Sandbox

    Sandbox(setup, pipe).run()

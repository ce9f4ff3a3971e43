"""Runs the user's code at start-up, and reports its errors in the user's terms."""

import asyncio
import contextvars
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from ..errors import SetupError

T = TypeVar("T")


async def off_loop(function: Callable[[], T]) -> T:
    """Calls `function` where no event loop is running, as in a plain script."""
    future: Future[T] = Future()

    def call() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            with asyncio.Runner():  # an idle loop, for code that asks for the current one
                result = function()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    # A daemon, so that an import that hangs cannot hold up the exit.
    threading.Thread(target=contextvars.copy_context().run, args=[call], daemon=True).start()
    return await asyncio.wrap_future(future)


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turns an error into a `SetupError` that holds the user's part of the traceback."""
    try:
        yield
    except SetupError:
        raise
    except (Exception, SystemExit) as error:
        report = traceback.TracebackException.from_exception(error)
        _keep_user_frames(report)
        text = f"{action} failed:\n{''.join(report.format()).rstrip()}"
        if isinstance(error, ModuleNotFoundError):
            text += "\nInstall its package (requirements.txt), or copy the file beside the agent."
        raise SetupError(text) from None


def _keep_user_frames(report: traceback.TracebackException) -> None:
    installed = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    others = [*map(Path, installed), Path(__file__).parents[1]]
    report.stack[:] = [
        frame
        for frame in report.stack
        if not frame.filename.startswith("<frozen ")
        and not any(map(Path(frame.filename).is_relative_to, others))
    ]
    for linked in (report.__cause__, report.__context__, *(report.exceptions or ())):
        if linked:
            _keep_user_frames(linked)

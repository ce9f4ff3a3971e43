"""Runs the user's code at start-up, and reports its errors in the user's terms."""

import asyncio
import inspect
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ..errors import SetupError

T = TypeVar("T")


async def off_loop(function: Callable[[], T]) -> T:
    """Calls `function` as a plain script would: on this thread, with no event loop running.

    Libraries call `signal.signal` or `asyncio.run` when imported, and need both.
    """
    loop = asyncio.get_running_loop()
    result: asyncio.Future[T] = loop.create_future()

    def call() -> None:
        asyncio._set_running_loop(None)
        try:
            with asyncio.Runner():  # an idle loop, for code that asks for the current one
                result.set_result(function())
        except Exception as error:
            result.set_exception(error)
        finally:
            asyncio._set_running_loop(loop)

    # As a callback, since another loop's tasks cannot run inside one of ours.
    calling = loop.call_soon(call)
    try:
        return await result
    finally:
        calling.cancel()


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


async def awaited(result: Any) -> Any:
    """The result of a user's function, which may be sync or async."""
    return await result if inspect.isawaitable(result) else result

"""Reads a request's body, within a limit on its size, its time and the memory of all bodies."""

import asyncio
from contextlib import AsyncExitStack

from starlette.requests import Request

from ..engine.admission import SMALL_BYTES, Admission

# A client may be silent for this long, and must otherwise keep up this rate.
SILENT_SECONDS = 20
SLOWEST_BYTES_PER_SECOND = 10_000


class BodyTooLarge(Exception):
    pass


class BodyTooSlow(Exception):
    def __init__(self) -> None:
        super().__init__(
            f"The request's body paused for {SILENT_SECONDS} seconds, or came at less than "
            f"{SLOWEST_BYTES_PER_SECOND:,} bytes a second."
        )


async def read_body(request: Request, max_bytes: int, admission: Admission) -> bytes:
    """Raises `BodyTooLarge`, `BodyTooSlow` or `Busy`."""
    expected = int(request.headers.get("content-length", max_bytes))
    if expected > max_bytes:
        raise BodyTooLarge
    clock, chunks, size = asyncio.get_running_loop().time, [], 0
    async with AsyncExitStack() as counted:
        try:
            async with asyncio.timeout_at(due := clock() + SILENT_SECONDS) as deadline:
                async for chunk in request.stream():
                    chunks.append(chunk)
                    size += len(chunk)
                    if size > max_bytes:
                        raise BodyTooLarge
                    if size - len(chunk) <= SMALL_BYTES < size:
                        deadline.reschedule(None)
                        await counted.enter_async_context(admission.arriving(expected))
                        due = clock() + SILENT_SECONDS
                    earned = len(chunk) / SLOWEST_BYTES_PER_SECOND
                    deadline.reschedule(due := min(due + earned, clock() + SILENT_SECONDS))
        except TimeoutError:
            raise BodyTooSlow from None
    return b"".join(chunks)

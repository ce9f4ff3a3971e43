"""Reads a request's body, within a limit on its size, its time and the memory of all bodies."""

import asyncio
from contextlib import ExitStack

from starlette.requests import Request

from ..engine.admission import SMALL_BYTES, MemoryBudget
from ..engine.service import OUT_OF_MEMORY, Busy

# A client may be silent for this long, and must otherwise keep up this rate.
SILENT_SECONDS = 20
SLOWEST_BYTES_PER_SECOND = 10_000
ROOM_SECONDS = 10  # how long a large body waits, unread, for memory


class BodyTooLarge(Exception):
    pass


class BodyTooSlow(Exception):
    def __init__(self) -> None:
        super().__init__(
            f"The request's body paused for {SILENT_SECONDS} seconds, or came at less than "
            f"{SLOWEST_BYTES_PER_SECOND:,} bytes a second."
        )


async def read_body(request: Request, max_bytes: int, memory: MemoryBudget) -> bytes:
    """Raises `BodyTooLarge`, `BodyTooSlow` or `Busy`."""
    expected = int(request.headers.get("content-length", max_bytes))
    if expected > max_bytes:
        raise BodyTooLarge
    clock, chunks, size = asyncio.get_running_loop().time, [], 0
    with ExitStack() as counted:
        try:
            async with asyncio.timeout_at(due := clock() + SILENT_SECONDS) as deadline:
                async for chunk in request.stream():
                    chunks.append(chunk)
                    size += len(chunk)
                    if size > max_bytes:
                        raise BodyTooLarge
                    if size - len(chunk) <= SMALL_BYTES < size:
                        deadline.reschedule(None)
                        await _wait_for_room(memory, expected)
                        counted.enter_context(memory.arriving(expected))
                        due = clock() + SILENT_SECONDS
                    earned = len(chunk) / SLOWEST_BYTES_PER_SECOND
                    deadline.reschedule(due := min(due + earned, clock() + SILENT_SECONDS))
        except TimeoutError:
            raise BodyTooSlow from None
    return b"".join(chunks)


async def _wait_for_room(memory: MemoryBudget, size: int) -> None:
    try:
        async with asyncio.timeout(ROOM_SECONDS):
            await memory.wait_for_room(size)
    except TimeoutError:
        raise Busy(OUT_OF_MEMORY) from None

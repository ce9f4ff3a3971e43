"""Bounds the time and memory that slow clients can take.

`read_body` limits a request's body. `Stalls` closes connections that never finish a request's
head or do not read their reply, since uvicorn times only the silence between two requests.
"""

import asyncio
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request

from ..engine.admission import SMALL_BYTES, Admission

# A client may be silent for this long, and must otherwise keep up this rate.
SILENT_SECONDS = 20
SLOWEST_BYTES_PER_SECOND = 10_000

MAX_STALLED = 1000
SETTLE_SECONDS = 2  # a burst of healthy connections is through by then
BEHIND_SECONDS = 5  # TCP shows a steady reader's progress in steps, some seconds apart
STEADY_BUDGETS = 4  # replies that are being read may hold this many times the budget
STREAM_BYTES = 128_000  # a stream waits before it holds more, so closing it would free little
WRITTEN = "sam.written"  # in a request's scope: the bytes of its reply that uvicorn has been given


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
                        # A large body waits for memory, and that wait is not the client's fault.
                        deadline.reschedule(None)
                        await counted.enter_async_context(admission.arriving(expected))
                        due = clock() + SILENT_SECONDS
                    earned = len(chunk) / SLOWEST_BYTES_PER_SECOND
                    deadline.reschedule(due := min(due + earned, clock() + SILENT_SECONDS))
        except TimeoutError:
            raise BodyTooSlow from None
    return b"".join(chunks)


@dataclass
class _Wait:
    """A wait for a client to finish the head of one request, or to read its reply."""

    request: int  # which of the connection's requests it is at
    since: float
    kept_up_until: float  # each byte that the client takes moves this on, but never past now
    taken: int
    unsent: int
    progress: int = 0  # bytes taken since the wait began


class Stalls:
    def __init__(self, max_unsent_bytes: int) -> None:
        self._max_unsent_bytes = max_unsent_bytes
        self._waits: dict[Any, _Wait] = {}

    def check(self, connections: Iterable[Any]) -> None:
        """`connections` are uvicorn's protocol objects. The slowest are closed first."""
        now = time.monotonic()
        waits = self._waits = {each: w for each in connections if (w := self._wait(each, now))}
        count, unsent = len(waits), sum(wait.unsent for wait in waits.values())

        def speed(connection: Any) -> tuple[float, float]:
            wait = waits[connection]
            return wait.progress / (now - wait.since or 1), wait.since

        for connection in sorted(waits, key=speed):
            held, behind = waits[connection].unsent, now - waits[connection].kept_up_until
            is_slow = speed(connection)[0] < SLOWEST_BYTES_PER_SECOND
            budgets = 1 if is_slow and behind > BEHIND_SECONDS else STEADY_BUDGETS
            too_much = held > STREAM_BYTES and unsent > max(budgets * self._max_unsent_bytes, held)
            too_many = count > MAX_STALLED and is_slow and behind > SETTLE_SECONDS
            if behind > SILENT_SECONDS or too_many or too_much:
                connection.transport.abort()
                count, unsent = count - 1, unsent - held

    def _wait(self, connection: Any, now: float) -> _Wait | None:
        cycle, unsent = connection.cycle, connection.transport.get_write_buffer_size()
        is_answering = cycle is not None and not cycle.response_complete
        if not unsent and (is_answering or connection.timeout_keep_alive_task):
            return None
        # A stream refills its buffer, so the buffer's size alone does not show progress.
        taken = (cycle.scope.get(WRITTEN, 0) if cycle else 0) - unsent
        wait = self._waits.get(connection)
        if wait is None or wait.request != id(cycle):
            return _Wait(id(cycle), now, now, taken, unsent)
        step = max(taken - wait.taken, 0)
        wait.kept_up_until = min(wait.kept_up_until + step / SLOWEST_BYTES_PER_SECOND, now)
        wait.progress, wait.taken, wait.unsent = wait.progress + step, taken, unsent
        return wait

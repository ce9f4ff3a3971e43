"""Closes connections that never finish a request's head, or do not read their reply.

Uvicorn itself times only the silence between a reply and the next request.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .body import SILENT_SECONDS, SLOWEST_BYTES_PER_SECOND

MAX_STALLED = 1000
SETTLE_SECONDS = 2  # a burst of healthy connections is through by then


@dataclass
class _Stall:
    since: float
    request: int  # which of the connection's requests it is at
    unsent: int


class Stalls:
    def __init__(self, max_unsent_bytes: int) -> None:
        self._max_unsent_bytes = max_unsent_bytes
        self._stalls: dict[Any, _Stall] = {}

    def check(self, connections: Iterable[Any]) -> None:
        """`connections` are uvicorn's protocol objects. The longest stalled are closed first."""
        now = time.monotonic()
        stalls = {each: stall for each in connections if (stall := self._stall(each, now))}
        self._stalls, count = stalls, len(stalls)
        unsent = sum(each.transport.get_write_buffer_size() for each in stalls)
        for connection, stall in sorted(stalls.items(), key=lambda item: item[1].since):
            age, held = now - stall.since, connection.transport.get_write_buffer_size()
            too_many = count > MAX_STALLED and age > SETTLE_SECONDS
            too_much = held and unsent > max(self._max_unsent_bytes, held)
            if age > SILENT_SECONDS or too_many or too_much:
                connection.transport.abort()
                count, unsent = count - 1, unsent - held

    def _stall(self, connection: Any, now: float) -> _Stall | None:
        cycle, unsent = connection.cycle, connection.transport.get_write_buffer_size()
        is_answering = cycle is not None and not cycle.response_complete
        if not unsent and (is_answering or connection.timeout_keep_alive_task):
            return None
        request, earlier = id(cycle), self._stalls.get(connection)
        least_read = SILENT_SECONDS * SLOWEST_BYTES_PER_SECOND
        if earlier and earlier.request == request and 0 <= earlier.unsent - unsent < least_read:
            return earlier
        return _Stall(now, request, unsent)

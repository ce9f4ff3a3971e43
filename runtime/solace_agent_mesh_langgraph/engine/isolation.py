"""Runs a turn's last attempt alone, so that only a request that kills its process fails for it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class Isolation:
    """Turns are known by their ids. Once one has asked to run alone, no other starts before it."""

    def __init__(self) -> None:
        self._running = 0
        self._alone: list[str] = []  # the first is running, or waits for the others to finish
        self._waiting_for_peers: list[int] = []  # the call depths of such turns
        self._changed = asyncio.Event()

    def admits(self, turn_id: str, call_depth: int) -> bool:
        if not self._alone or (self._alone[0] == turn_id and not self._running):
            return True
        # A running turn may be waiting for this very request, and would wait for ever.
        return any(depth < call_depth for depth in self._waiting_for_peers)

    async def changed(self) -> None:
        await self._changed.wait()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            self._notify()

    @contextmanager
    def alone(self, turn_id: str) -> Iterator[None]:
        self._alone.append(turn_id)
        try:
            yield
        finally:
            self._alone.remove(turn_id)
            self._notify()

    @contextmanager
    def waiting_for_peer(self, call_depth: int) -> Iterator[None]:
        self._waiting_for_peers.append(call_depth)
        self._notify()
        try:
            yield
        finally:
            self._waiting_for_peers.remove(call_depth)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

"""One request on its way through this replica."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

from ..tasks import Outcome, Request
from .caller import Caller
from .events import Delta, Event
from .slots import Slots

active_run: ContextVar["Run"] = ContextVar("active_run")


class Stopped(Exception):
    """The run was told to stop; `Run.stop_reason` says why."""


class Run:
    finished: asyncio.Task[None]  # done once the outcome is delivered, or the turn handed back

    def __init__(
        self, request: Request, caller: Caller, slots: Slots, services: Mapping[str, Any]
    ) -> None:
        self.request = request
        self.caller = caller
        self.services = services  # what the runtime offers to code inside the graph
        self.outcome: Outcome | None = None  # stays None if the turn is handed back
        self.repeated = False  # whether the outcome came from storage
        self.attempt = 0
        self.stop_reason: str | None = None  # canceled, timeout, shutdown or lost
        self.received_at = time.monotonic()
        self.first_token_at: float | None = None
        self._slots = slots
        self._has_slot = False
        self._in_turn = False
        self._parked = 0
        self._scope: asyncio.Timeout | None = None

    def emit(self, event: Event) -> None:
        if not self._in_turn:  # a node in a worker thread can outlive its turn
            return
        if self.first_token_at is None and isinstance(event, Delta):
            self.first_token_at = time.monotonic()
        self.caller.emit(event)

    def stop(self, reason: str) -> None:
        if self.stop_reason is None:
            self.stop_reason = reason
            if self._scope:
                self._scope.reschedule(0)

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Only inside this can `stop` break in, so storing and replying are never cut short."""
        if self.stop_reason:
            raise Stopped
        try:
            async with asyncio.timeout(None) as self._scope:
                yield
        except TimeoutError:
            if self._scope and self._scope.expired():
                raise Stopped from None
            raise
        finally:
            self._scope = None

    async def take_slot(self) -> None:
        if self._has_slot:
            return
        await self._slots.take()
        if self._has_slot or self._parked:
            self._slots.give_back()
        else:
            self._has_slot = True

    def give_slot_back(self) -> None:
        if self._has_slot:
            self._has_slot = False
            self._slots.give_back()

    def begin_turn(self, attempt: int) -> None:
        self.attempt, self._in_turn = attempt, True

    def end_turn(self) -> None:
        self._in_turn = False

    @asynccontextmanager
    async def parked(self) -> AsyncIterator[None]:
        """Lends the slot while the graph waits for a peer, which may call back."""
        self._parked += 1
        self.give_slot_back()
        try:
            with self._slots.lending():
                yield
        finally:
            self._parked -= 1
        if not self._parked:
            await self.take_slot()
            if not self._in_turn:
                self.give_slot_back()

"""One request on its way through this replica."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Literal

from ..tasks import Outcome, Request, TurnRecord
from .channel import ReplyChannel
from .events import Delta, Event
from .isolation import Isolation
from .slots import Slots

StopReason = Literal["canceled", "timeout", "shutdown", "lost"]  # lost: to another replica

active_turn: ContextVar["ActiveTurn"] = ContextVar("active_turn")


class Stopped(Exception):
    """The turn was told to stop; `ActiveTurn.stop_reason` says why."""


class ActiveTurn:
    finished: asyncio.Task[None]  # done once the outcome is delivered, or left to another replica

    def __init__(
        self, request: Request, channel: ReplyChannel, slots: Slots, isolation: Isolation
    ) -> None:
        self.request = request
        self.channel = channel
        self.duplicates: list[ReplyChannel] = []  # of later deliveries of the same message
        self.outcome: Outcome | None = None  # stays None if the turn is left to another replica
        self.repeated = False  # whether the outcome came from storage
        self.repeats_reply = True  # whether such an outcome is sent again
        self.attempt = 0
        self.executing = False
        self.stop_reason: StopReason | None = None
        self.received_at = time.monotonic()
        self.first_token_at: float | None = None
        self._slots, self._isolation = slots, isolation
        self._has_slot = False
        self._peers_awaited = 0
        self._scope: asyncio.Timeout | None = None

    @property
    def record(self) -> TurnRecord:
        return TurnRecord(self.request, self.outcome, self.attempt)

    @property
    def goes_on_elsewhere(self) -> bool:
        """Whether it has stopped here only, and another replica will finish it."""
        reason = self.stop_reason
        return reason == "lost" or (reason == "shutdown" and self.channel.resumable)

    def emit(self, event: Event) -> None:
        if not self.executing:  # a node in a worker thread can outlive its turn
            return
        if self.first_token_at is None and isinstance(event, Delta):
            self.first_token_at = time.monotonic()
        self.channel.emit(event)

    def stop(self, reason: StopReason) -> None:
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
        if self._has_slot or self._peers_awaited:
            self._slots.give_back()
        else:
            self._has_slot = True

    def give_slot_back(self) -> None:
        if self._has_slot:
            self._has_slot = False
            self._slots.give_back()

    @asynccontextmanager
    async def waiting_for_peer(self) -> AsyncIterator[None]:
        """Lends the slot meanwhile, since the peer may call this agent back."""
        self._peers_awaited += 1
        self.give_slot_back()
        try:
            with self._slots.lending(), self._isolation.waiting_for_peer(self.channel.call_depth):
                yield
        finally:
            self._peers_awaited -= 1
        if not self._peers_awaited:
            await self.take_slot()
            if not self.executing:
                self.give_slot_back()

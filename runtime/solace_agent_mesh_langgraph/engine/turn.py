"""One request on its way through this replica."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Literal, Protocol

from ..storage.contract import Lease
from ..tasks import Outcome, Request, State, Steps, TurnRecord, Usage
from .admission import SMALL_BYTES, Isolation, MemoryBudget, Slots, size_of
from .channel import Delta, Event, ReplyChannel

# Shuts out what is left of a graph whose turn was stopped or failed.
#
# Python cannot stop a thread, and a node can ignore being cancelled, so that code runs on.


active_fence: ContextVar["Fence"] = ContextVar("active_fence")


class TaskStopped(RuntimeError):
    """An ordinary error, so that a worker thread which all tasks share survives it."""


class Fence:
    """For one attempt. It stays open if the graph completes or pauses, for background work."""

    def __init__(self) -> None:
        # From then on no step starts.
        self.stopped: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # From then on nothing is stored. Between the two, a cancelled node can clean up.
        self.is_closed = False

    def check_step(self) -> None:
        if self.stopped.done():
            raise TaskStopped("The task has stopped, so its graph cannot go on.")


def check_write() -> None:
    if (fence := active_fence.get(None)) and fence.is_closed:
        raise TaskStopped("The task has stopped, so it cannot write to the store.")


# "lost" is to another replica, and "given back" to the queue.
StopReason = Literal["canceled", "timeout", "shutdown", "lost", "given back"]

active_turn: ContextVar["ActiveTurn"] = ContextVar("active_turn")


class Stopped(Exception):
    """The turn was told to stop; `ActiveTurn.stop_reason` says why."""


class ActiveTurn:
    finished: asyncio.Task[None]  # done once the outcome is delivered, or left to another replica

    def __init__(
        self,
        request: Request,
        channel: ReplyChannel,
        slots: Slots,
        memory: MemoryBudget,
        isolation: Isolation,
    ) -> None:
        self.request = request
        self.channel = channel
        self.user_id, self.call_depth = request.user_id, channel.call_depth
        self.size = size_of(request)
        self.duplicates: list[ReplyChannel] = []  # of later deliveries of the same message
        self.outcome: Outcome | None = None  # stays None if the turn is left to another replica
        self.ending: Outcome | None = None  # the outcome, from just before it is stored
        self.was_told = False  # whether its caller got that outcome while the database was away
        # Resolves if its time runs out while the database is away, and its caller cannot be told.
        self.overdue: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.repeated = False  # whether the outcome came from storage
        self.repeats_reply = True  # whether such an outcome is sent again
        self.is_arriving = False  # whether it waits for earlier messages of its conversation
        self.may_have_run = False  # whether it comes from storage, or from a queue once more
        self.attempt = 0
        self.executing = False
        self.stop_reason: StopReason | None = None
        self.on_first_run: Callable[[Request], None] | None = None
        self.before_waiting_for_memory: Callable[[], None] | None = None
        self.received_at = time.monotonic()
        self.began_at: float | None = None
        self.first_token_at: float | None = None
        self._slots, self._memory, self._isolation = slots, memory, isolation
        self._loaded = 0  # bytes of its history, and of files that the request only refers to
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

    @property
    def waits_for_peer(self) -> bool:
        return self._peers_awaited > 0

    def emit(self, event: Event) -> None:
        if not self.executing or self.was_told:  # a node in a worker thread can outlive its turn
            return
        if self.first_token_at is None and isinstance(event, Delta):
            self.first_token_at = time.monotonic()
        self.channel.emit(event)

    def end_with(self, outcome: Outcome) -> Outcome:
        """Gives the outcome to store: this one, unless the caller has been told another."""
        if not (self.was_told and self.ending):
            self.ending = outcome
        return self.ending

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

    async def take_room(self) -> None:
        """Waits for its user's limit, for memory and for a slot.

        The slot comes last, so that whoever has one can run and will give it back.
        """
        await self._slots.take_for_user(self)
        if (size := self.size + self._loaded) > SMALL_BYTES:
            await self._memory.running.take(self, size)
        await self._take_slot()

    def give_room_back(self) -> None:
        self._loaded = 0
        self._slots.give_back(self)
        self._memory.running.give_back(self)

    async def make_room_for(self, size: int) -> None:
        """Waits until the running turn may load this many more bytes."""
        self._loaded += size
        if size and self.executing and (total := self.size + self._loaded) > SMALL_BYTES:
            # Turns that kept one part while they waited for more could block each other.
            self._memory.running.give_back(self)
            if not self._memory.running.try_take(self, total):
                if self.before_waiting_for_memory:
                    self.before_waiting_for_memory()
                self._slots.running.give_back(self)
                await self.take_room()
                if not self.executing:
                    self.give_room_back()

    @asynccontextmanager
    async def waiting_for_peer(self) -> AsyncIterator[None]:
        """Lends the slot meanwhile, since the peer may call this agent back."""
        self._peers_awaited += 1
        try:
            self._memory.running.serve()
            self._memory.update()
            self._isolation.notify()
            with self._slots.lending(self):
                yield
        finally:
            self._peers_awaited -= 1
        if not self._peers_awaited:
            await self._take_slot()
            if not self.executing:
                self.give_room_back()

    async def _take_slot(self) -> None:
        await self._slots.running.take(self, first=self.executing)
        if self._peers_awaited:
            self._slots.running.give_back(self)


# What the engine needs from whatever runs the graph. `graph/` provides it.


class Execution(Protocol):
    """One attempt at one turn."""

    steps: Steps  # known after `stop`

    @property
    def usage(self) -> dict[str, Usage]: ...

    async def run(self) -> Outcome:
        """Begins, answers or resumes, as the thread's last checkpoint demands."""

    def stop(self) -> None:
        """Sends the text that is still held back, and refuses the graph's later writes."""

    async def abandon(self, state: State) -> None:
        """Drops the steps and questions still open, so that the next turn starts afresh."""

    def stream_rest(self, text: str) -> None:
        """Streams the part of the final text that the caller has not seen."""


class Executor(Protocol):
    def execution(self, turn: ActiveTurn, lease: Lease) -> Execution: ...

    async def delete_thread(self, thread: str) -> None:
        """Deletes a thread from the graph's own checkpointer, which storage cannot reach."""

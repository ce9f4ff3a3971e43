"""One request on its way through this replica. Only this file changes its phase.

    ARRIVING -> WAITING <-> RUNNING -> REPLYING -> ENDED

A turn that is refused, or that storage has an outcome for, goes straight to REPLYING. A turn
that is left to another replica ends with no outcome, and sends no reply.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from enum import Enum, auto
from typing import Literal

from ..errors import TaskError
from ..tasks import Outcome, Request, TurnRecord
from . import outcomes
from .admission import Ticket
from .channel import Delta, Event, ReplyChannel

log = logging.getLogger(__name__)

# "lost" is to another replica, and "given back" to the queue.
StopReason = Literal["canceled", "timeout", "shutdown", "lost", "given back"]

active_turn: ContextVar["ActiveTurn"] = ContextVar("active_turn")
active_fence: ContextVar["Fence"] = ContextVar("active_fence")


class Phase(Enum):
    ARRIVING = auto()  # behind its conversation's earlier messages, with no thread yet
    WAITING = auto()  # for its thread, for room and for the lease
    RUNNING = auto()  # it has the lease
    REPLYING = auto()  # it has its outcome, which is on the way to the caller
    ENDED = auto()


class Stopped(Exception):
    """The turn was told to stop; `ActiveTurn.stop_reason` says why."""


class ActiveTurn:
    finished: asyncio.Task[None]  # done once the turn has ended

    def __init__(self, request: Request, channel: ReplyChannel, ticket: Ticket) -> None:
        self.request, self.channel, self.ticket = request, channel, ticket
        self.duplicates: list[ReplyChannel] = []  # of later deliveries of the same message
        self.attempt = 0
        self.may_have_run = False  # whether it comes from storage, or from a queue once more
        self.outcome: Outcome | None = None  # stays None if the turn is left to another replica
        self.repeated = False  # whether the outcome came from storage
        self.outage = Outage()
        self.received_at = time.monotonic()
        self.began_at: float | None = None
        self.first_token_at: float | None = None
        self.on_first_run: Callable[[Request], None] | None = None
        self._phase = Phase.ARRIVING
        self._stop_reason: StopReason | None = None
        self._interruptible: asyncio.Timeout | None = None

    @property
    def phase(self) -> Phase:
        return self._phase

    @property
    def is_running(self) -> bool:
        return self._phase is Phase.RUNNING

    @property
    def record(self) -> TurnRecord:
        return TurnRecord(self.request, self.outcome, self.attempt)

    # From phase to phase.

    def arrive(self) -> None:
        """The conversation's earlier messages have their threads, so this turn is next."""
        self._move_to(Phase.WAITING)

    @contextmanager
    def running(self, leased: TurnRecord) -> Iterator[None]:
        """Surrounds one attempt. The turn then waits again, until it is concluded."""
        self.request, self.attempt = leased.request, leased.attempts
        self.began_at = time.monotonic()
        self._move_to(Phase.RUNNING)
        try:
            yield
        finally:
            if self.is_running:
                self._move_to(Phase.WAITING)

    def conclude(self, outcome: Outcome | None, *, repeated: bool = False) -> None:
        """Takes the outcome for `reply` to send. This neither stores nor sends it."""
        self.outcome, self.repeated = outcome, repeated
        self._move_to(Phase.REPLYING)
        self.ticket.begin_reply()

    async def reply(self, *, if_repeated: bool) -> None:
        """Sends the outcome, or waits for the early reply that has gone in its place."""
        if self.outage.reply:
            await self.outage.reply
        elif self.outcome and (if_repeated or not self.repeated):
            await self._deliver(self.outcome)

    def end(self) -> None:
        self._move_to(Phase.ENDED)
        self.ticket.close()

    def _move_to(self, phase: Phase) -> None:
        self._phase, self.ticket.is_running = phase, phase is Phase.RUNNING

    # Stopping, which can be asked for in any phase.

    @property
    def stop_reason(self) -> StopReason | None:
        return self._stop_reason

    @property
    def goes_on_elsewhere(self) -> bool:
        """Whether it has stopped here only, and another replica will finish it."""
        reason = self._stop_reason
        return reason == "lost" or (reason == "shutdown" and self.channel.resumable)

    def stop(self, reason: StopReason) -> None:
        """Has `interruptible` raise `Stopped`, now or later. The first reason stands."""
        if self._stop_reason is None:
            self._stop_reason = reason
            if reason == "given back":  # it has done nothing yet, so any wait may be cut short
                self.finished.cancel()
            elif self._interruptible:
                self._interruptible.reschedule(0)

    def carry_on(self) -> None:
        """Forgets a stop that has been dealt with, so that the turn can wait for a lease again."""
        self._stop_reason = None

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Only inside this can `stop` break in, so storing and replying are never cut short."""
        if self._stop_reason:
            raise Stopped
        try:
            async with asyncio.timeout(None) as self._interruptible:
                yield
        except TimeoutError:
            if self._interruptible and self._interruptible.expired():
                raise Stopped from None
            raise
        finally:
            self._interruptible = None

    # What the caller hears.

    def emit(self, event: Event) -> None:
        if not self.is_running or self.outage.reply:  # a node in a thread can outlive its turn
            return
        if self.first_token_at is None and isinstance(event, Delta):
            self.first_token_at = time.monotonic()
        self.channel.emit(event)

    def to_store(self, outcome: Outcome) -> Outcome:
        """Notes and gives the outcome to store. An outcome that was sent early takes its place."""
        if not (self.outage.reply and self.outage.unstored):
            self.outage.unstored = outcome
        return self.outage.unstored

    def reply_early(self, outcome: Outcome) -> None:
        """Delivers an outcome that cannot be stored yet. The turn stays until it has been."""
        self.outage.unstored = outcome
        self.outage.reply = asyncio.create_task(self._deliver(outcome))
        self.stop("timeout")

    async def _deliver(self, outcome: Outcome) -> None:
        """If the outcome cannot be sent, the caller is told so. It stays stored as it is."""
        try:
            return await self.channel.deliver(outcome, repeated=self.repeated)
        except TaskError as error:
            notice = outcomes.failed(str(error))
        except Exception:
            log.exception("Could not send a reply")
            notice = outcomes.failed("It could not send its answer; its log has the details.")
        try:
            await self.channel.deliver(replace(notice, ended_at=outcome.ended_at), repeated=False)
        except Exception:
            log.exception("Could not tell the caller that the reply failed")


class Outage:
    """What keeps a turn's caller from waiting without end while the database is away."""

    def __init__(self) -> None:
        self.unstored: Outcome | None = None  # the outcome that is on its way into storage
        self.reply: asyncio.Task[None] | None = None  # which sends that outcome ahead
        # Resolves if the turn's time runs out, and its caller can be told no outcome.
        self.overdue: asyncio.Future[None] = asyncio.get_running_loop().create_future()


class TaskStopped(RuntimeError):
    """An ordinary error, so that a worker thread which all tasks share survives it."""


class Fence:
    """Shuts out what is left of an attempt that was stopped or failed.

    Python cannot stop a thread, and a node can ignore being cancelled, so such code runs on. The
    fence stays open if the graph completes or pauses, for work in the background.
    """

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

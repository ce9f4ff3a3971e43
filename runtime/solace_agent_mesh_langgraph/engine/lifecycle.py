"""Puts one agent's engine together, starts and drains it, and tells how it stands."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from ..concurrency import BackgroundTasks
from ..settings.serving import EngineSettings
from ..storage.contract import PushConfigs, TaskStorage
from ..tasks import Request
from . import outcomes
from .admission import Admission, MemoryBudget
from .cancellation import Cancellation
from .channel import ReplyChannel
from .scheduler import Observer, Scheduler
from .service import TaskService
from .subscriptions import Relay, Subscriptions
from .turn import ActiveTurn
from .worker import Executor, Worker

CHECK_SECONDS = 0.25
PATIENCE_SECONDS = 1  # a connection that has merely dropped is back by then


class Engine:
    """A transport asks `admission` how much to take in, and hands what it takes to `service`."""

    def __init__(
        self,
        storage: TaskStorage,
        executor: Executor,
        settings: EngineSettings,
        memory: MemoryBudget | None = None,
    ) -> None:
        """The agents of one process share their `memory`."""
        self.settings, self.admission = settings, Admission(settings, memory)
        self.durable, self.shared = storage.durable, storage.shared
        self.subscriptions = Subscriptions()
        self.push: PushConfigs = storage
        self.refusals: Counter[outcomes.RefusalReason] = Counter()  # transports add their own
        self.on_database_check: Callable[[bool], None] = lambda is_away: None
        self._storage, self._background = storage, BackgroundTasks()
        self._scheduler = Scheduler(storage, Worker(executor, settings), self.admission)
        self._cancellation = Cancellation(self._scheduler, storage)
        mailbox = storage.mailbox
        self._relay = Relay(mailbox, self.subscriptions, self._scheduler) if mailbox else None
        if not self._relay:
            self.add_observer(self._noting_change)
        self.service = TaskService(
            storage,
            executor,
            self.admission,
            self._scheduler,
            self._cancellation,
            self.subscriptions,
            self._relay,
            self._background,
        )

    @property
    def ready(self) -> bool:
        return self._storage.ready and not self.standby

    @property
    def standby(self) -> bool:
        """Whether another copy of the agent is working, so that this one must start nothing."""
        return self._scheduler.standby

    @standby.setter
    def standby(self, standby: bool) -> None:
        self._scheduler.standby = standby

    @property
    def draining(self) -> bool:
        return self._scheduler.draining

    @property
    def is_busy(self) -> bool:
        """Whether a drain has anything to wait for."""
        has_turns = any(turn.stop_reason != "shutdown" for turn in self._scheduler)
        return has_turns or self.admission.accepting > 0

    @property
    def waiting_count(self) -> int:
        """The turns that have been taken here and have not begun."""
        return sum(not (turn.attempt or turn.outcome) for turn in self._scheduler)

    @property
    def secret(self) -> bytes:
        """Random, and the same on all replicas that share their tasks."""
        return self._storage.secret

    def add_observer(self, observer: Observer) -> None:
        self._scheduler.observers.append(observer)

    def add_origin(self, origin: str, channel_to: Callable[[Request], ReplyChannel]) -> None:
        """Says how to reach the caller of a request that is known only from storage."""
        self._scheduler.channels[origin] = channel_to

    def routines(self) -> Iterator[Coroutine[Any, Any, None]]:
        """The work that has to run for as long as the agent does."""
        yield self._scheduler.sweep()
        yield self._cancellation.follow_orders()
        if self.shared:
            yield self._watch_database()

    def stop_accepting(self) -> None:
        self._scheduler.draining = True

    async def drain(self, grace: float, is_busy: Callable[[], bool] | None = None) -> None:
        """`is_busy` stands for the property, where more than this engine has to finish."""
        await self._scheduler.drain(grace, is_busy or (lambda: self.is_busy))
        await self._background.close(0)
        if self._relay:
            self._relay.close()

    @contextmanager
    def _noting_change(self, turn: ActiveTurn) -> Iterator[None]:
        """Wakes the conversation's subscribers, since an answer can end another of its tasks."""
        yield
        self.subscriptions.note_change(turn.request.conversation)

    async def _watch_database(self) -> NoReturn:
        """Keeps callers from waiting without end while the database is away, locked or full."""
        ready_at = time.monotonic()
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            if self._storage.ready:
                ready_at = time.monotonic()
            is_away = time.monotonic() - ready_at > PATIENCE_SECONDS
            self.on_database_check(is_away)  # first, so that nothing given back returns here
            for turn in self._scheduler if is_away or self._storage.is_full else ():
                if turn.outcome or turn.outage.reply:
                    continue
                if (
                    is_away
                    and turn.channel.can_give_back
                    and not (turn.attempt or turn.stop_reason)
                ):
                    turn.stop("given back")
                else:
                    self._release_caller(turn, turn.began_at or max(turn.received_at, ready_at))

    def _release_caller(self, turn: ActiveTurn, counts_from: float) -> None:
        timeout, outage = self.settings.task_timeout, turn.outage
        is_overdue = 0 < timeout < time.monotonic() - counts_from
        if turn.channel.resumable:
            # Tell the caller no outcome, since another replica may have reached a different one.
            if is_overdue and not outage.overdue.done():
                outage.overdue.set_result(None)
        elif is_overdue or (turn.stop_reason and outage.unstored):
            turn.reply_early(outage.unstored or outcomes.timed_out(timeout))

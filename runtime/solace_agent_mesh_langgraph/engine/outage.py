"""Keeps callers from waiting without end on a replica whose database is away, locked or full."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

from ..storage.contract import TaskStorage
from . import outcomes
from .scheduler import Scheduler
from .turn import ActiveTurn

CHECK_SECONDS = 0.25
PATIENCE_SECONDS = 1  # a connection that has merely dropped is back by then


class OutageWatch:
    def __init__(self, scheduler: Scheduler, storage: TaskStorage, task_timeout: float) -> None:
        self.listeners: list[Callable[[bool], None]] = []  # told at each check if it is away
        self._scheduler, self._storage, self._timeout = scheduler, storage, task_timeout

    async def run(self) -> NoReturn:
        ready_at = time.monotonic()
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            if self._storage.ready:
                ready_at = time.monotonic()
            is_away = time.monotonic() - ready_at > PATIENCE_SECONDS
            for listener in self.listeners:  # first, so that nothing given back returns here
                listener(is_away)
            for turn in self._scheduler if is_away or self._storage.is_full else ():
                if turn.outcome or turn.was_told:
                    continue
                is_untouched = not (turn.attempt or turn.stop_reason)
                if is_away and is_untouched and turn.channel.can_give_back:
                    turn.stop_reason = "given back"
                    turn.finished.cancel()  # wherever it waits, since it has done nothing yet
                else:
                    self._release_caller(turn, turn.began_at or max(turn.received_at, ready_at))

    def _release_caller(self, turn: ActiveTurn, counts_from: float) -> None:
        is_overdue = 0 < self._timeout < time.monotonic() - counts_from
        if turn.channel.resumable:
            # No outcome can be told, since another replica may have reached a different one.
            if is_overdue and not turn.overdue.done():
                turn.overdue.set_result(None)
        elif is_overdue or (turn.stop_reason and turn.ending):
            self._scheduler.tell_early(turn, turn.ending or outcomes.timed_out(self._timeout))

"""Cancels a task wherever it is: queued, waiting, running on any replica, or paused."""

import time
from collections import OrderedDict
from dataclasses import replace

from ..storage.contract import TaskStorage
from ..tasks import Content, Request, Requester, TurnRecord
from . import answers, outcomes
from .channel import ReplyChannel
from .scheduler import Scheduler

REMEMBERED_CANCELS = 10_000


class Cancellation:
    def __init__(self, scheduler: Scheduler, storage: TaskStorage) -> None:
        self._scheduler, self._storage = scheduler, storage
        self._early_cancels: OrderedDict[str, Requester] = OrderedDict()  # by task id

    async def cancel(self, task_id: str, requester: Requester, *, may_be_queued: bool) -> bool:
        """False if no such task is open. One that `may_be_queued` is canceled when it comes."""
        here = self._scheduler.turns_of(task_id)
        if may_be_queued and not here:
            self._early_cancels[task_id] = requester
            if len(self._early_cancels) > REMEMBERED_CANCELS:
                self._early_cancels.popitem(last=False)
        if here := [turn for turn in here if requester.owns(turn.request) and not turn.outcome]:
            for turn in here:
                if not turn.request.withdraws:  # a repeated cancel must not cancel the first
                    turn.stop("canceled")
            return True
        stored = [t for t in await self._storage.turns(task_id) if requester.owns(t.request)]
        if unfinished := [record for record in stored if record.outcome is None]:
            for record in unfinished:
                await self._storage.cancel(record)
            return True
        if stored and await answers.is_open(self._storage, stored[-1]):
            withdrawal = _withdrawal(stored[-1], "cancel")
            turn = self._scheduler.submit(withdrawal, self._scheduler.channel_to(withdrawal))
            turn.repeats_reply = False  # every replica may get the cancel
            return True
        return False

    def was_canceled_in_queue(self, request: Request) -> bool:
        """Whether this request was canceled before it left the queue."""
        requester = self._early_cancels.pop(request.task_id, None)
        return requester is not None and requester.owns(request)

    async def cancel_queued(
        self, request: Request, channel: ReplyChannel, requester: Requester
    ) -> None:
        """Replies without waiting for the queue. Only the replica that stores it first does."""
        outcome = outcomes.canceled()
        if requester.owns(request) and await self._storage.settle(request, outcome):
            await channel.deliver(outcome, repeated=False)

    async def end_superseded(self, asked: TurnRecord) -> None:
        """Ends a task whose question was answered under another task's id."""
        request = _withdrawal(asked, "close")
        outcome = outcomes.canceled("The conversation went on in another task.")
        if await self._storage.settle(request, outcome):
            await self._scheduler.channel_to(request).deliver(outcome, repeated=False)


def _withdrawal(asked: TurnRecord, verb: str) -> Request:
    """The last turn of a task that ends with no answer to its question."""
    message_id = f"{verb} {asked.request.turn_id}"
    return replace(
        asked.request, message_id=message_id, content=Content(), withdraws=True, sent_at=time.time()
    )

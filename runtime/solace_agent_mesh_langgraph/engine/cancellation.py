"""Cancels a task wherever it is: queued, waiting, running on any replica, or paused."""

import asyncio
import time
from collections import OrderedDict
from dataclasses import replace
from itertools import product, starmap

from .. import clock
from ..storage.contract import TaskStorage
from ..tasks import CancelOrder, Content, Request, Requester, TurnRecord
from . import answers, outcomes
from .channel import ReplyChannel
from .scheduler import Scheduler
from .turn import ActiveTurn

REMEMBERED_CANCELS = 10_000
ORDER_SECONDS = 1  # how often a replica looks for an operator's cancels
PATIENCE_SECONDS = 3.5


class Cancellation:
    def __init__(self, scheduler: Scheduler, storage: TaskStorage) -> None:
        self._scheduler, self._storage = scheduler, storage
        # By task id and requester, since users choose their ids and may choose the same.
        self._early_cancels: OrderedDict[tuple[str, Requester], bool] = OrderedDict()

    async def cancel(self, task_id: str, requester: Requester, *, may_be_queued: bool) -> bool:
        """False if no such task is open. With `may_be_queued`, it is canceled when it comes."""
        here = [turn for turn in self._scheduler.turns_of(task_id) if requester.owns(turn.request)]
        if may_be_queued and not here:
            self._early_cancels[task_id, requester] = True
            if len(self._early_cancels) > REMEMBERED_CANCELS:
                self._early_cancels.popitem(last=False)
        if here := [turn for turn in here if not turn.outcome]:
            _stop(here)
            return True
        stored = await _stored(self._storage, task_id, requester)
        if unfinished := [record for record in stored if record.outcome is None]:
            for record in unfinished:
                await self._storage.cancel(record)
            return True
        if stored and await answers.is_open(self._storage, stored[-1]):
            withdrawal = _withdrawal(stored[-1], "cancel")
            channel = self._scheduler.channel_to(withdrawal)
            # Every replica may get the cancel, and only the one that carries it out replies.
            self._scheduler.submit(withdrawal, channel, repeats_reply=False)
            return True
        return False

    async def follow_orders(self) -> None:
        """Carries out operators' cancels. Each is seen several times, which does no harm."""
        while True:
            await asyncio.sleep(ORDER_SECONDS)
            for order in await self._storage.cancel_orders():
                if order.task_id is None:
                    _stop([t for t in self._scheduler if order.requester.owns(t.request)])
                elif order.requester.origin in (None, *self._scheduler.channels):
                    await self.cancel(order.task_id, order.requester, may_be_queued=True)

    def was_canceled_in_queue(self, request: Request) -> bool:
        """Whether this request was canceled before it left the queue."""
        if not self._early_cancels:
            return False
        owners = starmap(Requester, product((request.origin, None), (request.user_id, None)))
        found = [self._early_cancels.pop((request.task_id, owner), False) for owner in owners]
        return any(found)

    async def cancel_queued(
        self, request: Request, channel: ReplyChannel, requester: Requester
    ) -> None:
        """Answers a queued request. Only the first replica to store the cancel replies."""
        outcome = outcomes.canceled()
        if requester.owns(request) and await self._storage.settle(request, outcome):
            await channel.deliver(outcome, repeated=False)

    async def end_superseded(self, asked: TurnRecord) -> None:
        """Ends a task whose question was answered under another task's id."""
        request = _withdrawal(asked, "close")
        outcome = outcomes.canceled("The conversation went on in another task.")
        if await self._storage.settle(request, outcome):
            await self._scheduler.channel_to(request).deliver(outcome, repeated=False)


async def cancel_from_outside(storage: TaskStorage, order: CancelOrder) -> bool:
    """For a process that is no replica. Gives whether the task has ended, in any way.

    If no replica acts, as when all are down, the cancel goes into the
    task's records, for whichever takes it up.
    """
    task_id, requester = order.task_id, order.requester
    assert task_id

    async def has_ended() -> bool:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            if (turns := await _stored(storage, task_id, requester)) and turns[-1].ends_task:
                return True
            await asyncio.sleep(0.25)
        return False

    async with storage.announcing(order):
        if await has_ended():
            return True
        stored = await _stored(storage, task_id, requester)
        for record in stored:
            await storage.cancel(record)
        if stored and await answers.is_open(storage, stored[-1]):
            # A begun turn goes first on its thread, so no answer overtakes the withdrawal.
            claim = await storage.claim(_withdrawal(stored[-1], "cancel"))
            if claim and not isinstance(claim, TurnRecord):
                await claim.release()
        return await has_ended()


async def cancel_all_of_user(storage: TaskStorage, user_id: str) -> None:
    """For a process that is no replica. Gives the replicas time to stop what runs or waits."""
    async with storage.announcing(CancelOrder(None, Requester(None, user_id))):
        await asyncio.sleep(2 * ORDER_SECONDS)
    await asyncio.sleep(ORDER_SECONDS / 2)  # for the last of them to store its outcome


def _stop(turns: list[ActiveTurn]) -> None:
    for turn in turns:
        if not turn.request.withdraws:  # a repeated cancel must not cancel the first
            turn.stop("canceled")


async def _stored(storage: TaskStorage, task_id: str, requester: Requester) -> list[TurnRecord]:
    return [turn for turn in await storage.turns(task_id) if requester.owns(turn.request)]


def _withdrawal(asked: TurnRecord, verb: str) -> Request:
    """The last turn of a task that ends with no answer to its question."""
    message_id = f"{verb} {asked.request.turn_id}"
    return replace(
        asked.request, message_id=message_id, content=Content(), withdraws=True, sent_at=clock.now()
    )

"""What transports can ask of the engine: they decode, call this, and encode what comes back.

A task is given as the list of its turns, oldest first. The list is empty if there is no such task.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .. import clock
from ..auth.user import User
from ..concurrency import BackgroundTasks
from ..errors import Unavailable
from ..storage.contract import StorageFull, TaskStorage
from ..tasks import MAX_CALL_DEPTH, Outcome, PeerContext, PushConfig, Request, Requester, TurnRecord
from . import answers, outcomes
from .admission import Admission
from .cancellation import Cancellation
from .channel import ReplyChannel
from .scheduler import Scheduler
from .subscriptions import Notice, Relay, SubscriberChannel, Subscriptions, TaskEvent
from .turn import ActiveTurn
from .worker import Executor

QUIET_SECONDS = 15  # proxies close a stream that is silent for long
CANCEL_SECONDS = 5
DISK_FULL = f"The agent cannot take the request. {StorageFull()}"

Turns = list[TurnRecord]


@dataclass
class TaskService:
    _storage: TaskStorage
    _executor: Executor
    _admission: Admission
    _scheduler: Scheduler
    _cancellation: Cancellation
    _subscriptions: Subscriptions
    _relay: Relay | None
    _background: BackgroundTasks

    # Messages.

    def submit(
        self, request: Request, channel: ReplyChannel, *, ttl_ms: int = 0, redelivered: bool = False
    ) -> ActiveTurn:
        """Takes a message from a queue, which keeps it until the channel is closed as answered."""
        if self._cancellation.was_canceled_in_queue(request):
            # The cancel itself has sent the reply, unless its replica died first.
            refusal = outcomes.canceled
            return self._scheduler.submit(request, channel, refusal, repeats_reply=redelivered)
        turn = self._scheduler.submit(request, channel, lambda: _refusal(request, channel, ttl_ms))
        turn.may_have_run |= redelivered
        return turn

    async def accept(
        self,
        request: Request,
        push: PushConfig | None = None,
        user: User | None = None,
        *,
        despite_drain: bool = False,
    ) -> ActiveTurn:
        """Takes a message that nothing would deliver again, and stores it first.

        Raises `Unavailable`, or `TaskError` if it is unclear which task the message answers.
        """
        if turn := self._scheduler.find(request):
            return turn
        if self._scheduler.drained or (self._scheduler.draining and not despite_drain):
            raise Unavailable("The agent is shutting down. Send the request again.")
        if self._storage.is_full:
            raise Unavailable(DISK_FULL)
        storing = self._store_and_submit(request, push, user, self._admission.reserve(request))
        # Once it may be in storage it has to be run, whether or not the caller waits.
        return await asyncio.shield(self._background.start(storing))

    async def _store_and_submit(
        self,
        request: Request,
        push: PushConfig | None,
        user: User | None,
        release: Callable[[], None],
    ) -> ActiveTurn:
        try:
            # Choose the branch first, since a request keeps the branch that it is stored with.
            request = await answers.with_branch(self._storage, request)
            if push:
                await self._storage.set_push_config(request, push)
            await self._storage.accept(request)
            channel = self._scheduler.channel_to(request)
            channel.user, channel.was_accepted = user, True
            return self.submit(request, channel)
        except StorageFull:
            raise Unavailable(DISK_FULL) from None
        finally:
            release()

    # Tasks.

    async def get(self, task_id: str, requester: Requester) -> Turns:
        """Includes the turns that wait here and are not stored yet."""
        here = self._scheduler.turns_of(task_id)
        stored = {turn.request.turn_id: turn for turn in await self._storage.turns(task_id)}
        for turn in here:
            stored.setdefault(turn.request.turn_id, turn.record)
        return [turn for turn in stored.values() if requester.owns(turn.request)]

    async def get_current(self, task_id: str, requester: Requester) -> Turns:
        """Like `get`, but first ends a task whose question was answered under another id."""
        turns = await self.get(task_id, requester)
        if not turns or turns[-1].state != "input-required" or await self.is_open(turns[-1]):
            return turns
        if len(await self.get(task_id, requester)) == len(turns):  # or it was answered just now
            await self._cancellation.end_superseded(turns[-1])
        return await self.get(task_id, requester)

    async def list_tasks(self, origin: str, user_id: str, **page: Any) -> tuple[Turns, int]:
        """The last turn of each task, and their total. `page` is as for `TaskStorage.tasks`."""
        found, total = await self._storage.tasks(origin, user_id, **page)
        asking = [turn for turn in found if turn.state == "input-required"]
        if superseded := [turn for turn in asking if not await self.is_open(turn)]:
            for turn in superseded:
                await self.get_current(turn.request.task_id, Requester(origin, user_id))
            return await self._storage.tasks(origin, user_id, **page)
        return found, total

    async def is_open(self, asked: TurnRecord) -> bool:
        """Whether the question with which a turn ended still waits for its answer."""
        return await answers.is_open(self._storage, asked)

    async def subscribe(
        self, last: TurnRecord, turn: ActiveTurn | None = None
    ) -> AsyncGenerator[TaskEvent | None, None]:
        """The task's events up to its next outcome. None comes at intervals, for keep-alives.

        `turn` is the one that `accept` gave, which may have ended since.
        """
        task_id, known = last.request.task_id, last.request.turn_id if last.outcome else None
        requester = Requester(last.request.origin, last.request.user_id)
        with self._subscriptions.subscribe(last.request) as subscription:
            for missed in self._missed(task_id, known, turn):
                subscription.put_nowait(missed)
            while True:
                try:
                    async with asyncio.timeout(QUIET_SECONDS):
                        event = await subscription.get()
                except TimeoutError:
                    yield None
                    if self._relay:
                        continue
                    event = Notice.CHANGED  # retention and `erase` remove tasks in silence
                if event is Notice.CHANGED:
                    event = await self._last_turn(task_id, requester)
                if isinstance(event, Notice):
                    return
                if not isinstance(event, TurnRecord):
                    yield event
                elif event.outcome and event.request.turn_id != known:
                    yield event
                    return
                del event  # a record has its own copy of an upload, and the next wait may be long

    async def _last_turn(self, task_id: str, requester: Requester) -> TurnRecord | Notice:
        turns = await self.get_current(task_id, requester)
        return turns[-1] if turns else Notice.CLOSED

    def _missed(
        self, task_id: str, known: str | None, turn: ActiveTurn | None
    ) -> Iterator[TaskEvent | Notice]:
        if self._relay:
            yield from self._relay.follow(task_id, known)
        for active in [turn] if turn else self._scheduler.turns_of(task_id):
            if isinstance(active.channel, SubscriberChannel) and active.request.turn_id != known:
                yield from active.channel.so_far()
                if active.outcome:
                    yield active.record
        if not turn:  # the task may have ended since the subscriber read it
            yield Notice.CHANGED

    async def cancel(
        self, task_id: str, requester: Requester, *, may_be_queued: bool = False
    ) -> bool:
        """False if no such task is open. With `may_be_queued`, it is canceled when it comes."""
        return await self._cancellation.cancel(task_id, requester, may_be_queued=may_be_queued)

    async def cancel_queued(
        self, request: Request, channel: ReplyChannel, requester: Requester
    ) -> None:
        """Ends a request that is still on the transport's queue."""
        await self._cancellation.cancel_queued(request, channel, requester)

    async def wait_for_end(self, task_id: str, requester: Requester) -> Turns:
        """The task once a cancel has ended it, or as it is if its replica seems to be dead."""
        deadline = time.monotonic() + CANCEL_SECONDS
        while (turns := await self.get(task_id, requester)) and not turns[-1].ends_task:
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.05)
        return turns

    async def erase(self, conversation: str) -> list[PeerContext]:
        """Gives the copies of the conversation that peers have, for the transport to tell them."""
        async with self._scheduler.cleared(conversation):
            branches = [turn.request.thread for turn in await self._storage.paused(conversation)]
            peers = await self._storage.erase(conversation)
            self._subscriptions.note_change(conversation)
            for thread in {conversation, *branches}:
                await self._executor.delete_thread(thread)
        return peers


def _refusal(request: Request, channel: ReplyChannel, ttl_ms: int) -> Outcome | None:
    if channel.call_depth > MAX_CALL_DEPTH:
        explanation = f"Agents have called one another more than {MAX_CALL_DEPTH} deep."
        return outcomes.refused("too-deep", explanation)
    # `sent_at` is by the sender's clock, which may be slow.
    waited = min(clock.now() - request.sent_at, time.time() - channel.queued_after)
    if ttl_ms and waited * 1000 > ttl_ms:
        limit = "an hour" if ttl_ms == 3_600_000 else f"{ttl_ms / 1000:g} seconds"
        return outcomes.refused(
            "expired",
            f"The request expired: it waited in the queue for more than {limit}, so it was not "
            "run. Please send it again.",
        )
    return None

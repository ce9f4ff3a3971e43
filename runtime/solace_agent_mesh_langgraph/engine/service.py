"""The engine's only interface for transports: they decode, call this, and encode what comes back.

A task is given as the list of its turns, oldest first. The list is empty if there is no such task.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .. import clock
from ..auth.user import User
from ..concurrency import BackgroundTasks
from ..settings.serving import EngineSettings
from ..storage.contract import StorageFull, TaskStorage
from ..tasks import MAX_CALL_DEPTH, Outcome, PeerContext, PushConfig, Request, Requester, TurnRecord
from . import answers, outcomes
from .admission import MemoryBudget, size_of
from .cancellation import Cancellation
from .channel import ReplyChannel
from .outage import OutageWatch
from .relay import Relay
from .scheduler import Observer, Scheduler
from .subscriptions import Notice, SubscriberChannel, Subscriptions, TaskEvent
from .turn import ActiveTurn, Executor
from .worker import Worker

QUIET_SECONDS = 15  # proxies close a stream that is silent for long
CANCEL_SECONDS = 5
# How many requests beyond its capacity a replica takes in, to find those of other users.
LOOK_AHEAD = 1000
OUT_OF_MEMORY = "The agent is at SAM_REQUEST_BUDGET_MB. Send the request again."
DISK_FULL = f"The agent cannot take the request. {StorageFull()}"

Turns = list[TurnRecord]


class Unavailable(Exception):
    """The same request may succeed in a moment, here or on another replica."""


class Busy(Unavailable):
    """This replica has all the work that it may take."""


class TaskService:
    def __init__(
        self,
        storage: TaskStorage,
        executor: Executor,
        settings: EngineSettings,
        memory: MemoryBudget | None = None,
    ) -> None:
        """The agents of one process share their `memory`."""
        self.settings, self.memory = settings, memory or MemoryBudget(settings)
        self.subscriptions = Subscriptions()
        self.refusals: Counter[outcomes.RefusalReason] = Counter()  # transports add their own
        self._storage, self._executor = storage, executor
        self._scheduler = Scheduler(storage, Worker(executor, settings), self.memory, settings)
        self._cancellation = Cancellation(self._scheduler, storage)
        self._outages = OutageWatch(self._scheduler, storage, settings.task_timeout)
        self._background = BackgroundTasks()
        self._accepting = 0
        self._relay = storage.mailbox and Relay(
            storage.mailbox, self.subscriptions, self._scheduler
        )
        if not self._relay:
            self.add_observer(self._noting_change)

    # The state of this replica.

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
    def durable(self) -> bool:
        """Whether tasks survive a restart."""
        return self._storage.durable

    @property
    def shared(self) -> bool:
        """Whether several replicas can work on the tasks at once."""
        return self._storage.shared

    @property
    def secret(self) -> bytes:
        """Random, and the same on all replicas that share their tasks."""
        return self._storage.secret

    @property
    def draining(self) -> bool:
        return self._scheduler.draining

    @property
    def task_count(self) -> int:
        """The tasks that run or wait here."""
        return self._scheduler.task_count

    @property
    def waiting_count(self) -> int:
        """The turns that have been taken here and have not begun."""
        return sum(not (turn.attempt or turn.outcome) for turn in self._scheduler)

    @property
    def is_busy(self) -> bool:
        """Whether a drain has anything to wait for."""
        return bool(self._accepting) or any(t.stop_reason != "shutdown" for t in self._scheduler)

    @property
    def capacity(self) -> int:
        """How many tasks this replica wants at once; 0 for no bound."""
        return self._scheduler.slots.capacity

    @property
    def full(self) -> bool:
        return 0 < self.capacity <= self.task_count + self._accepting

    def is_crowded_out(self, user_id: str) -> bool:
        """Whether one other user has so much of this replica that this user should get ahead."""
        by_user, slots = self._scheduler.turns_by_user, self._scheduler.slots.limit
        most = max(by_user.values(), default=0)
        return most >= max(min(slots, 2), slots / 8) and by_user[user_id] < most / 2

    # Start-up and shutdown.

    def add_observer(self, observer: Observer) -> None:
        self._scheduler.observers.append(observer)

    def add_origin(self, origin: str, channel_to: Callable[[Request], ReplyChannel]) -> None:
        """Says how to reach the caller of a request that is known only from storage."""
        self._scheduler.channels[origin] = channel_to

    def on_capacity_change(self, callback: Callable[[], None]) -> None:
        self._scheduler.slots.on_change = callback

    async def take_up_abandoned(self) -> None:
        await self._scheduler.sweep()

    async def follow_cancel_orders(self) -> None:
        await self._cancellation.follow_orders()

    def on_database_check(self, callback: Callable[[bool], None]) -> None:
        """The callback is told, a few times a second, whether the database is away."""
        self._outages.listeners.append(callback)

    async def watch_database(self) -> None:
        await self._outages.run()

    def stop_accepting(self) -> None:
        self._scheduler.draining = True

    async def drain(self, grace: float, is_busy: Callable[[], bool] | None = None) -> None:
        """`is_busy` stands for the property, where more than this service has to finish."""
        await self._scheduler.drain(grace, is_busy or (lambda: self.is_busy))
        await self._background.close(0)
        if self._relay:
            self._relay.close()

    # Messages.

    def submit(
        self, request: Request, channel: ReplyChannel, *, ttl_ms: int = 0, redelivered: bool = False
    ) -> ActiveTurn:
        """Takes a message from a queue, which keeps it until the channel is closed as answered."""
        if self._cancellation.was_canceled_in_queue(request):
            turn = self._scheduler.submit(request, channel, outcomes.canceled)
            turn.repeats_reply = redelivered  # else the cancel itself has had the reply
            return turn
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
        if self._scheduler.drained or (self.draining and not despite_drain):
            raise Unavailable("The agent is shutting down. Send the request again.")
        if self._storage.is_full:
            raise Unavailable(DISK_FULL)
        # Replies that wait for a broker which is away must not keep these callers out.
        taken = self.task_count - self._scheduler.delivering + self._accepting
        may_get_ahead = taken < self.capacity + LOOK_AHEAD
        if 0 < self.capacity <= taken and not (
            may_get_ahead and self.is_crowded_out(request.user_id)
        ):
            raise Busy("The agent is at SAM_MAX_CONCURRENT_REQUESTS. Send the request again.")
        # Bodies that were let in while there was room are still taken.
        if self.memory.room + self.memory.limit <= 0:
            raise Busy(OUT_OF_MEMORY)
        self._accepting += 1
        self.memory.hold(size := size_of(request))
        # Once it may be in storage it has to be run, whether or not the caller waits.
        return await asyncio.shield(self._background.start(self._accept(request, push, user, size)))

    async def _accept(
        self, request: Request, push: PushConfig | None, user: User | None, size: int
    ) -> ActiveTurn:
        try:
            # Before it is stored, since a request keeps the branch that it is stored with.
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
            self._accepting -= 1
            self.memory.hold(-size)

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

    async def count_paused(self) -> int:
        """The tasks that wait for an answer, on all replicas."""
        return await self._storage.count_paused()

    async def stored_bytes(self) -> int:
        return await self._storage.stored_bytes()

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
        with self.subscriptions.subscribe(last.request) as subscription:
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

    @contextmanager
    def _noting_change(self, turn: ActiveTurn) -> Iterator[None]:
        """A turn can end another task of its conversation, by answering its question."""
        yield
        self.subscriptions.note_change(turn.request.conversation)

    async def cancel(
        self, task_id: str, requester: Requester, *, may_be_queued: bool = False
    ) -> bool:
        """False if no such task is open. One that `may_be_queued` is canceled when it comes."""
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

    async def add_peer_context(self, request: Request, peer: PeerContext) -> None:
        await self._storage.add_peer_context(request, peer)

    async def erase(self, conversation: str) -> list[PeerContext]:
        """Gives the copies of the conversation that peers have, for the transport to tell them."""
        async with self._scheduler.cleared(conversation):
            branches = [turn.request.thread for turn in await self._storage.paused(conversation)]
            peers = await self._storage.erase(conversation)
            self.subscriptions.note_change(conversation)
            for thread in {conversation, *branches}:
                await self._executor.delete_thread(thread)
        return peers

    # Push settings. `task` is any request to the task.

    async def push_configs(self, task: Request) -> dict[str, PushConfig]:
        return await self._storage.push_configs(task)

    async def set_push_config(self, task: Request, config: PushConfig) -> None:
        await self._storage.set_push_config(task, config)

    async def delete_push_config(self, task: Request, config_id: str) -> None:
        await self._storage.delete_push_config(task, config_id)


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

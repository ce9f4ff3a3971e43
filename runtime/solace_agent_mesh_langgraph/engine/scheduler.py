"""Orders the turns on this replica, and sees that each ends with exactly one outcome."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
)
from contextvars import Context
from dataclasses import replace
from typing import Any

from ..errors import TaskError
from ..settings.serving import EngineSettings
from ..storage.contract import Lease, LeaseLost, StorageFull, TaskStorage
from ..tasks import Outcome, Request, TurnRecord
from . import answers, outcomes
from .admission import Isolation, MemoryBudget, Slots
from .channel import ReplyChannel
from .namesakes import with_graph_user
from .turn import ActiveTurn, Stopped
from .worker import Worker

log = logging.getLogger(__name__)

Observer = Callable[[ActiveTurn], AbstractContextManager[Any]]  # entered for the life of each turn
Refusal = Callable[[], Outcome | None]  # why a turn should not begin, as things stand
Decide = Callable[[ActiveTurn], Coroutine[Any, Any, Outcome | None]]

SWEEP_SECONDS = 2
SWEEP_BATCH = 50
REDELIVERY_SECONDS = 30  # how long the sweep leaves a turn to the replica that gets its message
WIND_DOWN_SECONDS = 3  # for a stopped turn to tell its caller


class Scheduler:
    def __init__(
        self, storage: TaskStorage, worker: Worker, memory: MemoryBudget, settings: EngineSettings
    ) -> None:
        self.slots = Slots(settings.max_concurrent, settings.max_per_user)
        self.turns_by_user: Counter[str] = Counter()
        self.standby = self.draining = self.drained = False
        self.delivering = 0  # how many turns have only their reply left to send
        self.observers: list[Observer] = []
        # By origin: how to reach the caller of a request that is known only from storage.
        self.channels: dict[str, Callable[[Request], ReplyChannel]] = {}
        self._storage, self._worker, self._settings = storage, worker, settings
        self._memory, self._isolation = memory, Isolation(settings.max_attempts)
        self._turns: dict[str, list[ActiveTurn]] = {}  # by task id
        self._early_replies: dict[ActiveTurn, asyncio.Task[None]] = {}

    def __iter__(self) -> Iterator[ActiveTurn]:
        return iter([turn for turns in self._turns.values() for turn in turns])

    @property
    def task_count(self) -> int:
        return len(self._turns)

    def turns_of(self, task_id: str) -> list[ActiveTurn]:
        return list(self._turns.get(task_id, ()))

    def find(self, request: Request) -> ActiveTurn | None:
        turns = self._turns.get(request.task_id, ())
        return next((turn for turn in turns if turn.request.turn_id == request.turn_id), None)

    def channel_to(self, request: Request) -> ReplyChannel:
        make = self.channels.get(request.origin)
        return make(request) if make else ReplyChannel()

    def submit(
        self, request: Request, channel: ReplyChannel, refusal: Refusal = lambda: None
    ) -> ActiveTurn:
        """A `refusal` ends the turn without running it, unless it has begun before."""
        for turn in self._turns.get(request.task_id, ()):
            if _is_duplicate(request, turn.request):
                turn.duplicates.append(channel)
                self._memory.hold(turn.size)  # the channel has its own copy
                return turn
        turn = self._start(request, channel, lambda turn: self._decide(turn, refusal))
        turn.is_arriving = True
        return turn

    @asynccontextmanager
    async def cleared(self, conversation: str) -> AsyncIterator[None]:
        """Cancels the conversation's turns so far. Later ones wait until the block has ended."""
        async with self._in_order(conversation):
            turns = [
                t for t in self if t.request.conversation == conversation and not t.is_arriving
            ]
            for turn in turns:
                turn.stop("canceled")
            await wait_for(turns)
            yield

    def tell_early(self, turn: ActiveTurn, outcome: Outcome) -> None:
        """Delivers an outcome that cannot be stored yet. The turn stays until it has been."""
        turn.ending, turn.was_told = outcome, True
        turn.stop("timeout")
        self._early_replies[turn] = asyncio.create_task(_deliver(turn, outcome))

    async def sweep(self) -> None:
        """Takes up, for as long as it runs, the turns that dead replicas left behind."""
        seen: dict[str, float] = {}
        while not self.draining:
            room = self.slots.capacity - self.task_count if self.slots.limit else SWEEP_BATCH
            # The suspects that wait here are listed too, and must not hide later turns.
            count = min(room, SWEEP_BATCH) + self._isolation.waiting if room > 0 else 0
            batch = count, self._memory.room - self._memory.limit
            # Asked even with no room, since this is also what shows that the database is lost.
            abandoned = await self._storage.abandoned(*(max(limit, 0) for limit in batch))
            now = time.monotonic()
            abandoned = [] if self.standby else abandoned
            seen = {request.turn_id: seen.get(request.turn_id, now) for request in abandoned}
            for request in abandoned:
                if request.origin in self.channels and not self.find(request):
                    channel, waited = self.channel_to(request), now - seen[request.turn_id]
                    if not channel.expects_redelivery or waited > REDELIVERY_SECONDS:
                        self.submit(request, channel).may_have_run = True
            await asyncio.sleep(SWEEP_SECONDS)

    async def drain(self, grace: float, is_busy: Callable[[], bool]) -> None:
        """Lets the turns finish, then fails those that have not, or leaves them to others."""
        self.draining = True
        deadline = time.monotonic() + grace
        while is_busy() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        self.drained = True
        if unfinished := [turn for turn in self if turn.stop_reason != "shutdown"]:
            log.warning("Stopping %d tasks that outlasted the grace period", len(unfinished))
            for turn in unfinished:
                turn.stop("shutdown")
        await wait_for(self)
        for turn in self:
            turn.finished.cancel()

    def _start(self, request: Request, channel: ReplyChannel, decide: Decide) -> ActiveTurn:
        turn = ActiveTurn(request, channel, self.slots, self._memory, self._isolation)
        if self.drained or (self.draining and not channel.was_accepted):
            turn.stop("shutdown")
        self._turns.setdefault(request.task_id, []).append(turn)
        self.turns_by_user[turn.user_id] += 1
        self._memory.hold(turn.size)
        # A fresh context, or a request made from inside a graph would inherit that graph's turn.
        turn.finished = asyncio.create_task(self._serve(turn, decide), context=Context())
        return turn

    async def _serve(self, turn: ActiveTurn, decide: Decide) -> None:
        """The one way out for every turn, whatever goes wrong on the way."""
        answered = False
        try:
            with ExitStack() as watching:
                for observer in self.observers:
                    watching.enter_context(observer(turn))
                turn.channel.open()
                try:
                    turn.outcome = await decide(turn)
                except asyncio.CancelledError:
                    if turn.stop_reason != "given back":
                        raise
                except StorageFull as error:  # it has no record, so nothing will run it later
                    turn.outcome = outcomes.refused("unavailable", str(error))
                except Exception:
                    log.exception("The runtime failed on a task")
                    turn.outcome = outcomes.failed(outcomes.UNEXPLAINED)
                if turn.was_told:
                    await self._early_replies[turn]
                elif turn.outcome and (turn.repeats_reply or not turn.repeated):
                    self.delivering += 1
                    try:
                        await _deliver(turn, turn.outcome)
                    finally:
                        self.delivering -= 1
                answered = turn.outcome is not None
        finally:
            self._forget(turn)
            turn.channel.close(answered=answered)
            for channel in turn.duplicates:
                if answered or self.draining:
                    channel.close(answered=answered)
                else:  # another replica has the turn, but this message is still ours to answer
                    self.submit(turn.request, channel)
            self._memory.hold(-turn.size * (1 + len(turn.duplicates)))

    def _forget(self, turn: ActiveTurn) -> None:
        self._early_replies.pop(turn, None)
        turns = self._turns[turn.request.task_id]
        turns.remove(turn)
        if not turns:
            del self._turns[turn.request.task_id]
        self.turns_by_user[turn.user_id] -= 1
        if not self.turns_by_user[turn.user_id]:
            del self.turns_by_user[turn.user_id]

    async def _decide(self, turn: ActiveTurn, refusal: Refusal) -> Outcome | None:
        misaddressed = await self._address(turn)
        outcome = refusal() or misaddressed
        if outcome and await self._settle(turn, outcome):
            return turn.ending
        while True:
            try:
                return await self._wait_and_run(turn, refusal)
            except LeaseLost:
                log.warning("Another replica has taken the task over, or the database failed over")
                if await self._storage.was_erased(turn.request):
                    return outcomes.canceled()
                turn.stop_reason = "shutdown" if self.draining else None
            except Stopped:
                if turn.goes_on_elsewhere:
                    return None
                leaving = turn.stop_reason == "shutdown"
                outcome = outcomes.shut_down() if leaving else outcomes.canceled()
                if await self._settle(turn, outcome):
                    return turn.ending
                if leaving:
                    turn.repeated, stored = True, await self._stored(turn.request)
                    return stored.outcome if stored else None
                await self._storage.cancel(turn.record)
                turn.stop_reason = None  # it has begun before, so whoever gets its lease ends it
                turn.may_have_run = False  # and it need not wait among the suspects for that

    async def _settle(self, turn: ActiveTurn, outcome: Outcome) -> bool:
        return await self._storage.settle(turn.request, turn.end_with(outcome))

    def _in_order(self, conversation: str) -> AbstractAsyncContextManager[None]:
        """One at a time, so that a conversation's requests and its deletion keep their order."""
        return self.slots.thread(f"arriving {conversation}")

    async def _address(self, turn: ActiveTurn) -> Outcome | None:
        """Finds the turn's thread. Gives a refusal if the turn must leave that thread alone."""
        request = turn.request
        async with self._in_order(request.conversation):
            turn.is_arriving = False
            request = await with_graph_user(self._storage, request)
            try:
                turn.request = await answers.with_branch(self._storage, request)
            except TaskError as error:
                turn.request = replace(request, branch=request.turn_id)
                return outcomes.rejected(str(error))
        is_stale = await answers.is_stale(self._storage, turn.request)
        return answers.no_longer_open() if is_stale else None

    async def _wait_and_run(self, turn: ActiveTurn, refusal: Refusal) -> Outcome | None:
        async with AsyncExitStack() as held:
            held.callback(self._leave, turn)
            async with turn.interruptible():
                await held.enter_async_context(self.slots.thread(turn.request.thread))
                await self._wait_for_room(turn)
            # It may have expired while it waited.
            if (outcome := refusal()) and await self._settle(turn, outcome):
                return turn.ending
            async with turn.interruptible():
                claim = await self._claim(turn)
            if isinstance(claim, TurnRecord):
                turn.repeated = True
                return claim.outcome
            return await self._worker.run(turn, claim)

    async def _claim(self, turn: ActiveTurn) -> Lease | TurnRecord:
        """Gives the turn's lease, or its record if it has ended before."""
        pause = 0.02
        # A claim counts an attempt until it is released, and a suspect could kill us in between.
        stored = await self._stored(turn.request) if turn.may_have_run else None
        attempt = stored.attempts + 1 if stored and not stored.outcome else 0
        while True:
            await self._wait_for_room(turn, attempt)
            claim = await self._storage.claim(turn.request)
            if isinstance(claim, TurnRecord):
                return claim
            if claim is None:
                self._leave(turn)
                with self.slots.waiting():  # for the replica that has the thread
                    await asyncio.sleep(pause := min(pause * 1.5, 0.25))
                continue
            attempt = 0 if claim.stopped.done() else claim.turn.attempts
            if not self._isolation.try_enter(turn, attempt):
                await claim.release()
            elif claim.turn.request.turn_id == turn.request.turn_id:
                return claim
            else:
                adopted, attempt = self._adopt(claim), 0
                self._isolation.leave(turn, successor=adopted)
                turn.give_room_back()
                await asyncio.wait([adopted.finished])

    async def _wait_for_room(self, turn: ActiveTurn, attempt: int = 0) -> None:
        while True:
            if not turn.request.withdraws:
                await turn.take_room()
            if self._isolation.try_enter(turn, attempt):
                return
            turn.give_room_back()
            with self.slots.waiting():
                await self._isolation.changed()

    def _leave(self, turn: ActiveTurn) -> None:
        turn.give_room_back()
        self._isolation.leave(turn)

    def _adopt(self, lease: Lease) -> ActiveTurn:
        """Finishes the turn that a dead replica left on a thread, before the next one runs."""

        async def decide(turn: ActiveTurn) -> Outcome | None:
            try:
                return await self._worker.run(turn, lease)
            except LeaseLost:
                return None
            finally:
                self._leave(turn)

        return self._start(lease.turn.request, self.channel_to(lease.turn.request), decide)

    async def _stored(self, request: Request) -> TurnRecord | None:
        turns = await self._storage.turns(request.task_id)
        return next((turn for turn in turns if turn.request.turn_id == request.turn_id), None)


async def wait_for(turns: Iterable[ActiveTurn], timeout: float = WIND_DOWN_SECONDS) -> None:
    if tasks := [turn.finished for turn in turns]:
        await asyncio.wait(tasks, timeout=timeout)


def _is_duplicate(one: Request, other: Request) -> bool:
    """A message that comes again with another reply topic needs a reply of its own."""
    same_caller = one.route.get("reply_topic") == other.route.get("reply_topic")
    return same_caller and one.turn_id == other.turn_id


async def _deliver(turn: ActiveTurn, outcome: Outcome) -> None:
    """If the outcome cannot be sent, the caller is told so. It stays stored as it is."""
    try:
        return await turn.channel.deliver(outcome, repeated=turn.repeated)
    except TaskError as error:
        notice = outcomes.failed(str(error))
    except Exception:
        log.exception("Could not send a reply")
        notice = outcomes.failed("It could not send its answer; its log has the details.")
    try:
        await turn.channel.deliver(replace(notice, ended_at=outcome.ended_at), repeated=False)
    except Exception:
        log.exception("Could not tell the caller that the reply failed")

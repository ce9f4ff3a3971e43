"""Orders the turns on this replica, and sees that each ends with exactly one outcome."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    suppress,
)
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any

from ..errors import TaskError
from ..storage.contract import Lease, LeaseLost, StorageFull, TaskStorage
from ..tasks import Outcome, Request, TurnRecord
from . import answers, outcomes
from .admission import Admission, Ticket
from .channel import ReplyChannel
from .turn import ActiveTurn, Phase, Stopped
from .worker import Worker

log = logging.getLogger(__name__)

Observer = Callable[[ActiveTurn], AbstractContextManager[Any]]  # entered for the life of each turn
Refusal = Callable[[], Outcome | None]  # why a turn should not begin, as things stand
Decide = Callable[[ActiveTurn], Coroutine[Any, Any, None]]  # concludes the turn, or leaves it

SWEEP_SECONDS = 2
SWEEP_BATCH = 50
REDELIVERY_SECONDS = 30  # how long the sweep leaves a turn to the replica that gets its message
WIND_DOWN_SECONDS = 3  # for a stopped turn to tell its caller


class Scheduler:
    def __init__(self, storage: TaskStorage, worker: Worker, admission: Admission) -> None:
        self.standby = self.draining = self.drained = False
        self.observers: list[Observer] = []
        # By origin: how to reach the caller of a request that is known only from storage.
        self.channels: dict[str, Callable[[Request], ReplyChannel]] = {}
        self._storage, self._worker, self._admission = storage, worker, admission
        self._turns: dict[str, list[ActiveTurn]] = {}  # by task id

    def __iter__(self) -> Iterator[ActiveTurn]:
        return iter([turn for turns in self._turns.values() for turn in turns])

    def turns_of(self, task_id: str) -> list[ActiveTurn]:
        return list(self._turns.get(task_id, ()))

    def find(self, request: Request) -> ActiveTurn | None:
        turns = self._turns.get(request.task_id, ())
        return next((turn for turn in turns if turn.request.turn_id == request.turn_id), None)

    def channel_to(self, request: Request) -> ReplyChannel:
        make = self.channels.get(request.origin)
        return make(request) if make else ReplyChannel()

    def submit(
        self,
        request: Request,
        channel: ReplyChannel,
        refusal: Refusal = lambda: None,
        *,
        repeats_reply: bool = True,
    ) -> ActiveTurn:
        """Starts a turn, or adds the channel to the turn that already has this message.

        A `refusal` ends the turn without running it, unless it has begun before. If the turn has a
        stored outcome, `repeats_reply` says whether the caller gets that outcome again.
        """
        for turn in self._turns.get(request.task_id, ()):
            if (turn.request.turn_id, turn.channel.address) == (request.turn_id, channel.address):
                turn.duplicates.append(channel)
                turn.ticket.add_copy()
                return turn
        decide = partial(self._decide, refusal=refusal)
        return self._start(request, channel, decide, repeats_reply=repeats_reply)

    @asynccontextmanager
    async def cleared(self, conversation: str) -> AsyncIterator[None]:
        """Cancels the conversation's turns so far. Later ones wait until the block has ended."""
        async with self._in_order(conversation):
            arrived = (turn for turn in self if turn.phase is not Phase.ARRIVING)
            turns = [turn for turn in arrived if turn.request.conversation == conversation]
            for turn in turns:
                turn.stop("canceled")
            await _wait_for(turns)
            yield

    async def sweep(self) -> None:
        """Takes up, for as long as it runs, the turns that dead replicas left behind."""
        seen: dict[str, float] = {}
        while not self.draining:
            # Ask even when there is no room, since this also shows that the database is lost.
            room = self._admission.room_for_abandoned(SWEEP_BATCH)
            abandoned = await self._storage.abandoned(*room)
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
        await _wait_for(self)
        for turn in self:
            turn.finished.cancel()

    def _start(
        self, request: Request, channel: ReplyChannel, decide: Decide, *, repeats_reply: bool = True
    ) -> ActiveTurn:
        turn = ActiveTurn(request, channel, Ticket(self._admission, request, channel.call_depth))
        if self.drained or (self.draining and not channel.was_accepted):
            turn.stop("shutdown")
        self._turns.setdefault(request.task_id, []).append(turn)
        serving = self._serve(turn, decide, repeats_reply=repeats_reply)
        # Use a fresh context, or a request made from inside a graph would inherit the graph's turn.
        turn.finished = asyncio.create_task(serving, context=Context())
        return turn

    async def _serve(self, turn: ActiveTurn, decide: Decide, *, repeats_reply: bool) -> None:
        """The one way out for every turn, whatever goes wrong on the way."""
        answered = False
        try:
            with ExitStack() as watching:
                for observer in self.observers:
                    watching.enter_context(observer(turn))
                turn.channel.open()
                try:
                    await decide(turn)
                except asyncio.CancelledError:
                    if turn.stop_reason != "given back":
                        raise
                except StorageFull as error:  # it has no record, so nothing will run it later
                    turn.conclude(outcomes.refused("unavailable", str(error)))
                except Exception:
                    log.exception("The runtime failed on a task")
                    turn.conclude(outcomes.failed(outcomes.UNEXPLAINED))
                await turn.reply(if_repeated=repeats_reply)
                answered = turn.outcome is not None
        finally:
            self._end(turn, answered=answered)

    def _end(self, turn: ActiveTurn, *, answered: bool) -> None:
        turns = self._turns[turn.request.task_id]
        turns.remove(turn)
        if not turns:
            del self._turns[turn.request.task_id]
        turn.channel.close(answered=answered)
        for channel in turn.duplicates:
            if answered or self.draining:
                channel.close(answered=answered)
            else:  # another replica has the turn, but this message is still ours to answer
                self.submit(turn.request, channel)
        turn.end()

    async def _decide(self, turn: ActiveTurn, refusal: Refusal) -> None:
        """Concludes the turn by refusing or running it, or leaves it to another replica."""
        misaddressed = await self._find_thread(turn)
        if await self._settle(turn, refusal() or misaddressed):
            return None
        while True:
            try:
                return await self._wait_and_run(turn, refusal)
            except LeaseLost:
                log.warning("Another replica has taken the task over, or the database failed over")
                if await self._storage.was_erased(turn.request):
                    return turn.conclude(outcomes.canceled())
                turn.carry_on()
                if self.draining:
                    turn.stop("shutdown")
            except Stopped:
                if turn.goes_on_elsewhere:
                    return None
                leaving = turn.stop_reason == "shutdown"
                outcome = outcomes.shut_down() if leaving else outcomes.canceled()
                if await self._settle(turn, outcome):
                    return None
                if leaving:
                    stored = await self._stored(turn.request)
                    return turn.conclude(stored.outcome if stored else None, repeated=True)
                # It has begun before. Store the cancel, for whoever gets its lease to carry out.
                await self._storage.cancel(turn.record)
                turn.carry_on()
                turn.may_have_run = False  # which spares it the wait among the suspects

    async def _settle(self, turn: ActiveTurn, outcome: Outcome | None) -> bool:
        """Stores the outcome and concludes the turn. False with no outcome, or if it has begun."""
        if outcome and await self._storage.settle(turn.request, turn.to_store(outcome)):
            turn.conclude(turn.to_store(outcome))
        return turn.outcome is not None

    def _in_order(self, conversation: str) -> AbstractAsyncContextManager[None]:
        """Gives a lock that keeps a conversation's requests and its deletion in their order."""
        return self._admission.one_at_a_time(f"arriving {conversation}")

    async def _find_thread(self, turn: ActiveTurn) -> Outcome | None:
        """Puts the thread into the turn's request. Gives a refusal if it must be left alone."""
        async with self._in_order(turn.request.conversation):
            turn.arrive()
            request = await turn.channel.introduce(turn.request)
            try:
                turn.request = await answers.with_branch(self._storage, request)
            except TaskError as error:
                turn.request = replace(request, branch=request.turn_id)
                return outcomes.rejected(str(error))
        is_stale = await answers.is_stale(self._storage, turn.request)
        return answers.no_longer_open() if is_stale else None

    async def _wait_and_run(self, turn: ActiveTurn, refusal: Refusal) -> None:
        async with AsyncExitStack() as held:
            held.callback(turn.ticket.leave)
            async with turn.interruptible():
                await held.enter_async_context(self._admission.one_at_a_time(turn.request.thread))
                await turn.ticket.enter(needs_room=not turn.request.withdraws)
            if await self._settle(turn, refusal()):  # it may have expired while it waited
                return
            async with turn.interruptible():
                claim = await self._claim(turn)
            if isinstance(claim, TurnRecord):
                turn.conclude(claim.outcome, repeated=True)
            else:
                await self._worker.run(turn, claim)

    async def _claim(self, turn: ActiveTurn) -> Lease | TurnRecord:
        """Gives the turn's lease, or its record if it has ended before."""
        ticket, pause = turn.ticket, 0.02
        # Read the attempt first, so that a suspect waits before it claims: a claim counts as an
        # attempt until it is released, and another suspect could kill the process meanwhile.
        stored = await self._stored(turn.request) if turn.may_have_run else None
        attempt = stored.attempts + 1 if stored and not stored.outcome else 0
        while True:
            await ticket.enter(attempt, needs_room=not turn.request.withdraws)
            claim = await self._storage.claim(turn.request)
            if isinstance(claim, TurnRecord):
                return claim
            if claim is None:
                ticket.leave()
                with self._admission.waiting():  # for the replica that has the thread
                    await asyncio.sleep(pause := min(pause * 1.5, 0.25))
                continue
            attempt = 0 if claim.stopped.done() else claim.turn.attempts
            if not self._admission.suspects.try_enter(ticket, attempt):
                await claim.release()
            elif claim.turn.request.turn_id == turn.request.turn_id:
                return claim
            else:
                adopted, attempt = self._adopt(claim), 0
                ticket.leave(successor=adopted.ticket)
                await asyncio.wait([adopted.finished])

    def _adopt(self, lease: Lease) -> ActiveTurn:
        """Finishes the turn that a dead replica left on a thread, before the next one runs."""

        async def decide(turn: ActiveTurn) -> None:
            try:
                with suppress(LeaseLost):
                    await self._worker.run(turn, lease)
            finally:
                turn.ticket.leave()

        adopted = self._start(lease.turn.request, self.channel_to(lease.turn.request), decide)
        adopted.arrive()
        return adopted

    async def _stored(self, request: Request) -> TurnRecord | None:
        turns = await self._storage.turns(request.task_id)
        return next((turn for turn in turns if turn.request.turn_id == request.turn_id), None)


async def _wait_for(turns: Iterable[ActiveTurn], timeout: float = WIND_DOWN_SECONDS) -> None:
    if tasks := [turn.finished for turn in turns]:
        await asyncio.wait(tasks, timeout=timeout)

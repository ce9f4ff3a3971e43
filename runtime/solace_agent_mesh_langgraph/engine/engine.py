"""Admits requests, orders them, and sees that each gets exactly one outcome."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack
from contextvars import Context
from dataclasses import replace
from typing import Any

from ..agent.definition import Agent
from ..errors import TaskError
from ..settings.service import EngineSettings
from ..storage.contract import Lease, LeaseLost, TaskStorage
from ..tasks import Content, Outcome, Request, TurnRecord
from .caller import Caller
from .delegation import place
from .run import Run, Stopped
from .runner import Runner, failure, stopped
from .slots import Slots

log = logging.getLogger(__name__)

Observer = Callable[[Run], AbstractContextManager[Any]]  # is entered for the life of each run

SWEEP_SECONDS = 2
WIND_DOWN_SECONDS = 3  # after the grace period, for telling callers


class Engine:
    def __init__(
        self, agent: Agent, store: TaskStorage, settings: EngineSettings, scope: str
    ) -> None:
        self.agent, self.store, self.settings = agent, store, settings
        self.slots = Slots(settings.max_concurrent)
        self.draining = False
        self.observers: list[Observer] = []
        self.services: dict[str, Any] = {}
        # By origin: how to reach the caller of a request that is known only from storage.
        self.callers: dict[str, Callable[[Request], Caller]] = {}
        self._runner = Runner(agent, store, settings, scope)
        self._runs: dict[str, list[Run]] = {}

    @property
    def in_hand(self) -> int:
        return len(self._runs)

    @property
    def full(self) -> bool:
        return 0 < self.slots.capacity <= self.in_hand

    def runs(self, task_id: str) -> list[Run]:
        return list(self._runs.get(task_id, ()))

    def submit(self, request: Request, caller: Caller, verdict: Outcome | None = None) -> Run:
        """Starts on a request; a repeat of one in hand joins its run.

        A `verdict` is the outcome without running, unless the turn has begun before.
        """
        for run in self._runs.get(request.task_id, ()):
            if run.request.turn_id == request.turn_id and run.request.route == request.route:
                return run
        return self._start(request, caller, lambda run: self._decide(run, verdict))

    def interrupt(self, task_id: str, allowed: Callable[[Request], bool]) -> list[Run]:
        """Cancels the task's runs on this replica."""
        runs = [r for r in self.runs(task_id) if allowed(r.request) and r.outcome is None]
        for run in runs:
            if not run.request.withdraws:  # a repeated cancel must not cancel the first
                run.stop("canceled")
        return runs

    async def cancel(self, task_id: str, allowed: Callable[[Request], bool]) -> bool:
        """Cancels a running, waiting or paused task on any replica. False if there is none."""
        if self.interrupt(task_id, allowed):
            return True
        turns = [turn for turn in await self.store.turns(task_id) if allowed(turn.request)]
        if unfinished := [turn for turn in turns if turn.outcome is None]:
            for turn in unfinished:
                await self.store.cancel(turn)
            return True
        if turns and await self.is_paused(request := turns[-1].request):
            withdrawal = replace(
                request, message_id=f"cancel {request.turn_id}", content=Content(), withdraws=True
            )
            self.submit(replace(withdrawal, sent_at=time.time()), self._caller_of(withdrawal))
            return True
        return False

    async def is_paused(self, request: Request) -> bool:
        """Whether the question with which this turn ended is still open."""
        paused = await self.store.paused(request.conversation)
        return any(turn.request.turn_id == request.turn_id for turn in paused)

    async def erase(self, conversation: str) -> None:
        runs = [run for run in self._all() if run.request.conversation == conversation]
        for run in runs:
            run.stop("canceled")
        await _finished(runs, WIND_DOWN_SECONDS)
        branches = [turn.request.thread for turn in await self.store.paused(conversation)]
        await self.store.erase(conversation)
        for thread in {conversation, *branches}:
            await self._runner.forget(thread)

    async def sweep(self) -> None:
        """Takes up, for as long as it runs, the turns that dead replicas left behind."""
        while not self.draining:
            room = min(self.slots.capacity - self.in_hand, 50) if self.slots.limit else 50
            for request in await self.store.abandoned(room) if room > 0 else ():
                in_hand = (run.request.turn_id for run in self.runs(request.task_id))
                if request.origin in self.callers and request.turn_id not in in_hand:
                    self.submit(request, self._caller_of(request))
            await asyncio.sleep(SWEEP_SECONDS)

    async def drain(self, grace: float) -> None:
        """Lets the runs in hand finish, then fails or hands back those that have not."""
        self.draining = True
        await _finished(self._all(), grace)
        if unfinished := self._all():
            log.warning("Stopping %d tasks that outlasted the grace period", len(unfinished))
            for run in unfinished:
                run.stop("shutdown")
            await _finished(unfinished, WIND_DOWN_SECONDS)
        for run in self._all():
            run.finished.cancel()

    def _start(self, request: Request, caller: Caller, decide: Callable[[Run], Any]) -> Run:
        run = Run(request, caller, self.slots, self.services)
        if self.draining:
            run.stop("shutdown")
        self._runs.setdefault(request.task_id, []).append(run)
        # A fresh context, or a request made from inside a graph would inherit that graph's run.
        run.finished = asyncio.create_task(self._serve(run, decide), context=Context())
        return run

    async def _serve(self, run: Run, decide: Callable[[Run], Any]) -> None:
        try:
            with ExitStack() as watching:
                for observer in self.observers:
                    watching.enter_context(observer(run))
                try:
                    run.outcome = await decide(run)
                except Exception:
                    log.exception("The runtime failed on a task")
                    run.outcome = failure("The agent ran into an error; its log has the details.")
                if run.outcome and not (run.repeated and run.request.withdraws):
                    await run.caller.deliver(run.outcome, repeated=run.repeated)
        finally:
            runs = self._runs[run.request.task_id]
            runs.remove(run)
            if not runs:
                del self._runs[run.request.task_id]

    async def _decide(self, run: Run, verdict: Outcome | None) -> Outcome | None:
        request = run.request
        if request.delegator is not None and request.branch is None:
            try:
                async with self.slots.thread(f"placing {request.conversation}"):
                    run.request = place(request, await self.store.paused(request.conversation))
            except TaskError as error:
                run.request = replace(request, branch=request.turn_id)
                verdict = verdict or Outcome("rejected", Content(str(error)))
        if verdict and await self.store.settle(run.request, verdict):
            return verdict
        while True:
            try:
                return await self._wait_and_run(run)
            except LeaseLost:
                log.warning("Another replica has taken the task over")
                turns = await self.store.turns(request.task_id)
                if all(turn.request.turn_id != request.turn_id for turn in turns):
                    return stopped("canceled")  # its conversation was erased
                run.stop_reason = "shutdown" if self.draining else None
            except Stopped:
                if run.stop_reason == "shutdown" and run.caller.comes_back:
                    return None
                if await self.store.settle(run.request, outcome := stopped(run.stop_reason)):
                    return outcome
                if run.stop_reason == "shutdown":
                    return await self._stored_outcome(run)
                await self.store.cancel(TurnRecord(run.request))
                run.stop_reason = None  # whoever holds the turn ends it

    async def _wait_and_run(self, run: Run) -> Outcome | None:
        async with AsyncExitStack() as held:
            held.callback(run.give_slot_back)
            async with run.interruptible():
                await held.enter_async_context(self.slots.thread(run.request.thread))
                claim = await self._claim(run, held)
            if isinstance(claim, TurnRecord):
                run.repeated = True
                return claim.outcome
            return await self._runner.run(run, claim)

    async def _claim(self, run: Run, held: AsyncExitStack) -> Lease | TurnRecord:
        pause, apart = 0.02, False
        while True:
            if not run.request.withdraws:
                await run.take_slot()
            claim = await self.store.claim(run.request)
            if claim is None:
                run.give_slot_back()
                with self.slots.waiting():
                    await asyncio.sleep(pause := min(pause * 1.5, 0.25))
            elif isinstance(claim, TurnRecord):
                return claim
            elif 1 < claim.turn.attempts == self.settings.max_attempts and not apart:
                # One at a time, or a request that kills replicas would fail all that ran beside it.
                await claim.release()
                run.give_slot_back()
                await held.enter_async_context(self.slots.thread("last attempts"))
                apart = True
            elif claim.turn.request.turn_id == run.request.turn_id:
                return claim
            else:
                run.give_slot_back()
                await asyncio.wait([self._adopt(claim).finished])

    def _adopt(self, lease: Lease) -> Run:
        """Finishes the turn that a dead replica left on a thread, before the next one runs."""

        async def decide(run: Run) -> Outcome | None:
            try:
                return await self._runner.run(run, lease)
            except LeaseLost:
                return None
            finally:
                run.give_slot_back()

        return self._start(lease.turn.request, self._caller_of(lease.turn.request), decide)

    async def _stored_outcome(self, run: Run) -> Outcome | None:
        run.repeated = True
        turns = await self.store.turns(run.request.task_id)
        return next((t.outcome for t in turns if t.request.turn_id == run.request.turn_id), None)

    def _caller_of(self, request: Request) -> Caller:
        make = self.callers.get(request.origin)
        return make(request) if make else Caller()

    def _all(self) -> list[Run]:
        return [run for runs in self._runs.values() for run in runs]


async def _finished(runs: Iterable[Run], timeout: float) -> None:
    if tasks := [run.finished for run in runs]:
        await asyncio.wait(tasks, timeout=timeout)

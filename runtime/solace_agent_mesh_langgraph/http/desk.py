"""A2A's tasks, kept by the engine: taken in, looked up, followed and canceled."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from a2a.utils.errors import (
    TaskNotCancelableError,
    TaskNotFoundError,
)

from ..engine.engine import Engine
from ..engine.run import Run
from ..engine.runner import failure
from ..settings.http import HttpSettings
from ..tasks import MAX_CALL_DEPTH, Content, Outcome, Request, TurnRecord
from .audience import Audience, News, Reporter
from .calls import Busy, ListTasks, Send
from .dialect import state_of
from .inbound import ORIGIN, first_request, next_request
from .push import Webhooks

POLL_SECONDS = 0.5  # for a task that another replica runs
CANCEL_SECONDS = 5
CLOSE_SECONDS = 2

Result = TypeVar("Result")


def is_over(turn: TurnRecord) -> bool:
    return turn.outcome is not None and turn.outcome.state != "input-required"


class Desk:
    """A task is the list of its turns, oldest first."""

    def __init__(self, engine: Engine, settings: HttpSettings) -> None:
        self.audience = Audience()
        self.webhooks = Webhooks(engine.store, settings.push_hosts)
        self._engine, self._store, self._user = engine, engine.store, settings.user
        self._chores: set[asyncio.Task[Any]] = set()
        self._admitting = 0
        self._open = False

    @property
    def ready(self) -> bool:
        return self._open and self._store.ready

    async def start(self) -> None:
        self._engine.callers[ORIGIN] = self._reporter
        self._open = True

    async def stop_taking(self) -> None:
        """Sends are refused from now on because the engine drains; the other methods go on."""

    async def close(self) -> None:
        self._open = False
        self.audience.dismiss()
        if self._chores:
            await asyncio.wait(self._chores, timeout=CLOSE_SECONDS)
        for chore in self._chores:
            chore.cancel()
        await self.webhooks.close()

    async def send(self, send: Send, trace: dict[str, str]) -> tuple[list[TurnRecord], Run | None]:
        """Gives the task as it stands, and the run that will end the message's turn, if any."""
        turns = await self.load(send.task_id) if send.task_id else []
        route = {"streams": send.streaming or not send.blocking, "trace": trace}
        if not turns:
            request = await first_request(send, route, self._user, self._store)
        elif (request := next_request(send, route, turns)) is turns[-1].request:
            return turns, self.run_of(request)
        if run := self.run_of(request):
            return [*turns, TurnRecord(run.request, run.outcome, run.attempt)], run
        self._check_room()
        self._admitting += 1
        # Once it may be in storage it has to reach the engine, whether or not the caller waits.
        run = await asyncio.shield(self._spawn(self._admit(request, send)))
        return [*turns, TurnRecord(request)], run

    async def load(self, task_id: str) -> list[TurnRecord]:
        turns = await self._turns(task_id)
        last = turns[-1]
        if state_of(last) != "input-required" or await self._engine.is_paused(last.request):
            return turns
        if len(await self._turns(task_id)) == len(turns):
            # Nothing else would ever end a task whose question was answered under another id.
            closing = replace(
                last.request,
                message_id=f"close {last.request.turn_id}",
                content=Content(),
                withdraws=True,
                sent_at=time.time(),
            )
            reason = Content("The conversation went on in another task.")
            if await self._store.settle(closing, Outcome("canceled", reason)):
                self._notify(closing)
        return await self._turns(task_id)

    async def page(self, asked: ListTasks) -> tuple[list[list[TurnRecord]], int]:
        found, total = await self._last_turns(asked)
        asking = [turn.request for turn in found if state_of(turn) == "input-required"]
        if answered := [each for each in asking if not await self._engine.is_paused(each)]:
            for request in answered:
                await self.load(request.task_id)  # which ends it
            found, total = await self._last_turns(asked)
        if asked.history_length or asked.with_artifacts:
            return [await self._turns(turn.request.task_id) for turn in found], total
        return [[turn] for turn in found], total

    async def cancel(self, task_id: str) -> list[TurnRecord]:
        turns = await self.load(task_id)
        if not is_over(turns[-1]):
            with self.audience.seat(task_id) as seat:
                await self._engine.cancel(task_id, self._is_ours)
                deadline = time.monotonic() + CANCEL_SECONDS
                while not is_over((turns := await self.load(task_id))[-1]):
                    if time.monotonic() > deadline:
                        return turns  # its replica is dead; the next to take it up will end it
                    with suppress(TimeoutError):
                        await asyncio.wait_for(seat.get(), POLL_SECONDS / 5)
            if state_of(turns[-1]) == "canceled":
                return turns
        raise TaskNotCancelableError(f"The task has already ended as {state_of(turns[-1])}.")

    async def follow(self, seat: asyncio.Queue[News], last: TurnRecord) -> AsyncIterator[News]:
        """The news up to the next ending after `last`. None means only that time is passing."""
        task_id = last.request.task_id
        known = last.request.turn_id if last.outcome else None
        while True:
            try:
                async with asyncio.timeout(POLL_SECONDS):
                    news = await seat.get()
                if news is None:
                    return
            except TimeoutError:
                news = None
                if not self._engine.runs(task_id) and self.ready:
                    news = (await self.load(task_id))[-1]
            if not isinstance(news, TurnRecord):
                yield news
            elif news.outcome and news.request.turn_id != known:
                yield news
                return
            else:
                yield None

    def catch_up(self, run: Run, seat: asyncio.Queue[News]) -> None:
        """Gives a seat that was taken just now what its run has said before."""
        if isinstance(run.caller, Reporter):
            for news in run.caller.so_far():
                seat.put_nowait(news)
        if run.outcome:
            seat.put_nowait(TurnRecord(run.request, run.outcome))

    def run_of(self, request: Request) -> Run | None:
        runs = self._engine.runs(request.task_id)
        return next((run for run in runs if run.request.turn_id == request.turn_id), None)

    def _check_room(self) -> None:
        if self._engine.draining:
            raise Busy("The agent is shutting down. Send the request again.")
        if 0 < self._engine.slots.capacity <= self._engine.in_hand + self._admitting:
            raise Busy("The agent is at SAM_MAX_CONCURRENT_REQUESTS. Send the request again.")

    async def _admit(self, request: Request, send: Send) -> Run:
        try:
            if send.webhook:
                await self.webhooks.set(request, send.webhook)
            await self._store.accept(request)
        finally:
            self._admitting -= 1
        depth = request.metadata.get("callDepth")
        verdict = None
        if isinstance(depth, int | float) and depth > MAX_CALL_DEPTH:
            verdict = failure(f"Agents have called one another more than {MAX_CALL_DEPTH} deep.")
        return self._engine.submit(request, self._reporter(request), verdict)

    async def _last_turns(self, asked: ListTasks) -> tuple[list[TurnRecord], int]:
        return await self._store.tasks(
            ORIGIN,
            self._user,
            context_id=asked.context_id,
            state=asked.state,
            changed_after=asked.changed_after,
            offset=asked.offset,
            limit=asked.page_size,
        )

    async def _turns(self, task_id: str) -> list[TurnRecord]:
        if turns := [t for t in await self._store.turns(task_id) if self._is_ours(t.request)]:
            return turns
        raise TaskNotFoundError("Task not found.")

    def _is_ours(self, request: Request) -> bool:
        return request.origin == ORIGIN and request.user_id == self._user

    def _reporter(self, request: Request) -> Reporter:
        return Reporter(request, self.audience, self._notify, durable=self._store.durable)

    def _notify(self, request: Request) -> None:
        if self.webhooks.enabled:
            self._spawn(self.webhooks.notify(request, self._turns))

    def _spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        chore = asyncio.create_task(work)
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)
        return chore

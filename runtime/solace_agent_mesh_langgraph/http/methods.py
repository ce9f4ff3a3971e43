"""Answers each A2A call with a result, or with a stream of them."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from a2a.utils.errors import TaskNotFoundError, UnsupportedOperationError

from ..engine.events import Began, Delta, Status
from ..engine.run import Run
from ..tasks import TurnRecord
from . import calls
from .audience import News
from .calls import Busy, Call, Json
from .desk import Desk, is_over
from .dialect import Dialect, state_of

STORAGE_SECONDS = 10
KEEP_ALIVE_SECONDS = 15  # proxies close a stream that is silent for long

Stream = AsyncGenerator[Json | None, None]  # None is a sign of life


class Methods:
    def __init__(self, desk: Desk, dialect: Dialect) -> None:
        self._desk, self._dialect = desk, dialect

    async def answer(self, call: Call, trace: dict[str, str]) -> Any:
        if not self._desk.ready:
            raise Busy("The agent is starting, or its database is away. Send the request again.")
        if isinstance(call, calls.Send):
            return (
                self._send_and_stream(call, trace)
                if call.streaming
                else await self._send(call, trace)
            )
        if isinstance(call, calls.Subscribe):
            return self._subscribe(call.task_id)
        async with _in_time():
            if isinstance(call, calls.ListTasks):
                return await self._list(call)
            if isinstance(call, calls.Get):
                turns = await self._desk.load(call.task_id)
                return self._dialect.task(turns, call.history_length)
            if isinstance(call, calls.Cancel):
                return self._dialect.task(await self._desk.cancel(call.task_id), 0)
            return await self._webhook(call)

    async def _take(self, send: calls.Send, trace: Json) -> tuple[list[TurnRecord], Run | None]:
        if send.webhook:
            self._desk.webhooks.check(send.webhook)
        async with _in_time():
            return await self._desk.send(send, trace)

    async def _send(self, send: calls.Send, trace: Json) -> Json:
        turns, run = await self._take(send, trace)
        task_id = turns[-1].request.task_id
        if send.blocking and run:
            await asyncio.wait([run.finished])
            turns[-1] = TurnRecord(run.request, run.outcome, run.attempt)
        elif send.blocking and not turns[-1].outcome:
            with self._desk.audience.seat(task_id) as seat:
                async for news in self._desk.follow(seat, turns[-1]):
                    if isinstance(news, TurnRecord):
                        turns[-1] = news
        if run and run.repeated and self._desk.ready:  # the task may have had turns since
            async with _in_time():
                turns = await self._desk.load(task_id)
        return self._dialect.event("task", self._dialect.task(turns, send.history_length or 0))

    async def _send_and_stream(self, send: calls.Send, trace: Json) -> Stream:
        turns, run = await self._take(send, trace)
        with self._desk.audience.seat(turns[-1].request.task_id) as seat:
            if run:
                self._desk.catch_up(run, seat)
            yield self._dialect.event("task", self._dialect.task(turns, send.history_length or 0))
            if turns[-1].outcome:
                yield self._dialect.final_status(turns[-1])
                return
            async for update in self._updates(seat, turns[-1]):
                yield update

    async def _subscribe(self, task_id: str) -> Stream:
        async with _in_time():
            turns = await self._desk.load(task_id)
        last = turns[-1]
        if is_over(last) and self._dialect.subscribes_ahead:
            raise UnsupportedOperationError(f"The task has ended as {state_of(last)}. Get it.")
        with self._desk.audience.seat(task_id) as seat:
            if not last.outcome and (run := self._desk.run_of(last.request)):
                self._desk.catch_up(run, seat)
            yield self._dialect.event("task", self._dialect.task(turns, 0))
            if last.outcome and not self._dialect.subscribes_ahead:
                yield self._dialect.final_status(last)
                return
            async for update in self._updates(seat, last):
                yield update

    async def _updates(self, seat: asyncio.Queue[News], last: TurnRecord) -> Stream:
        dialect, request = self._dialect, last.request
        streamed: list[str] = []
        alive_at = time.monotonic()
        async for news in self._desk.follow(seat, last):
            match news:
                case Began():
                    yield dialect.working(request)
                case Status(text):
                    yield dialect.working(request, text)
                case Delta(text):
                    yield dialect.chunk(request, text, append=bool(streamed))
                    streamed.append(text)
                case TurnRecord():
                    for update in dialect.ending(news, "".join(streamed)):
                        yield update
                case None if time.monotonic() - alive_at > KEEP_ALIVE_SECONDS:
                    alive_at = time.monotonic()
                    yield None

    async def _list(self, asked: calls.ListTasks) -> Json:
        found, total = await self._desk.page(asked)
        tasks = [self._dialect.task(turns, asked.history_length) for turns in found]
        for task in tasks:
            artifacts = task.pop("artifacts", [])
            task |= {"artifacts": artifacts} if asked.with_artifacts else {}
        reached = asked.offset + len(tasks)
        return {
            "tasks": tasks,
            "nextPageToken": str(reached) if reached < total else "",
            "pageSize": asked.page_size,
            "totalSize": total,
        }

    async def _webhook(self, call: calls.AboutTask) -> Any:
        webhooks, dialect = self._desk.webhooks, self._dialect
        webhooks.check_enabled()
        task = (await self._desk.load(call.task_id))[0].request
        if isinstance(call, calls.SetWebhook):
            webhooks.check(call.webhook)
            return dialect.webhook(call.task_id, await webhooks.set(task, call.webhook))
        if isinstance(call, calls.DeleteWebhook):
            await webhooks.delete(task, call.webhook_id)
            return dialect.nothing
        found = await webhooks.of(task)
        written = {name: dialect.webhook(call.task_id, each) for name, each in found.items()}
        if not isinstance(call, calls.GetWebhook):
            return dialect.webhooks(list(written.values()))
        if (name := call.webhook_id or next(iter(written), "")) not in written:
            raise TaskNotFoundError("The task has no such webhook.")
        return written[name]


@asynccontextmanager
async def _in_time() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(STORAGE_SECONDS):
            yield
    except TimeoutError:
        raise Busy("The database is away. Send the request again, with the same ids.") from None

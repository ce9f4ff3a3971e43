"""Answers each A2A method with a result, or with a stream of them."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Any

from ..engine.channel import Began, Delta, Status
from ..engine.service import Turns
from ..engine.turn import ActiveTurn
from ..errors import TaskError, Unavailable
from ..protocol import jsonrpc, methods
from ..protocol.encoder import TaskEncoder
from ..protocol.jsonrpc import Json, RpcError
from ..protocol.methods import Method, SendMessage
from ..tasks import Content, Requester, Route, TurnRecord
from .callers import Access, Action
from .transport import ORIGIN, HttpTransport, first_request, next_request

STORAGE_SECONDS = 10
DATABASE_AWAY = "The database is away. Send the request again, with the same ids."

Stream = AsyncGenerator[Json | None, None]  # None asks for a keep-alive comment


class Handler:
    """Serves one HTTP request."""

    def __init__(
        self,
        transport: HttpTransport,
        encoder: TaskEncoder,
        access: Access,
        trace: dict[str, str],
        *,
        before_drain: bool,
    ) -> None:
        self._before_drain = before_drain
        self._transport, self._encoder = transport, encoder
        self._engine, self._service = transport.engine, transport.engine.service
        self._access, self._user_id, self._trace = access, access.user_id, trace
        self._requester = Requester(ORIGIN, access.user_id)

    async def answer(self, method: Method) -> Any:
        if not self._transport.ready:
            raise Unavailable(
                "The agent is starting, waits for another copy, or has lost its database. "
                "Send the request again."
            )
        if isinstance(method, SendMessage):
            return self._send_and_stream(method) if method.streaming else await self._send(method)
        if isinstance(method, methods.Subscribe):
            return self._subscribe(method.task_id)
        async with _in_time():
            if isinstance(method, methods.ListTasks):
                return await self._list(method)
            if isinstance(method, methods.GetTask):
                return self._encoder.task(await self._get(method.task_id), method.history_length)
            if isinstance(method, methods.CancelTask):
                return self._encoder.task(await self._cancel(method.task_id), 0)
            return await self._push_configs(method)

    async def _get(self, task_id: str, action: Action | None = "read") -> Turns:
        turns = await self._service.get_current(task_id, self._requester)
        if turns and (not action or await self._access.allows(action, turns[-1].request)):
            return turns
        raise RpcError(jsonrpc.TASK_NOT_FOUND, "Task not found.")

    async def _accept(self, send: SendMessage) -> tuple[Turns, ActiveTurn | None]:
        """Gives the task as it stands, and the turn that the message has begun, if any."""
        turns, turn = await self._submit(send)
        # Drop the message, or each retry of it would wait for the task with a copy in memory.
        send.content, send.metadata = Content(), {}
        return turns if send.history_length else _without_messages(turns), turn

    async def _submit(self, send: SendMessage) -> tuple[Turns, ActiveTurn | None]:
        route = Route(streams=send.streaming or not send.blocking, trace=self._trace)
        notifier = self._transport.notifier
        if send.push_config:
            notifier.check(send.push_config)
        async with _in_time():
            turns = await self._get(send.task_id, None) if send.task_id else []
            if not turns:
                request = first_request(send, route, self._user_id, self._engine.secret)
            elif (answer := next_request(send, route, turns)) is None:
                return await self._get(send.task_id), None
            else:
                request = answer
            request = await self._access.admit(request, self._service)
            push = send.push_config and await notifier.admit(request, send.push_config)
            try:
                turn = await self._service.accept(
                    request, push, self._access.user, despite_drain=self._before_drain
                )
            except TaskError as error:
                raise RpcError(jsonrpc.INVALID_PARAMS, str(error)) from None
        return [*turns, TurnRecord(turn.request)], turn

    async def _send(self, send: SendMessage) -> Json:
        with self._transport.open_call(self._user_id):
            turns, turn = await self._accept(send)
            if send.blocking and turn:
                await asyncio.wait(
                    [turn.finished, turn.outage.overdue], return_when=asyncio.FIRST_COMPLETED
                )
                if not turn.finished.done():
                    raise Unavailable(DATABASE_AWAY)
                turns[-1] = turn.record
            elif send.blocking and not turns[-1].outcome:
                async with aclosing(self._service.subscribe(turns[-1])) as events:
                    async for event in events:
                        if isinstance(event, TurnRecord):
                            turns[-1] = event
            if turn and turn.repeated and self._transport.ready:  # it may have had later turns
                async with _in_time():
                    turns = await self._get(turn.request.task_id, None)
            return self._encoder.task_event(turns, send.history_length or 0)

    async def _send_and_stream(self, send: SendMessage) -> Stream:
        with self._transport.open_call(self._user_id):
            turns, turn = await self._accept(send)
            yield self._encoder.task_event(turns, send.history_length or 0)
            if turns[-1].outcome:
                yield self._encoder.final_status(turns[-1])
                return
            async with aclosing(self._updates(turns[-1], turn, from_sam=send.from_sam)) as updates:
                async for update in updates:
                    yield update

    async def _subscribe(self, task_id: str) -> Stream:
        with self._transport.open_call(self._user_id):
            async with _in_time():
                turns = _without_messages(await self._get(task_id))
            # In 1.0 a subscription is to what is yet to come, so it waits while a task is paused.
            last, looks_ahead = turns[-1], self._encoder.form == "1.0"
            if last.ends_task and looks_ahead:
                reason = f"The task has ended as {last.state}. Get it."
                raise RpcError(jsonrpc.UNSUPPORTED_OPERATION, reason)
            yield self._encoder.task_event(turns)
            if last.outcome and not looks_ahead:
                yield self._encoder.final_status(last)
                return
            async with aclosing(self._updates(last, None)) as updates:
                async for update in updates:
                    yield update

    async def _updates(
        self, last: TurnRecord, turn: ActiveTurn | None, *, from_sam: bool = False
    ) -> Stream:
        encoder, request = self._encoder, last.request
        streamed: list[str] = []
        async with aclosing(self._service.subscribe(last, turn)) as events:
            async for event in events:
                match event:
                    case Began():  # after a takeover too, when the next chunk replaces the text
                        streamed.clear()
                        yield encoder.working(request)
                    case Status(text):
                        yield encoder.working(request, text)
                    case Delta(text):
                        yield encoder.chunk(request, text, append=bool(streamed))
                        streamed.append(text)
                    case TurnRecord():
                        for update in encoder.ending(event, "".join(streamed) if from_sam else ""):
                            yield update
                    case None if turn and turn.outage.overdue.done():
                        raise Unavailable(DATABASE_AWAY)
                    case None:
                        yield None

    async def _cancel(self, task_id: str) -> Turns:
        turns = await self._get(task_id, "update")
        if await self._service.cancel(task_id, self._requester):
            turns = await self._service.wait_for_end(task_id, self._requester) or turns
            # A task whose replica is dead has not ended yet. The replica that takes it up ends it.
            if turns[-1].state == "canceled" or not turns[-1].ends_task:
                return turns
        reason = f"The task has already ended as {turns[-1].state}."
        raise RpcError(jsonrpc.TASK_NOT_CANCELABLE, reason)

    async def _list(self, asked: methods.ListTasks) -> Json:
        is_listed = await self._access.listing(asked)
        found, total = await self._service.list_tasks(
            ORIGIN,
            self._user_id,
            context_id=asked.context_id,
            state=asked.state,
            changed_after=asked.changed_after,
            offset=asked.offset,
            limit=asked.page_size,
        )
        tasks = []
        for last in [each for each in found if is_listed(each.request)]:
            needs_all = asked.history_length or asked.with_artifacts
            turns = needs_all and await self._service.get(last.request.task_id, self._requester)
            tasks.append(task := self._encoder.task(turns or [last], asked.history_length))
            artifacts = task.pop("artifacts", [])
            task |= {"artifacts": artifacts} if asked.with_artifacts else {}
        reached = asked.offset + len(found)
        return {
            "tasks": tasks,
            "nextPageToken": str(reached) if reached < total else "",
            "pageSize": asked.page_size,
            "totalSize": total - (len(found) - len(tasks)),
        }

    async def _push_configs(self, method: methods.AboutTask) -> Any:
        notifier, stored, encoder = self._transport.notifier, self._engine.push, self._encoder
        notifier.check_enabled()
        changes = isinstance(method, methods.SetPushConfig | methods.DeletePushConfig)
        task = (await self._get(method.task_id, "update" if changes else "read"))[0].request
        if isinstance(method, methods.SetPushConfig):
            notifier.check(method.config)
            config = await notifier.admit(task, method.config)
            await stored.set_push_config(task, config)
            return encoder.push_config(method.task_id, config)
        if isinstance(method, methods.DeletePushConfig):
            await stored.delete_push_config(task, method.config_id)
            return encoder.no_result()
        configs = await stored.push_configs(task)
        if not isinstance(method, methods.GetPushConfig):
            return encoder.push_configs(method.task_id, list(configs.values()))
        if (config_id := method.config_id or next(iter(configs), "")) not in configs:
            raise RpcError(jsonrpc.TASK_NOT_FOUND, "The task has no such webhook.")
        return encoder.push_config(method.task_id, configs[config_id])


def _without_messages(turns: Turns) -> Turns:
    return [replace(turn, request=turn.request.without_message()) for turn in turns]


@asynccontextmanager
async def _in_time() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(STORAGE_SECONDS):
            yield
    except TimeoutError:
        raise Unavailable(DATABASE_AWAY) from None

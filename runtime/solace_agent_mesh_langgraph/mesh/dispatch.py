"""Decides what each message on the agent's queue asks for, and when it is done with."""

import asyncio
import logging
import time
from dataclasses import replace

from ..engine.runner import failure, stopped
from ..tasks import MAX_CALL_DEPTH, Outcome, Request, TurnRecord
from . import forms, rpc
from .cancels import Cancels, may_touch
from .inbound import ORIGIN, read_request, reply_topic, user_of, whole_number
from .outbound import Shapes
from .reply import Link, Reply
from .rpc import Call, RpcError
from .solace import Message
from .topics import Topics

log = logging.getLogger(__name__)

CANCEL_ANSWER_SECONDS = 3


class Dispatcher:
    def __init__(self, link: Link, topics: Topics, ttl_ms: int) -> None:
        self.cancels = Cancels(link, topics)
        self._link, self._engine, self._topics = link, link.engine, topics
        self._ttl_ms = ttl_ms

    def on_request(self, message: Message) -> None:
        """Never waits, so that turns reach the engine in the order in which they came."""
        try:
            self._dispatch(message)
        except RpcError as error:
            self._refuse(message, error)
        except Exception:
            log.exception("Could not read a request")
            self._refuse(message, RpcError(rpc.INTERNAL_ERROR, "The request could not be read."))

    def _dispatch(self, message: Message) -> None:
        call = rpc.read_call(message.payload, self._engine.settings.max_request_bytes)
        if call is None:
            message.ack()
        elif call.method in ("tasks/get", "tasks/cancel"):
            if not rpc.is_id(call.params.get("id")):
                raise call.invalid("id must name a task")
            self._link.spawn(self._on_task(call, message))
        elif call.method not in ("message/send", "message/stream"):
            known = "message/send, message/stream, tasks/get and tasks/cancel"
            raise RpcError(
                rpc.METHOD_NOT_FOUND, f"Unknown method. This agent has {known}.", call.id
            )
        elif response := forms.response_in(call.params):
            self._link.spawn(self._on_form(call, response, message))
        else:
            self._on_message(read_request(call, message, self._topics), message)

    def _on_message(self, request: Request, message: Message) -> None:
        if request.route["reply_topic"] is None:
            raise RpcError(rpc.INVALID_REQUEST, "Its replyTo is not a topic.")
        canceled = self.cancels.came_first(request)
        verdict = stopped("canceled") if canceled else self._reason_not_to_run(request, message)
        told = canceled and not message.redelivered
        reply = Reply(self._link, request, message.properties, told_of_cancel=told)
        self._submit(request, reply, message, verdict)

    def _reason_not_to_run(self, request: Request, message: Message) -> Outcome | None:
        if (whole_number(message.properties.get("callDepth")) or 0) > MAX_CALL_DEPTH:
            return failure(f"Agents have called one another more than {MAX_CALL_DEPTH} deep.")
        if self._ttl_ms and (time.time() - request.sent_at) * 1000 > self._ttl_ms:
            return failure(f"It expired after {self._ttl_ms} ms in the queue, and was not run.")
        return None

    def _submit(
        self, request: Request, reply: Reply, message: Message, verdict: Outcome | None = None
    ) -> None:
        run = self._engine.submit(request, reply, verdict)
        if run.caller is reply:
            reply.keep_alive()

        def settle(finished: asyncio.Task[None]) -> None:
            reply.fall_silent()
            if finished.cancelled() or finished.exception():
                return
            if run.outcome:
                message.ack()
            elif not self._engine.draining:  # it had joined a run that another replica took over
                self._submit(request, reply, message, verdict)

        run.finished.add_done_callback(settle)

    async def _on_form(self, call: Call, response: dict[str, object], message: Message) -> None:
        """A form's answer has no topics of its own: it goes on with those of its task."""
        task_id = str(call.params["message"].get("taskId") or call.id)
        turns = await self._turns(task_id, message)
        asked = {turn.request.turn_id: turn.request for turn in turns}
        request = asked.get(str(response.get("request_id")))
        if request and response.get("status") == "cancelled":
            if await self._engine.is_paused(request):
                await self.cancels.cancel(task_id, message)
        elif request:
            answer = replace(
                request,
                message_id=f"answer {request.turn_id}",
                content=forms.answer_in(response.get("data")),
                metadata=request.metadata | {"invoked_with_artifacts": None},
                sent_at=time.time(),
            )
            resumed = message.redelivered and answer.turn_id in asked
            if resumed or await self._engine.is_paused(request):
                self._submit(answer, Reply(self._link, answer, message.properties), message)
                return
        message.ack()

    async def _on_task(self, call: Call, message: Message) -> None:
        task_id = str(call.params["id"])
        if call.method == "tasks/cancel":
            await self.cancels.cancel(task_id, message)
            if not message.properties.get("replyTo"):  # SAM's own cancels expect no answer
                message.ack()
                return
        turn = await self._latest(task_id, message)
        deadline = time.monotonic() + CANCEL_ANSWER_SECONDS
        while call.method == "tasks/cancel" and _open(turn) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
            turn = await self._latest(task_id, message)
        if turn is None:
            self._refuse(message, RpcError(rpc.TASK_NOT_FOUND, "Task not found.", call.id))
            return
        if call.method == "tasks/cancel":
            if turn.request.route["reply_topic"] == message.properties["replyTo"]:
                message.ack()  # the task's own ending is the answer
                return
            if not _open(turn) and turn.outcome and turn.outcome.state != "canceled":
                reason = "The task has already ended."
                self._refuse(message, RpcError(rpc.TASK_NOT_CANCELABLE, reason, call.id))
                return
        task = Shapes(self._engine.agent.name, turn.request).snapshot(turn)
        self._answer(message, rpc.response(call.id, task))

    async def _latest(self, task_id: str, message: Message) -> TurnRecord | None:
        user = user_of(message.properties)
        for run in self._engine.runs(task_id):
            if run.request.origin == ORIGIN and run.request.user_id == user:
                return TurnRecord(run.request, run.outcome, run.attempt)
        turns = [t for t in await self._turns(task_id, message) if t.request.user_id == user]
        return turns[-1] if turns else None

    async def _turns(self, task_id: str, message: Message) -> list[TurnRecord]:
        turns = await self._engine.store.turns(task_id)
        return [turn for turn in turns if may_touch(message.properties, turn.request)]

    def _refuse(self, message: Message, error: RpcError) -> None:
        log.warning("Refused a request (%d): %s", error.code, error)
        self._answer(message, error.encode())

    def _answer(self, message: Message, payload: bytes) -> None:
        if topic := reply_topic(message.properties, self._topics):
            self._link.connection.publish(topic, payload)
        message.ack()


def _open(turn: TurnRecord | None) -> bool:
    return turn is not None and (turn.outcome is None or turn.outcome.state == "input-required")

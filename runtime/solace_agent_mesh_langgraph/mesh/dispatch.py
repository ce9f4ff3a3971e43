"""Decodes each message on the agent's queue, and hands it to the service."""

import logging
from collections.abc import Coroutine
from typing import Any

from ..engine.answers import answer_to
from ..protocol import jsonrpc
from ..protocol.jsonrpc import Json, NotARequest, RpcCall, RpcError, RpcId
from ..tasks import Request, Requester, TurnRecord
from . import forms, sessions
from .backlog import Backlog
from .context import MeshContext
from .inbound import ORIGIN, read_request, reply_topic, requester_of, task_ids, user_of
from .outbound import SamEncoder
from .reply import MeshChannel
from .solace import Message

log = logging.getLogger(__name__)

_METHODS = "message/send, message/stream, tasks/get and tasks/cancel"


class Dispatcher:
    def __init__(self, mesh: MeshContext) -> None:
        self.backlog = Backlog(mesh)
        self._mesh, self._service = mesh, mesh.service
        self._was_full = False

    def on_message(self, message: Message) -> None:
        """Never waits, so that turns reach the service in the order in which they came."""
        if message.topic.startswith(self._mesh.topics.session_event("")):
            self._start(sessions.on_session_event(self._mesh, message), message, None)
            return
        rpc_id = None
        try:
            call = jsonrpc.read_call(message.payload, self._service.settings.max_request_bytes)
            rpc_id = call.id
            self._dispatch(call, message)
        except NotARequest:
            message.ack()
        except Exception as error:
            self._refuse(message, rpc_id, error)

    def _dispatch(self, call: RpcCall, message: Message) -> None:
        if call.method in ("tasks/get", "tasks/cancel"):
            jsonrpc.require(jsonrpc.is_id(call.params.get("id")), "id must name a task")
            handle = self._get if call.method == "tasks/get" else self._cancel
            self._start(handle(call, message), message, call.id)
        elif call.method not in ("message/send", "message/stream"):
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"Unknown method. This agent has {_METHODS}.")
        elif response := forms.response_in(call.params):
            self._start(self._answer_form(call, response, message), message, call.id)
        else:
            waited = self._was_full or message.redelivered
            request = read_request(call, message, self._mesh.topics, may_have_waited=waited)
            self._submit(request, message)

    def _submit(self, request: Request, message: Message) -> None:
        channel, ttl_ms = (
            MeshChannel(self._mesh, request, message),
            self._mesh.settings.queue_ttl_ms,
        )
        self._service.submit(request, channel, ttl_ms=ttl_ms, redelivered=message.redelivered)
        self._was_full = self._service.full

    async def _answer_form(self, call: RpcCall, response: Json, message: Message) -> None:
        """A form's answer has no topics of its own: it goes on with those of its task."""
        task_id = str(call.params["message"].get("taskId") or call.id)
        requester = requester_of(message.properties)
        turns = {t.request.turn_id: t for t in await self._service.get(task_id, requester)}
        asked = turns.get(str(response.get("request_id")))
        if asked and asked.state == "input-required":
            answer = answer_to(
                asked,
                asked.request.route,
                message_id=f"answer {asked.request.turn_id}",
                content=forms.answer_in(response.get("data")),
                metadata=asked.request.metadata | {"invoked_with_artifacts": None},
            )
            is_open = await self._service.is_open(asked)
            if response.get("status") == "cancelled":
                if is_open:
                    await self._service.cancel(task_id, requester)
            elif is_open or (message.redelivered and answer.turn_id in turns):
                self._submit(answer, message)
                return
        message.ack()

    async def _get(self, call: RpcCall, message: Message) -> None:
        turns = await self._service.get(str(call.params["id"]), _named_user(message))
        self._reply_with_task(call, message, turns)

    async def _cancel(self, call: RpcCall, message: Message) -> None:
        named, requester = str(call.params["id"]), requester_of(message.properties)
        is_open = any([await self._service.cancel(each, requester) for each in task_ids(named)])
        if not (topic := message.properties.get("replyTo")):  # SAM's own cancels expect no answer
            message.ack()
            return
        get = self._service.wait_for_end if is_open else self._service.get
        turns = await get(named, _named_user(message))
        if turns and turns[-1].request.route["reply_topic"] == topic:
            message.ack()  # the task's own ending is the answer
        elif turns and turns[-1].ends_task and turns[-1].state != "canceled":
            raise RpcError(jsonrpc.TASK_NOT_CANCELABLE, "The task has already ended.")
        else:
            self._reply_with_task(call, message, turns)

    def _reply_with_task(self, call: RpcCall, message: Message, turns: list[TurnRecord]) -> None:
        if not turns:
            raise RpcError(jsonrpc.TASK_NOT_FOUND, "Task not found.")
        task = SamEncoder(self._mesh.agent.name, turns[-1].request).snapshot(turns[-1])
        self._reply(message, jsonrpc.write_result(call.id, task))

    def _start(self, work: Coroutine[Any, Any, None], message: Message, rpc_id: RpcId) -> None:
        """A message that stayed unacknowledged would take a place in the window for ever."""

        async def settle() -> None:
            try:
                await work
            except Exception as error:
                self._refuse(message, rpc_id, error)

        self._mesh.background.start(settle())

    def _refuse(self, message: Message, rpc_id: RpcId, error: Exception) -> None:
        if not isinstance(error, RpcError):
            log.error("The runtime failed on a message", exc_info=error)
            error = RpcError(jsonrpc.INTERNAL_ERROR, "The request could not be handled.")
        log.warning("Refused a request (%d): %s", error.code, error)
        self._reply(message, jsonrpc.write_error(error.rpc_id if rpc_id is None else rpc_id, error))

    def _reply(self, message: Message, payload: bytes) -> None:
        if topic := reply_topic(message.properties, self._mesh.topics):
            self._mesh.connection.publish(topic, payload)
        message.ack()


def _named_user(message: Message) -> Requester:
    """Unlike a cancel, a look at a task is never in nobody's name."""
    return Requester(ORIGIN, user_of(message.properties))

"""Decodes each message on the agent's queue, and hands it to the engine's service.

A request becomes a turn, whose `MeshChannel` replies. Reads, cancels, refusals and SAM's events
about whole chats are answered here.
"""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Coroutine
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from .. import jsontext
from ..engine.answers import answer_to
from ..protocol import jsonrpc
from ..protocol.jsonrpc import Json, NotARequest, RpcCall, RpcError, RpcId
from ..tasks import Identity, Request, Requester, TurnRecord, conversation_key
from ..user_ids import MESH_PREFIX, from_mesh
from . import display
from .common import MeshContext
from .inbound import (
    ORIGIN,
    KeyAwaited,
    Untrusted,
    read_request,
    reply_topic,
    requester_of,
    task_ids,
    user_of,
)
from .outbound import SamEncoder
from .reply import MeshChannel
from .solace import Message, PublishError

if TYPE_CHECKING:
    from .trust import Verifier

log = logging.getLogger(__name__)

SESSION_ACTIONS = ("deleted", "compact_request")
_METHODS = "message/send, message/stream, tasks/get and tasks/cancel"


class Dispatcher:
    def __init__(self, mesh: MeshContext) -> None:
        self.verifier: Verifier | None = None
        if mesh.auth.trust:
            from . import trust

            self.verifier = trust.Verifier(mesh, self.on_message)
        self._mesh, self._engine, self._service = mesh, mesh.engine, mesh.engine.service
        self._handling: dict[asyncio.Task[Any], Message] = {}  # the messages that are no turns

    def give_back(self) -> None:
        """Leaves the reads, cancels and events that wait for the database to other replicas."""
        for task, message in self._handling.items():
            if message.can_give_back and task.cancel():
                message.give_back()

    def on_message(self, message: Message) -> None:
        """Never waits, so that turns reach the service in the order in which they came."""
        if message.topic.startswith(self._mesh.topics.session_events):
            self._start(_on_session_event(self._mesh, message), message, None)
            return
        rpc_id = None
        try:
            call = jsonrpc.read_call(message.payload, self._engine.settings.max_request_bytes)
            rpc_id = call.id
            self._dispatch(call, message)
        except NotARequest:
            message.ack()
        except KeyAwaited:
            pass
        except Untrusted as refusal:
            self._refuse_untrusted(call, message, refusal)
        except Exception as error:
            self._refuse(message, rpc_id, error)

    def _dispatch(self, call: RpcCall, message: Message) -> None:
        if call.method in ("tasks/get", "tasks/cancel"):
            jsonrpc.require(jsonrpc.is_id(call.params.get("id")), "id must name a task")
        elif call.method not in ("message/send", "message/stream"):
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"Unknown method. This agent has {_METHODS}.")
        if call.method == "tasks/cancel":
            if self.verifier:
                self.verifier.check_cancel(message)
            self._start(self._cancel(call, message), message, call.id)
            return
        # Verify before anything is looked up, or a forged repeat would get the stored answer.
        identity = self.verifier.admit(call, message) if self.verifier else None
        if call.method == "tasks/get":
            self._start(self._get(call, message), message, call.id)
        elif response := display.response_in(call.params):
            self._start(self._answer_form(call, response, message, identity), message, call.id)
        else:
            waited, topics = message.may_have_waited or message.redelivered, self._mesh.topics
            request = read_request(call, message, topics, identity, may_have_waited=waited)
            self._submit(request, message)

    def _submit(self, request: Request, message: Message) -> None:
        if self._mesh.agent.project.auth_path and not request.identity:
            # Users sign in with the project's `auth` only where HTTP is served.
            prefix = MESH_PREFIX if self._mesh.agent.auth else ""
            request.route["graph_user"] = prefix + request.user_id
        channel = MeshChannel(self._mesh, request, message)
        ttl_ms = self._mesh.settings.queue_ttl_ms
        self._service.submit(request, channel, ttl_ms=ttl_ms, redelivered=message.redelivered)
        message.payload = b""  # the request has all of it, and may be large

    async def _answer_form(
        self, call: RpcCall, response: Json, message: Message, identity: Identity | None
    ) -> None:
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
                content=display.answer_in(response.get("data")),
                metadata=asked.request.metadata | {"invoked_with_artifacts": None},
                identity=identity,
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
        topic = message.properties.get("replyTo")  # SAM's own cancels expect no answer
        # The answer shows the task, so it needs the proof that `tasks/get` needs.
        if not topic or (self.verifier and not self.verifier.identify(call, message)):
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
        """Refuses the message if `work` fails. Unacknowledged, it would stay in the window."""

        def settle(task: asyncio.Task[None]) -> None:
            del self._handling[task]
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._refuse(message, rpc_id, error)

        self._handling[task := self._mesh.background.start(work)] = message
        task.add_done_callback(settle)

    def _refuse(self, message: Message, rpc_id: RpcId, error: Exception) -> None:
        if isinstance(error, RpcError):
            self._engine.refusals["invalid"] += 1
        else:
            log.error("The runtime failed on a message", exc_info=error)
            error = RpcError(jsonrpc.INTERNAL_ERROR, "The request could not be handled.")
        log.warning("Refused a request (%d): %s", error.code, error)
        self._reply(message, jsonrpc.write_error(error.rpc_id if rpc_id is None else rpc_id, error))

    def _refuse_untrusted(self, call: RpcCall, message: Message, refusal: Untrusted) -> None:
        self._engine.refusals["denied"] += 1
        log.warning("Refused the request %.300r: %s", call.id, refusal.reason)
        data = {"reason": "authentication_failed", "task_id": call.id}
        payload = jsonrpc.write_error(
            call.id, refusal, **({} if refusal.lacks_scopes else {"data": data})
        )
        with contextlib.suppress(RpcError):
            request = read_request(call, message, self._mesh.topics)
            if "node" in request.route:  # a workflow ignores errors, and would wait for minutes
                task = SamEncoder(self._mesh.agent.name, request).refusal(str(refusal))
                payload = jsonrpc.write_result(call.id, task)
        self._reply(message, payload)

    def _reply(self, message: Message, payload: bytes) -> None:
        if topic := reply_topic(message.properties, self._mesh.topics):
            self._mesh.connection.publish(topic, payload)
        message.ack()


def _named_user(message: Message) -> Requester:
    """With no user, a cancel may reach anyone's task, but a read only the default user's."""
    return Requester(ORIGIN, user_of(message.properties))


async def _on_session_event(mesh: MeshContext, message: Message) -> None:
    try:
        event = jsontext.parse(message.payload)
    except ValueError:
        log.warning("Ignored a session event that is not JSON")
        event = None
    match event:
        # Erase the chat whichever agent it was with, since that agent may have delegated to ours.
        case {
            "event_type": "session.deleted",
            "data": {"session_id": str(context_id), "user_id": str(named)},
        }:
            user_id = from_mesh(named)
            for peer in await mesh.engine.service.erase(conversation_key(user_id, context_id)):
                copy = {"session_id": peer.context_id, "user_id": user_id, "agent_id": peer.agent}
                await _send_event(mesh, "deleted", copy)
        case {"event_type": "session.compact_request", "data": {"agent_id": agent} as asked} if (
            agent == mesh.agent.name
        ):
            # Refuse at once. With no answer, the gateway would keep the user waiting for a minute.
            refusal = {
                "correlation_id": asked.get("correlation_id"),
                "success": False,
                "error_message": "This agent's graph manages its own history.",
            }
            await _send_event(mesh, "compact_response", refusal)
    message.ack()


async def _send_event(mesh: MeshContext, action: str, data: Json) -> None:
    event = {
        "event_type": f"session.{action}",
        "event_id": uuid.uuid4().hex,
        "timestamp": datetime.now(UTC).isoformat(),
        "source_component": f"{mesh.agent.name}_agent",
        "namespace": mesh.topics.namespace,
        "data": data,
    }
    try:
        await mesh.connection.deliver(mesh.topics.session_events + action, jsontext.encode(event))
    except PublishError as error:
        log.warning("The broker refused the event session.%s: %s", action, error)

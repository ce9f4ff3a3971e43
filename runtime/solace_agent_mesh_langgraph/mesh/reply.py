"""The way back to one caller on the mesh: status updates, forms, and the confirmed reply."""

import asyncio
import logging
import time
import uuid
from dataclasses import replace
from functools import partial

from .. import clock
from ..engine.answers import nobody_can_answer
from ..engine.channel import Delta, Event, ReplyChannel, SignIn
from ..engine.turn import active_turn
from ..errors import TaskError
from ..protocol.jsonrpc import INTERNAL_ERROR, Json, RpcError, write_error, write_result
from ..protocol.parts import data_part, file_part, text_part
from ..tasks import Content, Outcome, Request, Requester, Route, TurnRecord
from ..user_ids import AUTH_PREFIX, MESH_PREFIX
from .attachments import Attachments, node_input
from .common import MeshContext
from .display import FORM_SECONDS, defuse, form, signal, split_undecided
from .inbound import whole_number
from .outbound import SamEncoder
from .solace import Message, PublishError

log = logging.getLogger(__name__)

# The first keep-alive waits this long. Most tasks send something sooner, which saves a message.
FIRST_UPDATE_SECONDS = 0.2
RETRY_REFUSED_SECONDS = 300
# With no queue for the reply, the caller has gone, unless it is just restoring its subscriptions.
RETRY_UNMATCHED_SECONDS = 5
MAX_RETRY_PAUSE_SECONDS = 10
MAX_DELTA_LENGTH = 200_000
_ECHOED = ("a2aUserConfig", "clientId", "userId", "traceId")


class MeshChannel(ReplyChannel):
    def __init__(self, mesh: MeshContext, request: Request, message: Message | None = None) -> None:
        """There is no `message` for a request that is known only from storage."""
        self.address, self.streams = request.route["reply_topic"], request.route["streams"]
        self.resumable = mesh.queue_is_durable
        self.queued_after = message.queued_after if message else 0
        self.properties = message.properties if message else {"userId": request.user_id}
        is_left_over = not message and self.resumable and not request.withdraws
        self.went_elsewhere = is_left_over and mesh.follows_another_copy
        # Only the queue's copy has the user's token, and shows that a reply is still owed.
        self.expects_redelivery = is_left_over and (mesh.auth.trust or self.went_elsewhere)
        self.shows_sign_in = bool(request.route["status_topic"])
        self.call_depth = whole_number(self.properties.get("callDepth")) or 0
        self._mesh, self._request, self._route = mesh, request, request.route
        self._message, self._status_topic = message, request.route["status_topic"] or ""
        self._echo = {name: self.properties[name] for name in _ECHOED if name in self.properties}
        self._encoder = SamEncoder(mesh.agent.name, request)
        self._attachments = Attachments(mesh.artifacts, request)
        self._undecided = ""  # an open quotation, which has to be sent whole
        self._timer: asyncio.TimerHandle | None = None
        self._last_update = 0.0

    def open(self) -> None:
        self.can_give_back = bool(self._message and self._message.can_give_back)
        if not self.went_elsewhere:
            self._keep_alive(FIRST_UPDATE_SECONDS)

    def close(self, *, answered: bool) -> None:
        self._stop_keeping_alive()
        if answered and self._message:
            self._message.ack()
        elif self._message:
            self._message.give_back()

    def emit(self, event: Event) -> None:
        if isinstance(event, Delta):
            ready, self._undecided = split_undecided(self._undecided + event.text)
            self._stream(ready)
        elif self._status_topic and isinstance(event, SignIn):
            source = {"forwarded_from_peer": event.peer, "function_call_id": event.tool_call_id}
            self._update([data_part(event.data)], "input-required", source)
        elif self._status_topic and (data := signal(event)):
            self._update([data_part(data)])

    async def introduce(self, request: Request) -> Request:
        """Chooses the id by which the graph knows a user whom the mesh names without proof.

        Such a user must not pass for a namesake who signs in over HTTP. But while no namesake has
        signed in, a user with earlier tasks keeps their earlier id, and so their memories.
        """
        if "graph_user" not in request.route:
            return request
        user_id, known_as = request.user_id, request.graph_user_id
        tasks_of = partial(self._mesh.engine.service.list_tasks, limit=1)
        namesakes, _ = await tasks_of("http", AUTH_PREFIX + user_id)
        earlier, _ = await tasks_of(request.origin, user_id, state="completed")
        if namesakes:
            known_as = MESH_PREFIX + user_id
        elif earlier:
            known_as = earlier[0].request.graph_user_id
        return replace(request, route=request.route | Route(graph_user=known_as))

    async def fetch(self, content: Content) -> Content:
        content = await self._attachments.fetch(content, self._make_room)
        if "node" in self._route:
            return node_input(content, takes_messages=self._mesh.agent.takes_messages)
        return content

    async def _make_room(self, size: int) -> None:
        assert self._mesh.artifacts
        ticket = active_turn.get().ticket
        ticket.check_files(size, self._mesh.artifacts.max_bytes)
        await ticket.make_room_for(size)

    async def prepare(self, outcome: Outcome) -> Outcome:
        if outcome.questions and nobody_can_answer(self._request):
            raise TaskError(f"Nobody is there to answer its question:\n\n{outcome.content.text}")
        if "node" in self._route:
            return await self._attachments.pack_for_workflow(outcome)
        return await self._attachments.pack(outcome)

    async def deliver(self, outcome: Outcome, *, repeated: bool) -> None:
        if self.went_elsewhere:  # the other copy has replied
            return
        self._stop_keeping_alive()
        self._stream(self._undecided)
        self._undecided = ""
        if self.streams:
            # Stream a repeated answer and the files too. Once anything has streamed, the Web UI
            # shows nothing of the final Task.
            if repeated and outcome.state in ("completed", "input-required"):
                self._stream(outcome.content.text)
            for file in outcome.content.files:
                self._update([file_part(file)])
        if outcome.questions and self._route["forms"]:
            await self._open_form(outcome)
        else:
            await self._end(outcome)

    async def _end(self, outcome: Outcome) -> None:
        # SAM 2 would show a streamed file twice. Other callers may read only the Task.
        task = self._encoder.task(outcome, with_files=not (self.streams and self._route["sam2"]))
        reply: Json | RpcError = task
        if outcome.state != "completed" and self._takes_any_task_for_success:
            reply = RpcError(INTERNAL_ERROR, outcome.content.text)
        refusal = await self._confirmed(self._route["reply_topic"], reply)
        if refusal and refusal.permanent:
            raise TaskError("The broker refused the answer; it may be too large.")

    @property
    def _takes_any_task_for_success(self) -> bool:
        """Whether the caller notices only errors. A workflow instead reads the Task's state."""
        return nobody_can_answer(self._request) and "workflow_name" not in self._request.metadata

    async def _open_form(self, outcome: Outcome) -> None:
        """The task stays open for SAM, but its turn is over: any replica can take the answer."""
        asked = TurnRecord(self._request, outcome)
        if await self._mesh.engine.service.is_open(asked):
            part = data_part(form(self._request.turn_id, outcome))
            update = self._encoder.update([part], f"{self._request.turn_id}-form", "input-required")
            if await self._confirmed(self._status_topic, update):
                await self._end(outcome)
                return
        lasting = MeshChannel(self._mesh, self._request.without_message(), self._message)
        self._mesh.background.start(lasting._watch_form(outcome))

    async def _watch_form(self, outcome: Outcome) -> None:
        """Ends the task as a plain question if the form expires or the chat moves on."""
        engine, closing = self._mesh.engine, self._mesh.closing
        while not closing.is_set() and clock.now() < outcome.ended_at + FORM_SECONDS:
            try:
                await asyncio.wait_for(closing.wait(), self._mesh.settings.keep_alive_interval)
            except TimeoutError:
                if await self._has_later_turn():
                    return
                if not await engine.service.is_open(TurnRecord(self._request, outcome)):
                    break
                self._update([])
        if not (closing.is_set() and engine.durable) and not await self._has_later_turn():
            await self._end(outcome)

    async def _has_later_turn(self) -> bool:
        """Whether the form's answer, or a cancel, has begun another turn of this task."""
        request = self._request
        requester = Requester(request.origin, request.user_id)
        turns = await self._mesh.engine.service.get(request.task_id, requester)
        return bool(turns) and turns[-1].request.turn_id != request.turn_id

    async def _confirmed(self, topic: str, reply: Json | RpcError) -> PublishError | None:
        """Returns once the broker has the message, or with its last refusal."""
        rpc_id = self._route["rpc_id"]
        payload = (
            write_error(rpc_id, reply)
            if isinstance(reply, RpcError)
            else write_result(rpc_id, reply)
        )
        refused_at, pause = 0.0, 0.2
        while True:
            try:
                await self._mesh.connection.deliver(topic, payload, self._echo)
            except PublishError as error:
                if not refused_at and not error.unmatched:
                    log.warning("The broker refused a reply to %r: %s", topic, error)
                refused_at = refused_at or time.monotonic()
                patience = RETRY_UNMATCHED_SECONDS if error.unmatched else RETRY_REFUSED_SECONDS
                if error.permanent or time.monotonic() - refused_at >= patience:
                    log.error("Gave up on a reply to %r: %s", topic, error)
                    return error
            else:
                return None
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_RETRY_PAUSE_SECONDS)

    def _stream(self, text: str) -> None:
        text = defuse(text)
        for start in range(0, len(text), MAX_DELTA_LENGTH):
            self._update([text_part(text[start : start + MAX_DELTA_LENGTH])])

    def _update(
        self, parts: list[Json], state: str = "working", metadata: Json | None = None
    ) -> None:
        self._last_update = time.monotonic()
        update = self._encoder.update(parts, uuid.uuid4().hex, state, metadata)
        payload = write_result(self._route["rpc_id"], update)
        self._mesh.connection.publish(self._status_topic, payload, self._echo)

    def _keep_alive(self, delay: float) -> None:
        """Sends empty updates, since callers give up on a silent task, and cannot cancel it."""
        if self._status_topic:
            self._timer = asyncio.get_running_loop().call_later(delay, self._send_keep_alive)

    def _stop_keeping_alive(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _send_keep_alive(self) -> None:
        interval = self._mesh.settings.keep_alive_interval
        if not self._last_update or time.monotonic() - self._last_update >= interval * 0.9:
            self._update([])
        self._keep_alive(self._last_update + interval - time.monotonic())

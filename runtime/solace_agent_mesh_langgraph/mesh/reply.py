"""Everything that goes back to one caller on the mesh."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception, stop_after_delay, wait_exponential

from ..engine.caller import Caller
from ..engine.engine import Engine
from ..engine.events import Delta, Event
from ..engine.runner import failure
from ..files import Artifacts
from ..tasks import Content, Outcome, Request
from . import forms, rpc, workflow
from .attachments import Attachments
from .guillemets import defuse, split_undecided
from .outbound import Shapes
from .parts import Json, data_part, file_part, text_part
from .signals import signal
from .solace import Connection, PublishError

log = logging.getLogger(__name__)

# Most tasks send something of their own sooner, which saves a message.
FIRST_UPDATE_SECONDS = 0.2
RETRY_REFUSED_SECONDS = 300
MAX_DELTA_LENGTH = 200_000
_ECHOED = ("a2aUserConfig", "clientId", "userId", "traceId")


@dataclass(frozen=True)
class Link:
    """What all replies share."""

    connection: Connection
    engine: Engine
    artifacts: Artifacts | None
    keep_alive: float
    shared_queue: bool
    spawn: Callable[[Coroutine[Any, Any, None]], object]  # work that shutdown waits for
    closing: asyncio.Event


class Reply(Caller):
    def __init__(
        self,
        link: Link,
        request: Request,
        properties: dict[str, Any] | None = None,
        *,
        told_of_cancel: bool = False,
    ) -> None:
        """`properties` are None for a request known only from storage, which keeps none."""
        self.streams = request.route["streams"]
        self.comes_back = link.shared_queue
        self.properties = properties or {"userId": request.user_id}
        self._link, self._request, self._route = link, request, request.route
        self._told_of_cancel = told_of_cancel
        self._echo = {name: self.properties[name] for name in _ECHOED if name in self.properties}
        self._shapes = Shapes(link.engine.agent.name, request)
        self._attachments = Attachments(link.artifacts, request)
        self._undecided = ""
        self._timer: asyncio.TimerHandle | None = None
        self._last_update = 0.0

    def keep_alive(self, delay: float = FIRST_UPDATE_SECONDS) -> None:
        """Until `fall_silent`. Callers give up on a silent task, and cannot cancel it."""
        if self._route["status_topic"]:
            self._timer = asyncio.get_running_loop().call_later(delay, self._show_life)

    def fall_silent(self) -> None:
        if self._timer:
            self._timer.cancel()

    def emit(self, event: Event) -> None:
        if isinstance(event, Delta):
            ready, self._undecided = split_undecided(self._undecided + event.text)
            self._stream(ready)
        elif self._route["status_topic"] and (data := signal(event)):
            self._update([data_part(data)])

    async def fetch(self, content: Content) -> Content:
        content = await self._attachments.fetch(content)
        if "node" not in self._route:
            return content
        content = workflow.node_input(content)
        if self._link.engine.agent.takes_messages and _only_text(content.data):
            return replace(content, data=[])
        return content

    async def pack(self, outcome: Outcome) -> Outcome:
        if "node" in self._route:
            return await workflow.node_output(outcome, self._attachments)
        return await self._attachments.pack(outcome)

    async def deliver(self, outcome: Outcome, *, repeated: bool) -> None:
        self.fall_silent()
        if repeated and self._told_of_cancel and outcome.state == "canceled":
            return
        self._stream(self._undecided)
        if self.streams:
            # Once anything has streamed, the Web UI shows nothing of the final Task.
            if repeated and outcome.state in ("completed", "input-required"):
                self._stream(outcome.content.text)
            for file in outcome.content.files:
                self._update([file_part(file)])
        if outcome.questions and self._route["forms"]:
            await self._open_form(outcome)
        else:
            await self._end(outcome)

    async def _end(self, outcome: Outcome) -> None:
        task = self._shapes.task(outcome, with_files=not self.streams)
        refusal = await self._confirmed(self._route["reply_topic"], task)
        if refusal and refusal.permanent:
            notice = failure("The broker refused the answer; it may be too large.")
            task = self._shapes.task(replace(notice, ended_at=outcome.ended_at))
            await self._confirmed(self._route["reply_topic"], task)

    async def _open_form(self, outcome: Outcome) -> None:
        """The task stays open for SAM, but its turn is over: any replica can take the answer."""
        if await self._link.engine.is_paused(self._request):
            part = data_part(forms.form(self._request.turn_id, outcome))
            update = self._shapes.update([part], f"{self._request.turn_id}-form", "input-required")
            if await self._confirmed(self._route["status_topic"], update):
                await self._end(outcome)
                return
        self._link.spawn(self._watch_form(outcome))

    async def _watch_form(self, outcome: Outcome) -> None:
        """Ends the task as a plain question if the form expires or the chat moves on."""
        engine, closing = self._link.engine, self._link.closing
        while not closing.is_set() and time.time() < outcome.ended_at + forms.FORM_SECONDS:
            try:
                await asyncio.wait_for(closing.wait(), self._link.keep_alive)
            except TimeoutError:
                if await self._taken_up():
                    return
                if not await engine.is_paused(self._request):
                    break
                self._update([])
        if not (closing.is_set() and engine.store.durable) and not await self._taken_up():
            await self._end(outcome)

    async def _taken_up(self) -> bool:
        """Whether the form's answer, or a cancel, has begun another turn of this task."""
        engine, request = self._link.engine, self._request
        stored = [turn.request for turn in await engine.store.turns(request.task_id)]
        ours = [each for each in stored if each.conversation == request.conversation]
        later = ours[-1:] + [run.request for run in engine.runs(request.task_id)]
        return any(each.turn_id != request.turn_id for each in later)

    async def _confirmed(self, topic: str, result: Json) -> PublishError | None:
        """Returns once the broker has the message, or with its last refusal."""
        payload = rpc.response(self._route["rpc_id"], result)
        deliver = self._link.connection.deliver
        try:
            try:
                await deliver(topic, payload, self._echo)
            except PublishError as error:
                log.warning("The broker refused a reply to %r: %s", topic, error)
                await _RETRYING.copy()(deliver, topic, payload, self._echo)
        except PublishError as error:
            log.error("Gave up on a reply to %r: %s", topic, error)
            return error
        return None

    def _stream(self, text: str) -> None:
        text = defuse(text)
        for start in range(0, len(text), MAX_DELTA_LENGTH):
            self._update([text_part(text[start : start + MAX_DELTA_LENGTH])])

    def _update(self, parts: list[Json]) -> None:
        self._last_update = time.monotonic()
        update = self._shapes.update(parts, uuid.uuid4().hex)
        payload = rpc.response(self._route["rpc_id"], update)
        self._link.connection.publish(self._route["status_topic"], payload, self._echo)

    def _show_life(self) -> None:
        interval = self._link.keep_alive
        if not self._last_update or time.monotonic() - self._last_update >= interval * 0.9:
            self._update([])
        self.keep_alive(self._last_update + interval - time.monotonic())


def _only_text(data: list[Any]) -> bool:
    return len(data) == 1 and isinstance(data[0], dict) and data[0].keys() == {"text"}


_RETRYING = AsyncRetrying(
    retry=retry_if_exception(lambda error: isinstance(error, PublishError) and not error.permanent),
    wait=wait_exponential(multiplier=0.2, max=10),
    stop=stop_after_delay(RETRY_REFUSED_SECONDS),
    reraise=True,
)

"""Sees what waits on the queue, through a direct copy of the topic of requests.

SAM sends cancels to that topic, so on the queue they would wait their turn. So would one user's
request, behind another's flood.
"""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..engine.admission import LOOK_AHEAD
from ..errors import SetupError
from ..protocol.jsonrpc import RpcError, is_id, read_call
from .common import MeshContext
from .inbound import read_request, requester_of, task_ids, user_of
from .reply import MeshChannel
from .solace import Message, Subscriber

if TYPE_CHECKING:
    from .trust import Verifier

log = logging.getLogger(__name__)

# A queued request beyond these bounds ends as canceled when it reaches the head of the queue.
REMEMBERED_REQUESTS = 1000
SMALL_BYTES = 8192
LARGEST_COPY_BYTES = 100_000  # whose sender is looked at
LEAD_SECONDS = 0.1  # by which a copy may come before its request
STEP, STEP_SECONDS = 5, 0.025
IDLE_SECONDS = 5


class Backlog:
    def __init__(
        self, mesh: MeshContext, verifier: "Verifier | None", on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when `look_ahead` changes."""
        self.look_ahead = 0  # how many requests to take early, to reach a crowded-out user's
        self._mesh, self._verifier = mesh, verifier
        self._service, self._admission = mesh.engine.service, mesh.engine.admission
        self._on_change = on_change
        self._queued: deque[Message] = deque(maxlen=REMEMBERED_REQUESTS)
        self._senders: set[str] = set()  # of the latest copies
        self._look_until = 0.0
        self._is_watching = False
        self._watcher: asyncio.Task[None] | None = None
        self._burst, self._burst_began = 0, 0.0

    async def watch(self) -> Subscriber | None:
        self._is_watching = True
        topic = self._mesh.topics.request(self._mesh.agent.name)
        try:
            return await self._mesh.connection.subscribe([topic], self._on_copy, self._wants)
        except SetupError as error:
            log.warning("Cancels will wait behind the backlog. %s", error)
            return None

    def watch_while_busy(self) -> None:
        """Enough for a copy that works alone, whose queue is empty until long after that begins."""
        if not self._is_watching and self._is_busy():
            self._is_watching = True
            self._watcher = asyncio.create_task(self._watch_until_idle())

    async def close(self, *, keep_watching: bool) -> None:
        was_watching, self._is_watching = self._is_watching, True
        if self._watcher:
            self._watcher.cancel()
        if keep_watching and not was_watching:
            with contextlib.suppress(TimeoutError):  # the broker is away
                await asyncio.wait_for(self.watch(), 1)

    async def _watch_until_idle(self) -> None:
        if not (subscriber := await self.watch()):
            return
        await asyncio.sleep(IDLE_SECONDS)
        while self._is_busy():
            await asyncio.sleep(IDLE_SECONDS)
        await subscriber.close()
        self._queued.clear()
        self._is_watching = False

    def _is_busy(self, under_way: int = 0) -> bool:
        return self._admission.is_full(under_way) or self._admission.is_short_of_memory

    def _wants(self, payload: bytes) -> bool:
        """Runs on the client's thread, for every request to the agent."""
        if (now := time.monotonic()) - self._burst_began > LEAD_SECONDS:
            self._burst, self._burst_began = 0, now
        self._burst += 1
        if len(payload) > LARGEST_COPY_BYTES or self._mesh.engine.standby:
            return False
        return self._is_busy(self._burst - 1) or b"cancel" in payload

    def _on_copy(self, message: Message) -> None:
        with contextlib.suppress(RpcError):  # the queue's copy gets the error
            call = read_call(message.payload, LARGEST_COPY_BYTES)
            if call.method == "tasks/cancel" and is_id(call.params.get("id")):
                if self._verifier:
                    self._verifier.check_cancel(message)
                self._mesh.background.start(self._cancel(str(call.params["id"]), message))
            elif call.method.startswith("message/"):
                if not self._senders:
                    asyncio.get_running_loop().call_later(LEAD_SECONDS, self._consider_senders)
                self._senders.add(user_of(message.properties))
                if len(message.payload) <= SMALL_BYTES:
                    self._queued.append(message)

    def _consider_senders(self) -> None:
        senders, self._senders = self._senders, set()
        if self._admission.is_full() and any(map(self._admission.is_crowded_out, senders)):
            self._look_until = time.monotonic() + LOOK_AHEAD / STEP * STEP_SECONDS
            if not self.look_ahead:
                self._look_further()

    def _look_further(self) -> None:
        """In small steps, or the replica that is first to look would take the whole backlog."""
        self.look_ahead = 0
        if time.monotonic() < self._look_until:
            taken = max(self._admission.task_count - self._admission.capacity, 0)
            self.look_ahead = min(taken + STEP, LOOK_AHEAD)
            asyncio.get_running_loop().call_later(STEP_SECONDS, self._look_further)
        self._on_change()

    async def _cancel(self, named: str, cancel: Message) -> None:
        requester = requester_of(cancel.properties)
        for task_id in task_ids(named):
            if await self._service.cancel(task_id, requester, may_be_queued=True):
                return
        needle = named.encode(errors="replace")
        for message in [each for each in self._queued if needle in each.payload]:
            with contextlib.suppress(RpcError):
                call = read_call(message.payload, SMALL_BYTES)
                identity = self._verifier.identify(call, message) if self._verifier else None
                if self._verifier and not identity:  # nothing is stored in a forged name
                    continue
                request = read_request(call, message, self._mesh.topics, identity)
                if request.task_id in task_ids(named):
                    channel = MeshChannel(self._mesh, request, message)
                    await self._service.cancel_queued(request, channel, requester)

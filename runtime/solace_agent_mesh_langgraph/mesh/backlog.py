"""Sees what waits on the queue, through direct copies of the messages that are sent to the agent.

A cancel is carried out from its copy, since on the queue it would wait behind the backlog. And a
replica learns from the copies that a user's request is behind another user's flood.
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
REMEMBERED_REQUESTS, REMEMBERED_BYTES = 1000, 8192
LARGEST_COPY_BYTES = 100_000  # a larger copy is ignored
LEAD_SECONDS = 0.1  # by which a copy may come before its request
STEP, STEP_SECONDS = 5, 0.025  # how fast a replica looks further ahead
IDLE_SECONDS = 5


class Backlog:
    def __init__(
        self, mesh: MeshContext, verifier: "Verifier | None", on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when `look_ahead` changes."""
        self._mesh, self._verifier, self._on_change = mesh, verifier, on_change
        self._service, self._admission = mesh.engine.service, mesh.engine.admission
        self._is_watching = False
        self._watcher: asyncio.Task[None] | None = None
        self._burst, self._burst_began = 0, 0.0  # copies whose requests may be under way
        self._queued: deque[Message] = deque(maxlen=REMEMBERED_REQUESTS)
        self._senders: set[str] = set()  # of the latest copies
        self._reach, self._reach_until = 0, 0.0  # how far a replica looks ahead, and until when

    @property
    def look_ahead(self) -> int:
        """How many requests to take beyond the capacity, to find those of other users.

        A replica takes none until a user is crowded out, since what it takes is kept from the rest.
        """
        return self._reach if self._is_replica else LOOK_AHEAD

    @property
    def _is_replica(self) -> bool:
        return self._mesh.engine.shared and self._mesh.queue_is_durable

    async def watch(self) -> Subscriber | None:
        self._is_watching = True
        topic = self._mesh.topics.request(self._mesh.agent.name)
        try:
            return await self._mesh.connection.subscribe([topic], self._on_copy, self._wants)
        except SetupError as error:
            log.warning("Cancels will wait behind the backlog. %s", error)
            return None

    def watch_while_busy(self) -> None:
        """Starts to watch once the agent is busy. A lone copy has no backlog until long after."""
        if not self._is_watching and self._is_busy():
            self._is_watching = True
            self._watcher = asyncio.create_task(self._watch_until_idle())

    async def prepare_for_drain(self) -> None:
        """Watches to the end if tasks still run, since their cancels stay on the paused queue."""
        was_watching, self._is_watching = self._is_watching, True
        if self._watcher:
            self._watcher.cancel()
        if not was_watching and self._mesh.queue_is_durable and self._mesh.engine.is_busy:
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
        """Whether to read a copy. Runs on the client's thread, for every request to the agent."""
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
                self._note_sender(user_of(message.properties))
                if len(message.payload) <= REMEMBERED_BYTES:
                    self._queued.append(message)

    async def _cancel(self, named: str, cancel: Message) -> None:
        """Cancels the task where it runs, or else the queued request that would begin it."""
        requester = requester_of(cancel.properties)
        for task_id in task_ids(named):
            if await self._service.cancel(task_id, requester, may_be_queued=True):
                return
        needle = named.encode(errors="replace")
        for message in [each for each in self._queued if needle in each.payload]:
            with contextlib.suppress(RpcError):
                call = read_call(message.payload, REMEMBERED_BYTES)
                identity = self._verifier.identify(call, message) if self._verifier else None
                if self._verifier and not identity:  # nothing is stored in a forged name
                    continue
                request = read_request(call, message, self._mesh.topics, identity)
                if request.task_id in task_ids(named):
                    channel = MeshChannel(self._mesh, request, message)
                    await self._service.cancel_queued(request, channel, requester)

    def _note_sender(self, user_id: str) -> None:
        if self._is_replica:
            if not self._senders:  # judge later, when the queue has delivered what it can
                asyncio.get_running_loop().call_later(LEAD_SECONDS, self._consider_senders)
            self._senders.add(user_id)

    def _consider_senders(self) -> None:
        senders, self._senders = self._senders, set()
        if self._admission.is_full() and any(map(self._admission.is_crowded_out, senders)):
            self._reach_until = time.monotonic() + LOOK_AHEAD / STEP * STEP_SECONDS
            if not self._reach:
                self._reach_further()

    def _reach_further(self) -> None:
        """Goes in small steps, or the first replica to look would take the whole backlog."""
        self._reach = 0
        if time.monotonic() < self._reach_until:
            taken = max(self._admission.task_count - self._admission.capacity, 0)
            self._reach = min(taken + STEP, LOOK_AHEAD)
            asyncio.get_running_loop().call_later(STEP_SECONDS, self._reach_further)
        self._on_change()

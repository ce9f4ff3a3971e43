"""Consumes the agent's queue, and publishes its card."""

import asyncio
import contextlib
import itertools
import logging
import random
import uuid
from collections.abc import Callable, Coroutine
from typing import Any

from .. import jsontext
from ..engine.service import LOOK_AHEAD
from . import sessions
from .backlog import Backlog
from .context import MeshContext
from .dispatch import Dispatcher
from .inbound import ORIGIN
from .reply import MeshChannel
from .solace import ByteLimit, Consumer, Message, QueueSpec, QueueTaken

log = logging.getLogger(__name__)

QUIET_SECONDS = 0.25
CLOSE_SECONDS = 2
JOIN_AGAIN_SECONDS, TRIES_BEFORE_WARNING = 0.1, 10
MIN_IN_TRANSIT, MAX_IN_TRANSIT = 2, 255


class MeshServer:
    def __init__(
        self, mesh: MeshContext, keep_running: Callable[[Coroutine[Any, Any, None]], None]
    ) -> None:
        """`keep_running` starts work whose failure ends the process."""
        self._keep_running = keep_running
        self._mesh, self._service, self._connection = mesh, mesh.service, mesh.connection
        self._settings, self._topics = mesh.settings, mesh.topics
        self._requests = mesh.topics.request(mesh.agent.name)
        self._shared = mesh.settings.queue_type == "shared"
        self._dispatcher = Dispatcher(mesh)
        self._backlog = Backlog(mesh, self._dispatcher.verifier, self._fit_window)
        self._card = jsontext.encode(mesh.agent.card)
        self._instance = {"instance_id": uuid.uuid4().hex}
        self._consumer: Consumer | None = None
        self._announcer: asyncio.Task[None] | None = None
        self._received = 0
        self._had_backlog = self._is_paused = self._is_waiting_to_join = False

    @property
    def ready(self) -> bool:
        # A rolling update stops the copy that this one waits for only once this one is ready.
        return bool(self._consumer or self._is_waiting_to_join) and self._connection.connected

    async def start(self) -> None:
        self._service.add_origin(ORIGIN, lambda request: MeshChannel(self._mesh, request))
        if self._dispatcher.verifier:  # first, so that no trust card is missed
            await self._dispatcher.verifier.start(self._is_consuming)
        if self._shared:
            await self._backlog.watch()
        try:
            await self._join()
        except QueueTaken:
            if not self._shared:
                raise
            self._is_waiting_to_join = True
            self._keep_running(self._join_later())

    async def _join_later(self) -> None:
        """While both queues exist, each gets its own copy of every request."""
        for tries in itertools.count():
            # Replicas that start together take each other's check for such a copy.
            await asyncio.sleep(random.uniform(0.5, 1.5) * JOIN_AGAIN_SECONDS)
            if self._service.draining:
                return
            with contextlib.suppress(QueueTaken):
                await self._join()
                return
            if tries == TRIES_BEFORE_WARNING:
                log.warning(
                    "Another copy of this agent runs on a temporary queue. This one takes "
                    "requests once that one has stopped, since both would run each of them."
                )

    async def _join(self) -> None:
        self._consumer = await self._consume()
        self._service.on_database_check(self._follow_database)
        self._service.on_capacity_change(self._fit_window)
        self._service.memory.listeners.append(self._fit_window)
        if self._service.draining:  # which began meanwhile
            await self.stop_taking()
            return
        self._announcer = asyncio.create_task(self._announce())
        log.info("%s is on the mesh, at %s", self._mesh.agent.name, self._requests)

    async def stop_taking(self) -> None:
        if self._announcer:
            self._announcer.cancel()
        if not self._consumer:
            return
        self._backlog.close()
        if self._shared:
            self._consumer.pause()
        else:
            # A temporary queue dies with us, so take all that it holds and tell the callers.
            self._had_backlog = self._consumer.may_have_backlog
            self._fit_window()
            self._connection.broadcast(
                self._topics.cards, self._card, self._instance | {"removed": "true"}
            )

    async def close(self) -> None:
        self._mesh.closing.set()
        try:
            async with asyncio.timeout(CLOSE_SECONDS):
                await self._wait_until_idle()
        except TimeoutError:
            log.warning("Closing with work still unfinished")
        await self._mesh.background.close(0)
        if self._consumer:
            self._service.memory.listeners.remove(self._fit_window)
            await self._consumer.close()

    async def _wait_until_idle(self) -> None:
        received = -1 if self._had_backlog else self._received
        while received != self._received:
            received = self._received
            await asyncio.sleep(QUIET_SECONDS)
        while self._mesh.background or self._service.task_count:
            await asyncio.sleep(0.01)

    async def _consume(self) -> Consumer:
        name = self._settings.queue_for(self._mesh.agent.name)
        topics = [self._requests, *map(self._topics.session_event, sessions.ACTIONS)]
        memory, largest = self._service.memory, self._service.settings.max_request_bytes
        in_transit = min(max(memory.limit // largest, MIN_IN_TRANSIT), MAX_IN_TRANSIT)
        taking = topics, self._on_message, self._window, ByteLimit(lambda: memory.room, in_transit)
        consume = self._connection.consume
        try:
            return await consume(QueueSpec(name, self._shared, after_temporary=True), *taking)
        except QueueTaken:
            if self._shared:
                raise
            log.warning(
                "Another copy of this agent holds the temporary queue %s. While both run, each "
                "request is answered twice. For replicas, set SAM_QUEUE_TYPE=shared and "
                "SAM_DATABASE_URL.",
                name,
            )
            return await consume(QueueSpec(None, shared=False), *taking)

    def _follow_database(self, is_away: bool) -> None:
        """No other replica could take from a temporary queue, so that one goes on."""
        if not (self._consumer and self._shared):
            return
        if is_away and not self._is_paused:
            log.warning("Leaving requests to other replicas until the database is back")
            self._consumer.pause()
        elif self._is_paused and not (is_away or self._service.draining):
            self._consumer.resume()
        self._is_paused = is_away
        if is_away:
            self._dispatcher.give_back()

    def _is_consuming(self) -> bool:
        is_taking = self.ready and self._consumer is not None and not self._is_paused
        return is_taking and self._service.memory.room > self._service.memory.limit

    def _on_message(self, message: Message) -> None:
        self._received += 1
        self._dispatcher.on_message(message)
        self._backlog.watch_while_busy()

    @property
    def _window(self) -> int:
        """On a shared queue, what this replica takes ahead is kept from the others."""
        capacity = self._service.capacity
        if self._service.draining and not self._shared:
            return 0
        return capacity and capacity + (self._backlog.look_ahead if self._shared else LOOK_AHEAD)

    def _fit_window(self) -> None:
        if self._consumer:
            self._consumer.set_window(self._window)

    async def _announce(self) -> None:
        while True:
            self._connection.broadcast(self._topics.cards, self._card, self._instance)
            await asyncio.sleep(self._settings.discovery_interval)

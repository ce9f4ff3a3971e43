"""Consumes the agent's queue, and publishes its card."""

import asyncio
import logging
import uuid

from .. import jsontext
from . import sessions
from .context import MeshContext
from .dispatch import Dispatcher
from .inbound import ORIGIN
from .reply import MeshChannel
from .solace import Consumer, Message, QueueSpec, QueueTaken

log = logging.getLogger(__name__)

QUIET_SECONDS = 0.25
CLOSE_SECONDS = 2


class MeshServer:
    def __init__(self, mesh: MeshContext) -> None:
        self._mesh, self._service, self._connection = mesh, mesh.service, mesh.connection
        self._settings, self._topics = mesh.settings, mesh.topics
        self._requests = mesh.topics.request(mesh.agent.name)
        self._shared = mesh.settings.queue_type == "shared"
        self._dispatcher = Dispatcher(mesh)
        self._card = jsontext.encode(mesh.agent.card)
        self._instance = {"instance_id": uuid.uuid4().hex}
        self._consumer: Consumer | None = None
        self._announcer: asyncio.Task[None] | None = None
        self._received = 0
        self._had_backlog = False

    @property
    def ready(self) -> bool:
        return self._consumer is not None and self._connection.connected

    async def start(self) -> None:
        self._service.add_origin(ORIGIN, lambda request: MeshChannel(self._mesh, request))
        if self._dispatcher.verifier:  # first, so that no trust card is missed
            await self._dispatcher.verifier.start(lambda: self.ready)
        if self._shared or self._service.capacity:
            backlog = self._dispatcher.backlog
            await self._connection.subscribe([self._requests], backlog.on_copy, backlog.wants)
        self._consumer = await self._consume()
        self._service.on_capacity_change(self._fit_window)
        self._announcer = asyncio.create_task(self._announce())
        log.info("%s is on the mesh, at %s", self._mesh.agent.name, self._requests)

    async def stop_taking(self) -> None:
        if self._announcer:
            self._announcer.cancel()
        if not self._consumer:
            return
        self._service.on_capacity_change(lambda: None)
        if self._shared:
            await self._consumer.pause()
        else:
            # A temporary queue dies with us, so take all that it holds and tell the callers.
            self._had_backlog = self._service.full
            self._consumer.set_window(0)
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
        consume, window = self._connection.consume, self._service.capacity
        try:
            return await consume(QueueSpec(name, self._shared), topics, self._on_message, window)
        except QueueTaken:
            log.warning(
                "Another copy of this agent holds the temporary queue %s. While both run, each "
                "request is answered twice. For replicas, set SAM_QUEUE_TYPE=shared and "
                "SAM_DATABASE_URL.",
                name,
            )
            return await consume(QueueSpec(None, shared=False), topics, self._on_message, window)

    def _on_message(self, message: Message) -> None:
        self._received += 1
        self._dispatcher.on_message(message)

    def _fit_window(self) -> None:
        if self._consumer:
            self._consumer.set_window(self._service.capacity)

    async def _announce(self) -> None:
        while True:
            self._connection.broadcast(self._topics.cards, self._card, self._instance)
            await asyncio.sleep(self._settings.discovery_interval)

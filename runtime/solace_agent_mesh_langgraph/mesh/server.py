"""The agent's presence on the mesh: its queue and its card."""

import asyncio
import logging
import uuid
from collections.abc import Coroutine
from typing import Any

from .. import jsontext
from ..engine.engine import Engine
from ..files import Artifacts
from ..settings.service import MeshSettings
from . import sessions
from .dispatch import Dispatcher
from .inbound import ORIGIN
from .reply import Link, Reply
from .solace import Connection, Consumer, Message, QueueSpec, QueueTaken
from .topics import Topics

log = logging.getLogger(__name__)

QUIET_SECONDS = 0.25
CLOSE_SECONDS = 2


class MeshServer:
    def __init__(
        self,
        engine: Engine,
        connection: Connection,
        settings: MeshSettings,
        artifacts: Artifacts | None,
    ) -> None:
        self._engine, self._connection, self._settings = engine, connection, settings
        self._topics = Topics(settings.namespace)
        self._requests = self._topics.request(engine.agent.name)
        self._shared = settings.queue_type == "shared"
        self._link = Link(
            connection=connection,
            engine=engine,
            artifacts=artifacts,
            keep_alive=settings.keep_alive_interval,
            shared_queue=self._shared,
            spawn=self._spawn,
            closing=asyncio.Event(),
        )
        self._dispatcher = Dispatcher(self._link, self._topics, settings.queue_ttl_ms)
        self._card = jsontext.encode(engine.agent.card)
        self._instance = {"instance_id": uuid.uuid4().hex}
        self._chores: set[asyncio.Task[None]] = set()
        self._consumer: Consumer | None = None
        self._announcer: asyncio.Task[None] | None = None
        self._received = 0
        self._had_backlog = False

    @property
    def ready(self) -> bool:
        return self._consumer is not None and self._connection.connected

    async def start(self) -> None:
        self._engine.callers[ORIGIN] = lambda request: Reply(self._link, request)
        cancels = self._dispatcher.cancels
        if self._shared or self._engine.slots.limit:
            await self._connection.subscribe([self._requests], cancels.on_copy, cancels.wants)
        self._consumer = await self._consume()
        self._engine.slots.on_change = self._fit_window
        self._announcer = asyncio.create_task(self._announce())
        log.info("%s is on the mesh, at %s", self._engine.agent.name, self._requests)

    async def stop_taking(self) -> None:
        if self._announcer:
            self._announcer.cancel()
        if not self._consumer:
            return
        self._engine.slots.on_change = lambda: None
        if self._shared:
            await self._consumer.pause()
        else:
            # A temporary queue dies with us, so take all that it holds and tell the callers.
            self._had_backlog = self._engine.full
            self._consumer.set_window(0)
            self._connection.broadcast(
                self._topics.cards, self._card, self._instance | {"removed": "true"}
            )

    async def close(self) -> None:
        self._link.closing.set()
        try:
            async with asyncio.timeout(CLOSE_SECONDS):
                await self._fall_idle()
        except TimeoutError:
            log.warning("Closing with work still in hand")
        for chore in self._chores:
            chore.cancel()
        if self._consumer:
            await self._consumer.close()

    async def _fall_idle(self) -> None:
        received = -1 if self._had_backlog else self._received
        while received != self._received:
            received = self._received
            await asyncio.sleep(QUIET_SECONDS)
        while self._chores or self._engine.in_hand:
            await asyncio.sleep(0.01)

    async def _consume(self) -> Consumer:
        name = self._settings.queue_name or self._topics.queue(self._engine.agent.name)
        topics = [self._requests, *map(self._topics.session_event, sessions.ACTIONS)]
        consume, window = self._connection.consume, self._engine.slots.capacity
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
        if message.topic.startswith(self._topics.session_event("")):
            self._spawn(sessions.on_session_event(self._link, self._topics, message))
        else:
            self._dispatcher.on_request(message)

    def _fit_window(self) -> None:
        if self._consumer:
            self._consumer.set_window(self._engine.slots.capacity)

    async def _announce(self) -> None:
        while True:
            self._connection.broadcast(self._topics.cards, self._card, self._instance)
            await asyncio.sleep(self._settings.discovery_interval)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        chore = asyncio.create_task(work)
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)

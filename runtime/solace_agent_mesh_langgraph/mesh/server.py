"""Puts one agent on the mesh: takes its lock, consumes its queue, and publishes its card.

A copy is on standby while another copy has the lock, and has joined while it has a consumer. The
queue's messages go to `dispatch`.
"""

import asyncio
import itertools
import logging
import random
import uuid
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from .. import jsontext
from .backlog import Backlog
from .common import MeshContext
from .dispatch import SESSION_ACTIONS, Dispatcher
from .inbound import ORIGIN
from .lock import AgentLock
from .reply import MeshChannel
from .solace import ByteLimit, Consumer, Message, QueueMissing, QueueSpec, QueueTaken

log = logging.getLogger(__name__)

CLOSE_SECONDS = 2
JOIN_AGAIN_SECONDS, TRIES_BEFORE_WARNING = 0.1, 10
MIN_IN_TRANSIT, MAX_IN_TRANSIT = 2, 255
ON_TEMPORARY_QUEUE = "Another copy of this agent runs on a temporary queue"


class MeshServer:
    def __init__(
        self, mesh: MeshContext, keep_running: Callable[[Coroutine[Any, Any, None]], None]
    ) -> None:
        """`keep_running` starts work whose failure ends the process."""
        self._keep_running = keep_running
        self._mesh, self._connection = mesh, mesh.connection
        self._engine, self._admission = mesh.engine, mesh.engine.admission
        self._requests = mesh.topics.request(mesh.agent.name)
        self._names = mesh.settings.queues_for(mesh.agent.name)
        self._wants_durable = mesh.settings.queue_type != "temporary"
        self._lock = AgentLock(
            mesh.connection,
            self._names,
            is_replica=mesh.engine.shared,
            create=self._wants_durable,
            on_lost=self._pause_or_resume,
        )
        self._dispatcher = Dispatcher(mesh)
        self._backlog = Backlog(mesh, self._dispatcher.verifier, self._fit_window)
        self._card = jsontext.encode(mesh.agent.card)
        self._instance = {"instance_id": uuid.uuid4().hex}
        self._started = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None
        self._consumer: Consumer | None = None
        self._announcer: asyncio.Task[None] | None = None
        self._database_is_away = False
        self._engine.on_database_check = self._follow_database
        self._admission.on_change = self._fit_window

    # Starting and stopping.

    @property
    def ready(self) -> bool:
        is_joined = self._consumer is not None and self._lock.is_held
        return (is_joined or self._engine.standby) and self._connection.connected

    async def start(self) -> None:
        """Returns once this copy takes requests, or is on standby for another copy."""
        if self._dispatcher.verifier:  # first, so that no trust card is missed
            await self._dispatcher.verifier.start(self._is_consuming)
        if self._engine.shared and self._wants_durable:
            await self._backlog.watch()
        serving = self._serving = asyncio.create_task(self._serve())
        serving.add_done_callback(lambda _: self._started.set())
        await self._started.wait()
        if serving.done():
            serving.result()
        self._keep_running(asyncio.wait_for(serving, None))

    async def stop_taking(self) -> None:
        """Called once the engine has begun to drain."""
        if self._announcer:
            self._announcer.cancel()
        if not self._consumer:
            if self._serving:
                self._serving.cancel()
            return
        await self._backlog.prepare_for_drain()
        if self._mesh.queue_is_durable:
            self._pause_or_resume()
        else:
            # Take all that a temporary queue holds and tell the callers, since it ends with us.
            self._consumer.take_the_rest()
            removal = self._instance | {"removed": "true"}
            self._connection.broadcast(self._mesh.topics.cards, self._card, removal)

    async def close(self) -> None:
        self._mesh.closing.set()
        try:
            async with asyncio.timeout(CLOSE_SECONDS):
                if self._consumer:
                    await self._consumer.wait_for_the_rest()
                while self._mesh.background or self._admission.task_count:
                    await asyncio.sleep(0.01)
        except TimeoutError:
            log.warning("Closing with work still unfinished")
        await self._mesh.background.close(0)
        self._admission.on_change = lambda: None
        if self._serving:
            self._serving.cancel()
        if self._consumer:
            await self._consumer.close()
        await self._lock.release()  # last, so that a successor finds all that was given back

    # Joining the mesh, and standing by.

    async def _serve(self) -> NoReturn:
        while True:
            await self._lock.acquire(self._stand_by)
            await self._join()
            self._pause_or_resume()
            await self._lock.lost()

    async def _stand_by(self, obstacle: str) -> None:
        if not self._engine.standby:
            log.warning(
                "%s, so this one waits until that ends. Several copies work at once only if all "
                "have SAM_DATABASE_URL and the durable queue.",
                obstacle,
            )
        self._engine.standby, self._mesh.follows_another_copy = True, not self._engine.shared
        self._started.set()
        if self._announcer:
            self._announcer.cancel()
        consumer, self._consumer = self._consumer, None
        if consumer:
            await consumer.close()

    async def _join(self) -> None:
        for tries in itertools.count():
            if self._consumer or self._engine.draining or not self._lock.is_held:
                return
            try:
                self._consumer = await self._choose_queue()
                break
            except QueueTaken:  # a second queue would get its own copy of every request
                if tries >= TRIES_BEFORE_WARNING:
                    await self._stand_by(ON_TEMPORARY_QUEUE)
            # Wait a random moment: two replicas that probe the temporary queue at once would each
            # take the other for a copy that runs on it.
            await asyncio.sleep(random.uniform(0.5, 1.5) * JOIN_AGAIN_SECONDS)
        self._engine.add_origin(ORIGIN, lambda request: MeshChannel(self._mesh, request))
        self._engine.standby = False
        self._started.set()
        self._warn_of_the_lock()
        self._announcer = asyncio.create_task(self._announce())
        log.info("%s is on the mesh, at %s", self._mesh.agent.name, self._requests)

    async def _choose_queue(self) -> Consumer:
        """Falls back to a temporary queue, unless SAM_QUEUE_TYPE demands the durable queue."""
        temporary = QueueSpec(self._names.temporary)
        if not self._wants_durable:
            return await self._consume(temporary)
        try:
            durable = QueueSpec(self._names.durable, shared=True, after_temporary=temporary.name)
            return await self._consume(durable)
        except QueueMissing as refusal:
            if self._mesh.settings.queue_type:
                raise
            consumer = await self._consume(temporary)
            log.warning(
                "%s Until then the agent uses a temporary queue: requests that are sent while it "
                "is down are lost, and only one copy can work. SAM_QUEUE_TYPE=temporary accepts "
                "that.",
                refusal,
            )
            return consumer

    async def _consume(self, queue: QueueSpec) -> Consumer:
        self._mesh.queue_is_durable = queue.shared
        events = [self._mesh.topics.session_events + action for action in SESSION_ACTIONS]
        fitting = self._admission.buffer_bytes // self._engine.settings.max_request_bytes
        in_transit = min(max(fitting, MIN_IN_TRANSIT), MAX_IN_TRANSIT)
        limit = ByteLimit(lambda: self._admission.room, in_transit)
        return await self._connection.consume(
            queue, [self._requests, *events], self._on_message, self._window, limit
        )

    def _warn_of_the_lock(self) -> None:
        if self._lock.is_durable and not self._wants_durable:
            log.warning(
                "This agent has had a durable queue, which goes on collecting its requests. Stop "
                "the agent and run `sam-langgraph queue remove`, or unset SAM_QUEUE_TYPE."
            )
        if self._mesh.queue_is_durable and not (self._lock.is_durable or self._engine.shared):
            log.warning(
                "The broker refuses the lock %r. So a restart after a crash can take a minute, "
                "and if temporary queues are forbidden too, nothing holds a second copy back. "
                "Ask the administrator for an exclusive queue of that name.",
                self._names.lock,
            )

    async def _announce(self) -> None:
        while True:
            # After an outage, wait for the queue too: a request sent without it would be lost.
            if self._lock.is_held and self._consumer and self._consumer.ready:
                self._connection.broadcast(self._mesh.topics.cards, self._card, self._instance)
            await asyncio.sleep(self._mesh.settings.discovery_interval)

    # How much to take from the queue.

    def _on_message(self, message: Message) -> None:
        self._dispatcher.on_message(message)
        self._backlog.watch_while_busy()

    @property
    def _window(self) -> int:
        """How many messages may be unacknowledged; 0 for no bound."""
        capacity = self._admission.capacity
        return capacity and capacity + self._backlog.look_ahead

    def _fit_window(self) -> None:
        if self._consumer:
            self._consumer.set_window(self._window)

    def _follow_database(self, is_away: bool) -> None:
        if not self._mesh.queue_is_durable:  # no other replica could take the requests
            return
        if is_away and not self._database_is_away:
            log.warning("Leaving requests to other replicas until the database is back")
        self._database_is_away = is_away
        self._pause_or_resume()
        if is_away:
            self._dispatcher.give_back()

    def _pause_or_resume(self) -> None:
        if not (self._consumer and self._mesh.queue_is_durable):
            return
        if self._engine.draining or self._database_is_away or not self._lock.is_held:
            self._consumer.pause()
        else:
            self._consumer.resume()

    def _is_consuming(self) -> bool:
        is_taking = self.ready and self._consumer is not None and not self._consumer.is_paused
        return is_taking and not self._admission.is_short_of_memory

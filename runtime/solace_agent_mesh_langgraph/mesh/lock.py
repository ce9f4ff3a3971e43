"""Lets either one copy of an agent work, or any number of replicas that share a database.

It is a readers-writer lock made of two exclusive queues. A copy that works alone holds `lock`, and
has seen nobody at `replicas`. A replica holds `lock` only while it gets in line at `replicas`.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from ..errors import SetupError
from ..settings.serving import QueueNames
from .solace import Connection, QueueLock, QueueMissing, QueueSpec, QueueTaken

# How long to wait for copies that hold a lock only in passing, as all replicas do after an outage.
PATIENCE_SECONDS, REPLICA_PATIENCE_SECONDS = 1.0, 3.0
RETRY_SECONDS = 0.5
MAX_REFUSALS = 180  # in a row, which takes 90 seconds
HEAD_START_SECONDS = 3.0  # for a holder that has only lost its connection

ANOTHER_COPY = "Another copy of this agent is running without SAM_DATABASE_URL"
REPLICAS = "Replicas of this agent are running with SAM_DATABASE_URL, which this copy lacks"


class AgentLock:
    def __init__(
        self,
        connection: Connection,
        names: QueueNames,
        *,
        is_replica: bool,
        create: bool,
        on_lost: Callable[[], None] = lambda: None,
    ) -> None:
        """Without `create`, the lock uses durable queues only where they exist."""
        self.is_held = False
        self.is_durable = False  # whether the broker frees it as soon as its holder dies
        self._connection, self._names, self._on_lost = connection, names, on_lost
        self._is_replica, self._create = is_replica, create
        self._patience = REPLICA_PATIENCE_SECONDS if is_replica else PATIENCE_SECONDS
        self._exists = False  # whether the broker has ever let us use the lock
        self._places: list[QueueLock] = []
        self._lost = asyncio.Event()

    async def acquire(self, on_wait: Callable[[str], Awaitable[None]]) -> None:
        """Tells `on_wait` what is in the way, each time that it finds the lock taken."""
        was_taken = False
        while (obstacle := await self._try_despite_refusals()) or was_taken:
            await self.release()
            if obstacle:
                await on_wait(obstacle)
            # Before taking over, leave the lock free for a moment. A holder that reconnects has
            # the conversations, and should get it back.
            await asyncio.sleep(RETRY_SECONDS if obstacle else HEAD_START_SECONDS)
            was_taken = bool(obstacle)

    async def try_acquire(self) -> str | None:
        """Gives what is in the way, or None once the lock is held."""
        while True:
            await self.release()
            self._lost.clear()
            obstacle = await (self._join_replicas() if self._is_replica else self._take_alone())
            if not self._lost.is_set():  # otherwise an outage has spoiled the answer
                self.is_held = not obstacle
                return obstacle

    async def lost(self) -> None:
        await self._lost.wait()

    async def release(self) -> None:
        self.is_held = False
        while self._places:
            await self._places.pop().close()

    async def _try_despite_refusals(self) -> str | None:
        """Retries a refusal, since a broker that is coming back may refuse what it once allowed."""
        for _ in range(MAX_REFUSALS):
            try:
                return await self.try_acquire()
            except SetupError:
                if not self._exists:
                    raise
            await asyncio.sleep(RETRY_SECONDS)
        return await self.try_acquire()

    async def _take_alone(self) -> str | None:
        if await self._has_replicas():  # ask first, since our lock would hold up new replicas
            return REPLICAS
        if not await self._take_lock():
            return ANOTHER_COPY
        return REPLICAS if await self._has_replicas() else None

    async def _join_replicas(self) -> str | None:
        if not await self._take_lock():
            return ANOTHER_COPY
        in_passing = list(self._places)
        with contextlib.suppress(QueueMissing):
            await self._get_in_line(self._names.replicas, create=self._create)
        for place in in_passing:
            await place.close()
        return None

    async def _has_replicas(self) -> bool:
        try:
            place = await self._get_in_line(self._names.replicas, create=False)
        except QueueMissing:
            return False
        is_first = await place.is_first(PATIENCE_SECONDS)
        await place.close()
        return not is_first

    async def _take_lock(self) -> bool:
        try:
            place = await self._get_in_line(self._names.lock, create=self._create)
        except QueueMissing:
            if self.is_durable and self._create:  # other copies would not see a temporary lock
                raise
            self.is_durable = False
            return await self._take_temporary_lock()
        self.is_durable = self._exists = True
        return await place.is_first(self._patience)

    async def _take_temporary_lock(self) -> bool:
        deadline = time.monotonic() + self._patience
        while time.monotonic() < deadline:
            try:
                await self._get_in_line(self._names.lock, durable=False)
            except QueueTaken:
                await asyncio.sleep(PATIENCE_SECONDS / 4)
            except SetupError:
                if self._exists:
                    raise
                return True  # this user may create no queue at all, so there is no lock to take
            else:
                self._exists = True
                return True
        self._exists = True
        return False

    async def _get_in_line(
        self, name: str, *, durable: bool = True, create: bool = True
    ) -> QueueLock:
        queue = QueueSpec(name, durable, create, is_lock=True)
        self._places.append(place := await self._connection.lock(queue, self._lose))
        return place

    def _lose(self) -> None:
        self.is_held = False
        self._lost.set()
        self._on_lost()

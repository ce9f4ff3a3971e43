"""Carries a task's events between replicas, through a table. NOTIFY only says when to look."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress

import psycopg

from ...tasks import CancelOrder, key_segment
from ..codec import decode_order, encode_fields
from ..contract import Closed, Mail, Watch
from .database import Database, describe, is_pooled
from .replica import Replica

logger = logging.getLogger(__name__)

_LISTEN_AGAIN_SECONDS = 5
_ANNOUNCE = "INSERT INTO sam_cancels (id, agent, cancel) VALUES ($1, $2, $3)"
_END_ANNOUNCEMENT = "DELETE FROM sam_cancels WHERE id = $1 OR expires_at < now()"
_CANCELS = "SELECT cancel FROM sam_cancels WHERE agent = $1 AND expires_at > now()"


class PostgresMailbox:
    def __init__(self, database: Database, replica: Replica, agent: str, timeout: float) -> None:
        self.arrived = asyncio.Event()
        self._database, self._replica, self._timeout = database, replica, timeout
        self._agent, self._prefix = agent, f"{agent}/"
        self._inbox = f"sam_{uuid.uuid4().hex}"
        self._in_doubt = False  # whether events may have been lost with a reply
        self._listening: asyncio.Task[None] | None = None

    def on_watches(self, callback: Callable[[set[Watch]], None]) -> None:
        def report(rows: list[tuple[str, str]]) -> None:
            ours = [(watch, turn) for watch, turn in rows if turn.startswith(self._prefix)]
            callback({Watch(watch, turn.removeprefix(self._prefix)) for watch, turn in ours})

        self._replica.on_watches.append(report)

    async def send(self, watch: Watch, events: bytes) -> bool:
        arguments = self._replica.id, watch.id, self._prefix + watch.turn_id, events
        try:
            await self._database.run_once(
                "SELECT sam_send_events($1, $2, $3, $4)", *arguments, timeout=self._timeout
            )
        except (psycopg.Error, Closed):
            return False
        return True

    async def receive(self, task_ids: Collection[str]) -> dict[str, Mail] | None:
        self._listen(bool(task_ids))
        ids = {self._prefix + key_segment(task_id): task_id for task_id in task_ids}
        arguments = self._replica.id, self._inbox, list(ids), self._in_doubt
        self._in_doubt = True
        try:
            rows = await self._database.run_once(
                "SELECT * FROM sam_take_events($1, $2, $3, $4)", *arguments, timeout=self._timeout
            )
        except psycopg.Error as error:
            logger.debug("Could not fetch the events of other replicas: %s", describe(error))
            return None
        self._in_doubt = False
        found: dict[str, Mail] = {}
        for task, version, turn, events in rows:
            mail = found.setdefault(ids[task], Mail(version, []))
            if events:
                mail.batches.append((turn.removeprefix(self._prefix), events))
        return found

    @asynccontextmanager
    async def announcing(self, order: CancelOrder) -> AsyncIterator[None]:
        row = uuid.uuid4().hex, self._agent, encode_fields(order)
        try:
            await self._database.run_once(_ANNOUNCE, *row, timeout=self._timeout)
            yield
        finally:
            await self._database.run_once(_END_ANNOUNCEMENT, row[0], timeout=self._timeout)

    async def cancel_orders(self) -> list[CancelOrder]:
        try:
            rows = await self._database.run_once(_CANCELS, self._agent, timeout=self._timeout)
        except psycopg.Error as error:
            logger.debug("Could not look for an operator's cancels: %s", describe(error))
            return []
        return [decode_order(cancel) for (cancel,) in rows]

    def close(self) -> None:
        self._listen(False)

    def _listen(self, wanted: bool) -> None:
        if wanted and not self._listening:
            self._listening = asyncio.create_task(self._pass_on_notifications())
        elif self._listening and not wanted:
            self._listening.cancel()
            self._listening = None

    async def _pass_on_notifications(self) -> None:
        while True:
            with suppress(psycopg.Error):
                async with await self._database.spare_connection() as connection:
                    if await is_pooled(connection):
                        return  # its LISTEN would stay behind on a connection that others get
                    await connection.execute(f"LISTEN {self._inbox}")
                    async for _ in connection.notifies():
                        self.arrived.set()
            await asyncio.sleep(_LISTEN_AGAIN_SECONDS)

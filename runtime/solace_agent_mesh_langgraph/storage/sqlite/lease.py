"""The serving process's hold on one thread. Every write checks it, since `erase` can end it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from sqlite3 import Connection

from ...tasks import Outcome, TurnRecord
from ..checkpoints.saver import ChunkSaver
from ..chunks.splitter import LARGEST_TEXT
from ..codec import encode_outcome
from ..contract import Closed, LeaseLost
from . import turns
from .database import SqliteDatabase, Work
from .turns import TurnRow


class SqliteLease:
    checkpointer: ChunkSaver
    thread_id: str

    def __init__(
        self, database: SqliteDatabase, row: TurnRow, turn: TurnRecord, on_end: Callable[[], object]
    ) -> None:
        self.turn, self.row = turn, row
        self.stopped: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._database, self._on_end = database, on_end

    def stop(self, reason: str) -> None:
        if reason == "lost":
            self._on_end()
        if not self.stopped.done():
            self.stopped.set_result(reason)

    async def finish(self, outcome: Outcome) -> None:
        record = encode_outcome(outcome)

        def finish(db: Connection) -> None:
            if len(record) > LARGEST_TEXT:
                self._database.require_room(len(record))
            turns.finish(db, self.row, outcome, record)

        self._on_end()
        await self.write(finish)

    async def release(self) -> None:
        self._on_end()
        with suppress(Closed):
            await self._database.write(lambda db: turns.release(db, *self._token))

    async def write(self, work: Work[None]) -> None:
        def fenced(db: Connection) -> None:
            held = "SELECT 1 FROM turns WHERE number = ? AND holder = ? AND lease = ?"
            if not db.execute(held, (self.row.number, *self._token)).fetchone():
                raise LeaseLost(self.thread_id)
            work(db)

        try:
            await self._database.write(fenced)
        except Closed:
            raise LeaseLost(self.thread_id) from None

    @property
    def _token(self) -> tuple[int, int]:
        assert self.row.holder and self.row.lease
        return self.row.holder, self.row.lease

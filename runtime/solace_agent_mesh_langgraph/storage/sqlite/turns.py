"""The changes to turns and conversations, each inside one transaction, and a turn's lease."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from sqlite3 import Connection
from typing import NamedTuple

from ...tasks import Outcome, Request, TurnRecord, key_segment
from ..chunks import LARGEST_TEXT
from ..codec import encode_outcome
from ..contract import Closed, LeaseLost
from ..saver import ChunkSaver
from .checkpoints import THREADS, delete_thread, prune_thread, sweep_chunks
from .database import SqliteDatabase, Work

RECORDS = """SELECT request, outcome, attempts
    FROM turns JOIN requests USING (number) LEFT JOIN outcomes USING (number)"""
# Without these hints, SQLite may read all the turns of a long chat to find the few that are open.
UNFINISHED, PAUSED = "turns INDEXED BY unfinished_turns", "turns INDEXED BY paused_turns"
_COLUMNS = "number, conversation, thread, state, begun, attempts, canceled, holder, lease"


class TurnRow(NamedTuple):
    number: int
    conversation: str
    thread: str
    state: str | None = None  # of its outcome
    begun: bool = False
    attempts: int = 0
    canceled: bool = False
    holder: int | None = None
    lease: int | None = None


def find(db: Connection, request: Request) -> TurnRow | None:
    row = db.execute(f"SELECT {_COLUMNS} FROM turns WHERE turn = ?", (request.turn_id,)).fetchone()
    return TurnRow(*row) if row else None


def begun_in(db: Connection, conversation: str) -> list[TurnRow]:
    """The turns that have run and not ended. A thread has at most one."""
    statement = (
        f"SELECT {_COLUMNS} FROM {UNFINISHED} WHERE conversation = ? AND state IS NULL AND begun"
    )
    return list(map(TurnRow._make, db.execute(statement, (conversation,))))


def add(db: Connection, request: Request, record: bytes, holder: int | None = None) -> TurnRow:
    use(db, request.conversation)
    names = request.turn_id, key_segment(request.origin), key_segment(request.task_id)
    number = db.execute(
        """INSERT INTO turns (turn, origin, task, conversation, thread, changed_at, holder)
        VALUES (?, ?, ?, ?, ?, ?, ?)""",
        (*names, request.conversation, request.thread, request.sent_at, holder),
    ).lastrowid
    assert number
    db.execute("INSERT INTO requests VALUES (?, ?)", (number, record))
    return TurnRow(number, request.conversation, request.thread)


def use(db: Connection, conversation: str) -> None:
    """Notes that the conversation is in use now. Retention counts from its last use."""
    db.execute(
        """INSERT INTO conversations (conversation, used_at) VALUES (?1, ?2)
        ON CONFLICT (conversation) DO UPDATE SET used_at = ?2""",
        (conversation, time.time()),
    )


def end(db: Connection, turn: TurnRow, outcome: Outcome, record: bytes, paused: bool) -> None:
    use(db, turn.conversation)
    db.execute("INSERT INTO outcomes VALUES (?, ?)", (turn.number, record))
    db.execute(
        """UPDATE turns SET state = ?, changed_at = ?, paused = ?, holder = NULL, lease = NULL
        WHERE number = ?""",
        (outcome.state, outcome.ended_at, paused, turn.number),
    )


def finish(db: Connection, turn: TurnRow, outcome: Outcome, record: bytes) -> None:
    conversation, thread, is_paused = (
        turn.conversation,
        turn.thread,
        outcome.state == "input-required",
    )
    db.execute(
        f"UPDATE {PAUSED} SET paused = 0 WHERE conversation = ? AND paused AND thread = ?",
        (conversation, thread),
    )
    end(db, turn, outcome, record, is_paused)
    if thread != conversation and not is_paused:
        delete_thread(db, thread)
    if not begun_in(db, conversation):  # a running branch reads the conversation's own thread too
        for each in {conversation, thread}:
            prune_thread(db, each)
        sweep_chunks(db, conversation)


def release(db: Connection, holder: int, lease: int) -> None:
    db.execute(
        f"""UPDATE {UNFINISHED} SET attempts = attempts - 1, holder = NULL, lease = NULL
        WHERE state IS NULL AND holder = ? AND lease = ?""",
        (holder, lease),
    )


def erase(db: Connection, conversation: str) -> list[bytes] | None:
    """Gives its peer contexts, or None if there was no such conversation."""
    key, where = (conversation,), "WHERE conversation = ?"
    if not db.execute(f"DELETE FROM conversations {where}", key).rowcount:
        return None
    peers = db.execute(f"SELECT peer FROM peer_contexts {where} ORDER BY number", key).fetchall()
    for table in ("checkpoints", "blobs", "writes"):
        db.execute(f"DELETE FROM {table} WHERE {THREADS}", key)
    for table in ("requests", "outcomes"):
        db.execute(f"DELETE FROM {table} WHERE number IN (SELECT number FROM turns {where})", key)
    for table in ("turns", "chunks", "push_configs", "peer_contexts"):
        db.execute(f"DELETE FROM {table} {where}", key)
    return [peer for (peer,) in peers]


class SqliteLease:
    """The serving process's hold on one thread. Every write checks it, since `erase` can end it."""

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

        def store(db: Connection) -> None:
            if len(record) > LARGEST_TEXT:
                self._database.require_room(len(record))
            finish(db, self.row, outcome, record)

        self._on_end()
        await self.write(store)

    async def release(self) -> None:
        self._on_end()
        with suppress(Closed):
            await self._database.write(lambda db: release(db, *self._token))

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

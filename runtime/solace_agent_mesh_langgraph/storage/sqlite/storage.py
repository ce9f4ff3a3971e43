"""An agent's tasks and conversations in its own file."""

import asyncio
import logging
import secrets
import sqlite3
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from ...settings.storage import StorageSettings
from ...tasks import (
    CancelOrder,
    Outcome,
    PeerContext,
    PushConfig,
    Request,
    TurnRecord,
    conversation_key,
    key_segment,
)
from ..chunks import ChunkCache
from ..codec import (
    decode_fields,
    decode_order,
    decode_outline,
    decode_request,
    decode_turn,
    encode_fields,
    encode_id,
    encode_outcome,
    encode_request,
)
from ..contract import (
    PAGE_BYTES,
    Closed,
    Lease,
    Outline,
    Record,
    Span,
    counted_periods,
    start_retention,
)
from ..saver import ChunkSaver, ThreadValues, uploads_in
from ..store import Config
from . import files, turns
from .checkpoints import SqliteTables
from .database import STORED_BYTES, SqliteDatabase
from .store import SqliteStore
from .turns import PAUSED, RECORDS, UNFINISHED, SqliteLease, TurnRow

log = logging.getLogger(__name__)

_TEND_SECONDS = 1
_FREE_PAGES = 1000  # with more unused pages than this, the file is compacted
_ANNOUNCE_SECONDS = 60  # for a command that dies before it takes its order back
_MAX_INTEGER = 2**63 - 1

_ABANDONED = f"""SELECT number FROM {UNFINISHED} WHERE state IS NULL AND holder IS NOT ?1
    AND thread NOT IN (
        SELECT thread FROM {UNFINISHED} WHERE state IS NULL AND holder = ?1 AND lease
    ) ORDER BY number LIMIT ?2"""
_COUNT_PAUSED = f"""SELECT count(*) FROM {PAUSED}
    WHERE paused AND thread NOT IN (SELECT thread FROM {UNFINISHED} WHERE state IS NULL)"""
# A list of tasks looks at each of a few turns: one conversation's, or else the unfinished ones.
# The tasks that have ended come in order from an index, and are counted already.
_FEW = """FROM {} AND caller = :caller AND NOT followed AND changed_at >= :moment AND (
    :state IS NULL
    OR coalesce(state, CASE attempts WHEN 0 THEN 'submitted' ELSE 'working' END) = :state)"""
_IN_CONVERSATION = _FEW.format("turns INDEXED BY turns_by_conversation WHERE conversation = :chat")
_NOT_ENDED = _FEW.format(f"{UNFINISHED} WHERE state IS NULL")
_ENDED = """FROM turns WHERE caller = :caller AND changed_at >= :moment
    AND state IS NOT NULL AND NOT followed"""
_COUNTED = "SELECT coalesce(sum(tasks), 0) FROM task_counts WHERE caller = :caller"
_TASK_BYTES = """SELECT sum(length(request) + coalesce(length(outcome), 0))
    FROM turns JOIN requests USING (number) LEFT JOIN outcomes USING (number) WHERE task = ?"""
_SINCE = """SELECT number, state, attempts FROM turns WHERE conversation = ?
    AND number >= coalesce((SELECT number FROM turns WHERE turn = ?), 0) ORDER BY number"""
_EXPIRED = f"""SELECT conversation FROM conversations c WHERE used_at < ? AND NOT EXISTS (
    SELECT 1 FROM {UNFINISHED} WHERE conversation = c.conversation AND state IS NULL)"""


class SqliteStorage:
    shared, mailbox, ready = False, None, True
    connections: Mapping[str, int] = {}
    secret: bytes

    def __init__(self, path: Path | None, settings: StorageSettings, agent: str) -> None:
        """With no path, it keeps its records only until it is closed."""
        self.durable = path is not None
        self._path, self._agent, self._retention_days = path, agent, settings.retention_days
        self._lock = files.FileLock(path) if path else None
        self._database: SqliteDatabase | None = None
        self._store: SqliteStore | None = None
        self._cache = ChunkCache()
        self._holder, self._tokens = secrets.randbelow(_MAX_INTEGER) + 1, count(1)
        self._leases: dict[int, SqliteLease] = {}  # by token
        self._chores: list[asyncio.Task[None]] = []

    @property
    def is_full(self) -> bool:
        return bool(self._database and self._database.is_full)

    @property
    def is_waiting(self) -> bool:
        return bool(self._lock and self._lock.is_waiting)

    @property
    def database(self) -> SqliteDatabase:
        if self._database is None:
            raise Closed
        return self._database

    async def open(self, wait: float | None = None) -> None:
        if self._lock:
            await self._lock.acquire(
                "To run several copies at once, set SAM_DATABASE_URL. If the other is a different "
                "agent, give each a name of its own."
            )
        try:
            if self._path:
                files.check_not_moved(self._path)
            self.attach(serves=True)
        except BaseException:
            await self.close()
            raise
        if self._path:
            log.info("Conversations are kept in %s", self._path)
        retention = start_retention(self._retention_days, self._expire)
        self._chores = [asyncio.create_task(self._tend()), *filter(None, [retention])]

    def attach(self, *, serves: bool = False) -> None:
        """Connects to the file. An operator's command does only this, with no lock."""
        with files.explained(self._path or Path()):
            db = files.connect(self._path, new_agent=self._agent if serves else None)
            if serves:  # a new holder ends the leases of the process before
                db.execute("UPDATE agent SET holder = ?", (self._holder,))
            [(self.secret,)] = db.execute("SELECT secret FROM agent")
        self._database = SqliteDatabase(db, self._path.parent if self._path else None, waits=serves)

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        try:
            for token, lease in list(self._leases.items()):
                lease.stop("lost")
                self._release_soon(token)
            if self._database:
                await self._database.close()
        finally:
            if self._lock:
                self._lock.release()

    def make_store(self, config: Config) -> SqliteStore:
        self._store = SqliteStore(config, lambda: self.database)
        return self._store

    async def accept(self, request: Request) -> None:
        record = encode_request(request)
        await self.database.write(
            lambda db: turns.find(db, request) or self._add(db, request, record, self._holder)
        )

    async def claim(self, request: Request) -> Lease | TurnRecord | None:
        record, token = encode_request(request), next(self._tokens)
        try:
            claimed = await self.database.write(lambda db: self._claim(db, request, record, token))
        except asyncio.CancelledError:
            self._release_soon(token)
            raise
        if claimed is None or isinstance(claimed, TurnRecord):
            return claimed
        row, stored, is_empty = claimed
        request = request if stored == record else decode_request(stored)
        turn, on_end = (
            TurnRecord(request, attempts=row.attempts),
            partial(self._leases.pop, token, None),
        )
        lease = self._leases[token] = SqliteLease(self.database, row, turn, on_end)
        tables = SqliteTables(self.database, self._agent, row.conversation, row.thread, lease.write)
        main = self._main_thread(row.conversation) if request.branch else None
        values = ThreadValues(tables, self._cache, uploads_in(request, stored), main)
        lease.checkpointer, lease.thread_id = (
            ChunkSaver(values, is_empty=is_empty),
            tables.thread_id,
        )
        if row.canceled:
            lease.stop("canceled")
        return lease

    async def settle(self, request: Request, outcome: Outcome) -> bool:
        record, ending = encode_request(request), encode_outcome(outcome)

        def settle(db: Connection) -> bool:
            row = turns.find(db, request) or turns.add(db, request, record)
            if is_new := not (row.state or row.begun):
                turns.end(db, row, outcome, ending, paused=False)
            return is_new

        return await self.database.write(settle)

    async def cancel(self, turn: TurnRecord) -> None:
        statement = "UPDATE turns SET canceled = 1 WHERE turn = ? AND state IS NULL"
        await self.database.execute(statement, turn.request.turn_id)
        await self._check_leases()

    @asynccontextmanager
    async def announcing(self, order: CancelOrder) -> AsyncIterator[None]:
        row = uuid.uuid4().hex, time.time() + _ANNOUNCE_SECONDS, encode_fields(order)
        try:
            await self.database.execute("INSERT INTO cancels VALUES (?, ?, ?)", *row)
            yield
        finally:
            statement = "DELETE FROM cancels WHERE id = ? OR expires_at < ?"
            await self.database.execute(statement, row[0], time.time())

    async def cancel_orders(self) -> list[CancelOrder]:
        statement = "SELECT cancel FROM cancels WHERE expires_at > ?"
        return [decode_order(row[0]) for row in await self.database.fetch(statement, time.time())]

    async def abandoned(self, limit: int, max_bytes: int = 2**62) -> list[Request]:
        def read(db: Connection) -> list[bytes]:
            records, size = [], 0
            for key in db.execute(_ABANDONED, (self._holder, limit)).fetchall():
                if size < max_bytes:
                    [(record,)] = db.execute("SELECT request FROM requests WHERE number = ?", key)
                    records.append(record)
                    size += len(record)
            return records

        return list(map(decode_request, await self.database.read(read)))

    async def turns(self, task_id: str) -> list[TurnRecord]:
        statement = f"{RECORDS} WHERE task = ? ORDER BY number"
        rows = await self.database.fetch(statement, key_segment(task_id))
        return [decode_turn(*row) for row in rows]

    async def outlines(self, conversation: str, since: str | None = None) -> list[Outline]:
        def read(db: Connection) -> list[tuple[bytes, bytes | None, int]]:
            return [
                (_json_of(db, "request", key), state and _json_of(db, "outcome", key), attempts)
                for key, state, attempts in db.execute(_SINCE, (conversation, since)).fetchall()
            ]

        return [decode_outline(*row) for row in await self.database.read(read)]

    async def file_bytes(self, span: Span) -> bytes | None:
        def read(db: Connection) -> bytes | None:
            for (key,) in db.execute(
                "SELECT number FROM turns WHERE turn = ?", span[:1]
            ).fetchall():
                with db.blobopen(f"{span.record}s", span.record, key, readonly=True) as record:
                    record.seek(span.start)
                    return record.read(span.size)
            return None

        return await self.database.read(read)

    async def was_erased(self, request: Request) -> bool:
        return not await self.database.fetch("SELECT 1 FROM turns WHERE turn = ?", request.turn_id)

    async def paused(self, conversation: str) -> list[TurnRecord]:
        numbers = f"SELECT number FROM {PAUSED} WHERE conversation = ? AND paused"
        statement = f"{RECORDS} WHERE number IN ({numbers}) ORDER BY number"
        return [decode_turn(*row) for row in await self.database.fetch(statement, conversation)]

    async def count_paused(self) -> int:
        return int((await self.database.fetch(_COUNT_PAUSED))[0][0])

    async def stored_bytes(self) -> int:
        return int((await self.database.fetch(STORED_BYTES))[0][0])

    async def tasks(
        self,
        origin: str,
        user_id: str,
        *,
        context_id: str | None = None,
        state: str | None = None,
        changed_after: float | None = None,
        offset: int = 0,
        limit: int = 50,
    ) -> tuple[list[TurnRecord], int]:
        wanted = {
            "caller": f"{key_segment(origin)}/{key_segment(user_id)}",
            "chat": conversation_key(user_id, context_id or ""),
            "state": state and key_segment(state),
            **dict(zip(("moment", "minute", "day"), counted_periods(changed_after), strict=True)),
            "limit": min(limit, _MAX_INTEGER),
            "offset": min(offset, _MAX_INTEGER),
        }
        counting, listing = _task_queries(
            by_chat=context_id is not None, by_state=state is not None
        )

        def read(db: Connection) -> tuple[list[tuple[bytes, bytes | None, int]], int]:
            [(total,)] = db.execute(counting, wanted)
            page, size = list[Any](), 0
            for _, number, task in db.execute(listing, wanted).fetchall():
                if size < PAGE_BYTES:
                    page += db.execute(f"{RECORDS} WHERE number = ?", (number,))
                    size += db.execute(_TASK_BYTES, (task,)).fetchone()[0]
            return page, total

        page, total = await self.database.read(read)
        return [decode_turn(*row) for row in page], total

    def reader(self, conversation: str) -> tuple[ChunkSaver, str]:
        tables = self._main_thread(conversation)
        return ChunkSaver(ThreadValues(tables, self._cache)), tables.thread_id

    async def push_configs(self, task: Request) -> dict[str, PushConfig]:
        rows = await self.database.fetch(
            "SELECT config FROM push_configs WHERE conversation = ? AND task = ? ORDER BY number",
            task.conversation,
            encode_id(task.task_id),
        )
        configs = (PushConfig(**decode_fields(config)) for (config,) in rows)
        return {config.id: config for config in configs}

    async def set_push_config(self, task: Request, config: PushConfig) -> None:
        await self._attach_to(
            task.conversation,
            """INSERT INTO push_configs (conversation, task, id, config) VALUES (?1, ?2, ?3, ?4)
            ON CONFLICT (conversation, task, id) DO UPDATE SET config = ?4""",
            *(encode_id(task.task_id), encode_id(config.id), encode_fields(config)),
        )

    async def delete_push_config(self, task: Request, config_id: str) -> None:
        await self.database.execute(
            "DELETE FROM push_configs WHERE conversation = ? AND task = ? AND id = ?",
            *(task.conversation, encode_id(task.task_id), encode_id(config_id)),
        )

    async def add_peer_context(self, request: Request, peer: PeerContext) -> None:
        statement = "INSERT OR IGNORE INTO peer_contexts (conversation, peer) VALUES (?, ?)"
        await self._attach_to(request.conversation, statement, encode_fields(peer))

    async def erase(self, conversation: str) -> list[PeerContext]:
        peers = await self.database.write(lambda db: turns.erase(db, conversation))
        if peers is not None:
            await self._check_leases()
            await self.database.compact()
        return [PeerContext(**decode_fields(peer)) for peer in peers or ()]

    def _add(
        self, db: Connection, request: Request, record: bytes, holder: int | None = None
    ) -> TurnRow:
        if not request.withdraws:  # a cancel is no new work
            self.database.require_room(len(record))
        return turns.add(db, request, record, holder)

    def _claim(
        self, db: Connection, request: Request, record: bytes, token: int
    ) -> tuple[TurnRow, bytes, bool] | TurnRecord | None:
        """Gives the leased turn, its recorded request, and whether its thread is empty."""
        known = turns.find(db, request)
        if known and known.state:
            return decode_turn(*db.execute(f"{RECORDS} WHERE number = ?", known[:1]).fetchone())
        asked = known or self._add(db, request, record)
        begun = (
            row for row in turns.begun_in(db, asked.conversation) if row.thread == asked.thread
        )
        row = next(begun, asked)
        if row.lease and (row.holder,) in db.execute(
            "SELECT holder FROM agent UNION SELECT ?", (self._holder,)
        ):
            return None
        row = row._replace(attempts=row.attempts + 1, holder=self._holder, lease=token)
        db.execute(
            "UPDATE turns SET begun = 1, attempts = ?, holder = ?, lease = ? WHERE number = ?",
            (row.attempts, row.holder, row.lease, row.number),
        )
        if known or row.number != asked.number:
            [(record,)] = db.execute("SELECT request FROM requests WHERE number = ?", row[:1])
        saved = db.execute("SELECT 1 FROM checkpoints WHERE thread = ? LIMIT 1", (row.thread,))
        return row, record, saved.fetchone() is None

    def _release_soon(self, token: int) -> None:
        self.database.write_soon(lambda db: turns.release(db, self._holder, token))

    def _main_thread(self, conversation: str) -> SqliteTables:
        return SqliteTables(self.database, self._agent, conversation, conversation)

    async def _attach_to(self, conversation: str, statement: str, *values: bytes) -> None:
        def add(db: Connection) -> None:
            turns.use(db, conversation)
            db.execute(statement, (conversation, *values))

        await self.database.write(add)

    async def _check_leases(self) -> None:
        """Stops the turns that have been canceled or erased, by this process or by a command."""
        tokens = list(self._leases)
        statement = f"SELECT lease, canceled FROM {UNFINISHED} WHERE state IS NULL AND holder = ?"
        canceled = dict(await self.database.fetch(statement, self._holder))
        for token in tokens:
            if (lease := self._leases.get(token)) and canceled.get(token, True):
                lease.stop("canceled" if token in canceled else "lost")

    async def _tend(self) -> None:
        while True:
            await asyncio.sleep(_TEND_SECONDS)
            try:
                await self.database.read(self.database.measure_room)
                await self._check_leases()
                if self._store:
                    await self._store.sweep()
                [(free_pages,)] = await self.database.fetch("PRAGMA freelist_count")
                if free_pages > _FREE_PAGES:
                    await self.database.compact()
            except sqlite3.Error as error:
                log.debug("Could not tend the database, and will try again: %s", error)

    async def _expire(self, seconds: float) -> None:
        cutoff = time.time() - seconds

        def erase_if_expired(db: Connection, conversation: str) -> None:
            if db.execute(f"{_EXPIRED} AND conversation = ?", (cutoff, conversation)).fetchone():
                turns.erase(db, conversation)

        while expired := await self.database.fetch(f"{_EXPIRED} LIMIT 1000", cutoff):
            for (conversation,) in expired:
                await self.database.write(partial(erase_if_expired, conversation=conversation))
            await self.database.compact()


def _task_queries(*, by_chat: bool, by_state: bool) -> tuple[str, str]:
    """The statements for the total and for a page."""
    of_state = " AND state = :state" if by_state else ""
    sources = [_IN_CONVERSATION] if by_chat else [_NOT_ENDED, _ENDED + of_state]
    counts = [f"SELECT count(*) {sources[0]}"]
    if not by_chat:
        counts += [
            f"SELECT count(*) {_ENDED}{of_state} AND changed_at < :minute",
            f"{_COUNTED}{of_state} AND span = 60 AND start >= :minute AND start < :day",
            f"{_COUNTED}{of_state} AND span = 86400 AND start >= :day",
        ]
    rows = " UNION ALL ".join(f"SELECT changed_at, number, task {source}" for source in sources)
    return (
        "SELECT " + " + ".join(f"({each})" for each in counts),
        f"{rows} ORDER BY changed_at DESC, number DESC LIMIT :limit OFFSET :offset",
    )


def _json_of(db: Connection, record: Record, number: int) -> bytes:
    """Reads the record only as far as its zero byte, and so leaves its files on the disk."""
    pieces = [b""]
    with db.blobopen(f"{record}s", record, number, readonly=True) as blob:
        while b"\0" not in pieces[-1] and (piece := blob.read(16_384)):
            pieces.append(piece)
    return b"".join(pieces).partition(b"\0")[0]

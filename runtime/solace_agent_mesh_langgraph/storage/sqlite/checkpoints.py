"""One thread's rows in the embedded database. Chunks belong to its whole conversation."""

import json
from collections.abc import Awaitable, Callable, Collection
from sqlite3 import Connection

from ..checkpoints.tables import CheckpointRow, Chunks, Row, Serialised, WriteRow
from ..chunks.format import CHUNK, Link, links_in, upload_place
from ..chunks.splitter import LARGEST_TEXT
from ..contract import LeaseLost
from .database import SqliteDatabase, Work

Write = Callable[[Work[None]], Awaitable[None]]

_HERE = "thread = ? AND namespace = ?"
_CHECKPOINTS = "SELECT namespace, id, parent_id, checkpoint FROM checkpoints"
_PAGE = f"""{_CHECKPOINTS} WHERE thread = ?1 AND namespace = coalesce(?2, namespace)
    AND id = coalesce(?3, id) AND (?4 IS NULL OR number < (
        SELECT min(number) FROM checkpoints WHERE thread = ?1 AND id = ?4
    )) ORDER BY number DESC LIMIT 20"""
_BLOBS = """SELECT channel, b.type, blob FROM json_each(?3, '$.channel_versions') v
    CROSS JOIN blobs b ON thread = ?1 AND namespace = ?2 AND channel = v.key
    AND version = CAST(v.value AS TEXT)"""
_WRITES = f"""SELECT task_path, task_id, idx, channel, type, blob FROM writes
    WHERE {_HERE} AND checkpoint_id = ?"""
_UPLOAD = "SELECT substr(request, ?, ?) FROM turns JOIN requests USING (number) WHERE turn = ?"
_PUT_CHECKPOINT = """INSERT INTO checkpoints
    (thread, namespace, id, parent_id, checkpoint, metadata) VALUES (?, ?, ?, ?, ?, ?)
    ON CONFLICT (thread, namespace, id)
    DO UPDATE SET checkpoint = excluded.checkpoint, metadata = excluded.metadata"""
# A negative index marks an error, an interrupt or its answer, of which the last one counts.
_PUT_WRITE = """INSERT INTO writes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (thread, namespace, checkpoint_id, task_id, idx)
    DO UPDATE SET type = excluded.type, blob = excluded.blob WHERE idx < 0"""


async def _refuse(_: Work[None]) -> None:
    raise LeaseLost


class SqliteTables:
    """`write` does its work only while the lease stands."""

    def __init__(
        self,
        database: SqliteDatabase,
        agent: str,
        conversation: str,
        thread: str,
        write: Write = _refuse,
    ) -> None:
        self.thread_id = f"{agent}/{thread}"
        self._database, self._write = database, write
        self._conversation, self._thread = conversation, thread

    async def checkpoint(self, namespace: str, checkpoint_id: str | None) -> CheckpointRow | None:
        def read(db: Connection) -> CheckpointRow | None:
            found = self._find(db, namespace, checkpoint_id)
            return self._whole(db, *found) if found else None

        return await self._database.read(read)

    async def checkpoints(
        self, namespace: str | None, checkpoint_id: str | None, before: str | None
    ) -> list[CheckpointRow]:
        keys = self._thread, namespace, checkpoint_id, before
        return await self._database.read(
            lambda db: [self._whole(db, *row) for row in db.execute(_PAGE, keys).fetchall()]
        )

    async def delta_history(
        self, namespace: str, checkpoint_id: str | None, channel: str
    ) -> list[tuple[Serialised | None, list[WriteRow]]]:
        def read(db: Connection) -> list[tuple[Serialised | None, list[WriteRow]]]:
            history: list[tuple[Serialised | None, list[WriteRow]]] = []
            found, seed = self._find(db, namespace, checkpoint_id), None
            while not seed and found and found[2] and (found := self._find(db, *found[:3:2])):
                here = self._thread, namespace
                seed = db.execute(
                    f"{_BLOBS} WHERE v.key = ?4", (*here, found[3], channel)
                ).fetchone()
                writes = db.execute(f"{_WRITES} AND channel = ?", (*here, found[1], channel))
                history.append((seed and seed[1:], list(map(WriteRow._make, writes))))
            return history[::-1]

        return await self._database.read(read)

    async def versions(self, namespace: str, channel: str) -> dict[str, Serialised]:
        statement = f"SELECT version, type, blob FROM blobs WHERE {_HERE} AND channel = ?"
        rows = await self._database.fetch(statement, self._thread, namespace, channel)
        return {version: (kind, blob) for version, kind, blob in rows}

    async def follow(self, links: Collection[Link]) -> dict[bytes, bytes | None]:
        found: dict[bytes, bytes | None] = {}
        pending = list(links)

        def read_some(db: Connection) -> None:
            size = 0
            while pending and size < LARGEST_TEXT:
                data = found[pending[-1]] = self._follow(db, pending[-1])
                size += len(data or b"")
                pending.pop()

        while pending:
            await self._database.read(read_some)
        return found

    async def present(self, links: Collection[Link]) -> list[bytes]:
        statement = "SELECT 1 FROM chunks WHERE conversation = ? AND link = ?"
        return await self._database.read(
            lambda db: [
                k for k in links if db.execute(statement, (self._conversation, k)).fetchone()
            ]
        )

    async def put_checkpoint(
        self,
        namespace: str,
        checkpoint_id: str,
        parent_id: str | None,
        checkpoint: str,
        metadata: str,
        blobs: list[Row],
        chunks: Chunks,
    ) -> None:
        here = self._thread, namespace
        rows = [(*here, b["channel"], str(b["version"]), b["type"], b["blob"]) for b in blobs]

        def put(db: Connection) -> None:
            db.executemany("INSERT OR IGNORE INTO blobs VALUES (?, ?, ?, ?, ?, ?)", rows)
            db.execute(_PUT_CHECKPOINT, (*here, checkpoint_id, parent_id, checkpoint, metadata))

        await self._put(put, chunks)

    async def put_writes(
        self,
        namespace: str,
        checkpoint_id: str | None,
        task_id: str,
        task_path: str,
        writes: list[Row],
        chunks: Chunks,
    ) -> None:
        task = self._thread, namespace, checkpoint_id, task_path, task_id
        rows = [(*task, w["idx"], w["channel"], w["type"], w["blob"]) for w in writes]

        def put(db: Connection) -> None:
            db.executemany(_PUT_WRITE, rows)

        await self._put(put, chunks)

    async def clear(self) -> None:
        await self._write(lambda db: delete_thread(db, self._thread))

    async def _put(self, put_rows: Work[None], chunks: Chunks) -> None:
        """Many chunks go in several transactions, so that other tasks write between them.

        They are in order, so each is whole wherever the writing stops.
        """
        left = sum(map(len, chunks.values()))
        is_large, batch, size = left > LARGEST_TEXT, dict[Link, bytes](), 0
        for link, chunk in chunks.items():
            if size >= LARGEST_TEXT:
                await self._write(self._putting(batch, needs=left))
                batch, size, left = {}, 0, left - size
            batch[link] = chunk
            size += len(chunk)
        put_chunks = self._putting(batch, needs=left if is_large else 0)

        def put(db: Connection) -> None:
            put_chunks(db)
            put_rows(db)

        await self._write(put if batch else put_rows)

    def _putting(self, chunks: Chunks, needs: int) -> Work[None]:
        """If the disk lacks the bytes that it `needs`, this task fails and the others go on."""

        def put(db: Connection) -> None:
            if needs:
                self._database.require_room(LARGEST_TEXT, later=needs)
            conversation = self._conversation
            rows = (
                (conversation, k, b"".join(links_in(chunk)), chunk) for k, chunk in chunks.items()
            )
            db.executemany("INSERT OR IGNORE INTO chunks VALUES (?, ?, ?, ?)", rows)
            db.execute(
                "UPDATE conversations SET added_bytes = added_bytes + ? WHERE conversation = ?",
                (sum(map(len, chunks.values())), conversation),
            )

        return put

    def _find(
        self, db: Connection, namespace: str, checkpoint_id: str | None
    ) -> tuple[str, str, str | None, str] | None:
        which = "AND id = ?" if checkpoint_id else "ORDER BY number DESC LIMIT ?"
        keys = self._thread, namespace, checkpoint_id or 1
        return next(db.execute(f"{_CHECKPOINTS} WHERE {_HERE} {which}", keys), None)

    def _whole(
        self, db: Connection, namespace: str, checkpoint_id: str, parent_id: str | None, text: str
    ) -> CheckpointRow:
        here = self._thread, namespace
        blobs = {name: (kind, blob) for name, kind, blob in db.execute(_BLOBS, (*here, text))}
        writes = list(map(WriteRow._make, db.execute(_WRITES, (*here, checkpoint_id))))
        return CheckpointRow(namespace, checkpoint_id, parent_id, json.loads(text), blobs, writes)

    def _follow(self, db: Connection, link: Link) -> bytes | None:
        if link[0] == CHUNK:
            statement = "SELECT chunk FROM chunks WHERE conversation = ? AND link = ?"
            row = db.execute(statement, (self._conversation, link)).fetchone()
        else:
            turn_id, start, size = upload_place(link)
            row = db.execute(_UPLOAD, (start + 1, size, turn_id)).fetchone()
        return row[0] if row else None


def delete_thread(db: Connection, thread: str) -> None:
    for table in ("checkpoints", "blobs", "writes"):
        db.execute(f"DELETE FROM {table} WHERE thread = ?", (thread,))

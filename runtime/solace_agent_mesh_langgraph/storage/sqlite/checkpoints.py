"""Reads and writes one thread's rows, and drops those that no later turn can read.

Chunks belong to the thread's whole conversation.
"""

import json
from collections.abc import Awaitable, Callable, Collection
from sqlite3 import Connection

from ..chunks import CHUNK, LARGEST_TEXT, TYPE_PREFIX, Link, links_in, upload_place
from ..contract import LeaseLost
from ..saver import TRANSCRIPT_PREFIX, CheckpointRow, Chunks, Row, Serialised, WriteRow
from .database import SqliteDatabase, Work

Write = Callable[[Work[None]], Awaitable[None]]

_HERE = "thread = ?1 AND namespace = ?2"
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
    """One thread's rows. `write` does its work only while the lease stands."""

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


_SMALLEST_SWEEP = 16_000  # bytes

# SQLite takes the other columns from the row that has the maximum.
_LATEST = """SELECT namespace, max(number), id, metadata FROM checkpoints
    WHERE thread = ? GROUP BY namespace ORDER BY namespace"""
# Older checkpoints are asked too, since a changed graph no longer counts a former DeltaChannel.
_DELTA_CHANNELS = f"""SELECT DISTINCT key
    FROM checkpoints, json_each(metadata, '$.counters_since_delta_snapshot') WHERE {_HERE}"""
# Goes back from the checkpoint ?3 for as long as the channel ?4 has a version but no value.
_SNAPSHOT = f"""WITH RECURSIVE chain (number, parent_id, checkpoint) AS (
        SELECT number, parent_id, checkpoint FROM checkpoints WHERE number = ?3
        UNION ALL SELECT parent.number, parent.parent_id, parent.checkpoint FROM chain
        CROSS JOIN json_each(chain.checkpoint, '$.channel_versions') v ON v.key = ?4
        CROSS JOIN checkpoints parent ON {_HERE} AND parent.id = chain.parent_id
        WHERE NOT EXISTS (
            SELECT 1 FROM blobs WHERE {_HERE} AND channel = ?4 AND version = CAST(v.value AS TEXT))
    ) SELECT min(number) FROM chain"""
_DELETE_WRITES = f"""DELETE FROM writes WHERE {_HERE}
    AND checkpoint_id NOT IN (SELECT id FROM checkpoints WHERE {_HERE})"""
_DELETE_BLOBS = f"""DELETE FROM blobs WHERE {_HERE}
    AND channel NOT GLOB '{TRANSCRIPT_PREFIX}*' AND (channel, version) NOT IN (
        SELECT key, CAST(value AS TEXT)
        FROM checkpoints, json_each(checkpoint, '$.channel_versions') WHERE {_HERE})"""
# A conversation's threads are its own, and the branches that add a slash and an id to it.
THREADS = "(thread = ?1 OR thread > ?1 || '/' AND thread < ?1 || '0')"
_ROOTS = f"""SELECT blob FROM blobs WHERE {THREADS} AND type GLOB '{TYPE_PREFIX}*'
    UNION ALL SELECT blob FROM writes WHERE {THREADS} AND type GLOB '{TYPE_PREFIX}*'"""


def prune_thread(db: Connection, thread: str) -> None:
    """Keeps the latest checkpoint of the graph, and of each subgraph that can be resumed.

    A DeltaChannel is rebuilt from the writes since its snapshot, so those checkpoints stay too.
    """
    root = None
    for namespace, number, latest, metadata in db.execute(_LATEST, (thread,)).fetchall():
        root, here = root if namespace else latest, (thread, namespace)
        # Only the namespace of one call of a subgraph has a colon. It ends with the root's step.
        if ":" in namespace and json.loads(metadata).get("parents", {}).get("") != root:
            for table in ("checkpoints", "blobs", "writes"):
                db.execute(f"DELETE FROM {table} WHERE {_HERE}", here)
            continue
        snapshots = (
            db.execute(_SNAPSHOT, (*here, number, channel)).fetchone()[0]
            for (channel,) in db.execute(_DELTA_CHANNELS, here).fetchall()
        )
        older = f"DELETE FROM checkpoints WHERE {_HERE} AND number < ?3"
        if db.execute(older, (*here, min(snapshots, default=number))).rowcount:
            db.execute(_DELETE_WRITES, here)
            db.execute(_DELETE_BLOBS, here)


def sweep_chunks(db: Connection, conversation: str) -> None:
    """Looks only once the chunks have doubled, so that a long chat's turns cost no more."""
    key = (conversation,)
    [(swept, added)] = db.execute(
        "SELECT swept_bytes, added_bytes FROM conversations WHERE conversation = ?", key
    )
    if added < max(swept, _SMALLEST_SWEEP):
        return
    rows = db.execute("SELECT link, links, length(chunk) FROM chunks WHERE conversation = ?", key)
    unreached = {link: (links, size) for link, links, size in rows}
    pending, kept = [link for (blob,) in db.execute(_ROOTS, key) for link in links_in(blob)], 0
    while pending:
        links, size = unreached.pop(pending.pop(), (b"", 0))
        pending += links_in(links)
        kept += size
    db.executemany(
        "DELETE FROM chunks WHERE conversation = ? AND link = ?",
        ((conversation, link) for link in unreached),
    )
    db.execute(
        "UPDATE conversations SET swept_bytes = ?, added_bytes = 0 WHERE conversation = ?",
        (kept, conversation),
    )

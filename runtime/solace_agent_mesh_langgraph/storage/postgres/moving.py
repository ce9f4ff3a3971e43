"""Brings an agent's embedded database into Postgres, in one transaction.

A move that dies midway leaves both as they were. One that has committed is noted in `sam_moves`,
so that it is never made twice, whatever becomes of the file.
"""

import json
import logging
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import psycopg

from ...errors import SetupError
from ..sqlite import files
from ..sqlite.store import vectors_in
from .database import Database, DatabaseConnection, describe
from .schema import prepare_store
from .store import root_label

log = logging.getLogger(__name__)

_BATCH_ROWS, _BATCH_BYTES = 1000, 4_000_000

# `taken` holds the conversations that have gone on in Postgres, whose state there stays as it is.
_FREE = "conversation NOT IN taken"
_FREE_THREAD = f"thread IN (SELECT thread FROM turns WHERE {_FREE})"
# Each is where the rows go, with the form of one row there, and their query in the file.
_TABLES = [
    (
        "sam_conversations VALUES (%s, %s, to_timestamp(%s))",
        "SELECT :prefix || conversation, :agent, used_at FROM conversations",
    ),
    (
        """sam_turns (turn, agent, caller, task, conversation, thread_id, changed_at, request,
            outcome, state, attempts, canceled, begun, paused, followed)
        VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s = 1, %s = 1, %s = 1, %s = 1)""",
        f"""SELECT :prefix || turn, :agent, :prefix || caller,
            :prefix || task, :prefix || conversation, :prefix || thread, changed_at, request,
            outcome, state, attempts, canceled, begun AND {_FREE}, paused AND {_FREE}, followed
        FROM turns CROSS JOIN requests USING (number) LEFT JOIN outcomes USING (number)
        ORDER BY turns.number""",
    ),
    (
        "sam_push_configs (conversation, task, id, config) VALUES (%s, sha256(%s), sha256(%s), %s)",
        "SELECT :prefix || conversation, task, id, config FROM push_configs ORDER BY number",
    ),
    (
        "sam_peer_contexts (conversation, id, peer) VALUES (%s, sha256(%s), %s)",
        "SELECT :prefix || conversation, peer, peer FROM peer_contexts ORDER BY number",
    ),
    (
        """checkpoints (thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, checkpoint,
            metadata) VALUES (%s, %s, %s, %s, %s::jsonb, %s::jsonb)""",
        f"""SELECT :prefix || thread, namespace, id, parent_id, checkpoint, metadata
        FROM checkpoints WHERE {_FREE_THREAD}""",
    ),
    (
        """checkpoint_blobs (thread_id, checkpoint_ns, channel, version, type, blob)
        VALUES (%s, %s, %s, %s, %s, %s)""",
        f"""SELECT :prefix || thread, namespace, channel, version, type, blob
        FROM blobs WHERE {_FREE_THREAD}""",
    ),
    (
        """checkpoint_writes (thread_id, checkpoint_ns, checkpoint_id, task_path, task_id, idx,
            channel, type, blob) VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s)""",
        f"""SELECT :prefix || thread, namespace, checkpoint_id, task_path, task_id, idx, channel,
        type, blob FROM writes WHERE {_FREE_THREAD}""",
    ),
    (
        "sam_chunks VALUES (%s, %s, %s)",
        f"SELECT :prefix || conversation, substr(link, 2), chunk FROM chunks WHERE {_FREE}",
    ),
]
_ITEMS = """store (prefix, key, value, created_at, updated_at, expires_at, ttl_minutes)
    VALUES (%s, %s, %s::jsonb, to_timestamp(%s), to_timestamp(%s), to_timestamp(%s), %s)"""
_DELETE_OLDER = "DELETE FROM store WHERE prefix = %s AND key = %s AND updated_at < to_timestamp(%s)"
# Only for the items that came from the file, and not for those that Postgres had under their names.
_VECTORS = """store_vectors (prefix, key, field_name, embedding) SELECT prefix, key, %s, %s::vector
    FROM store WHERE prefix = %s AND key = %s AND updated_at = to_timestamp(%s)"""


class Move:
    def __init__(self, path: Path, agent: str) -> None:
        self._path, self._agent = path, agent

    async def run(self, database: Database, *, with_vectors: bool) -> None:
        """Does nothing if the agent has no file."""
        path, lock = self._path, files.FileLock(self._path)
        if not files.exists(path):
            return
        await lock.acquire("It then moves that file to Postgres.")
        try:
            if files.exists(path):  # or another replica on this folder has moved it meanwhile
                with (
                    files.explained(path),
                    closing(files.connect(path, new_agent=self._agent)) as db,
                ):
                    await self._copy_once(db, database, with_vectors)
                kept = files.set_aside(path)
                log.info("The move is done. The file is now %s, and is no longer used.", kept)
        except psycopg.Error as error:
            raise SetupError(
                f"SAM_DATABASE_URL: could not move {path} to Postgres: {describe(error)}. Nothing "
                "is lost. Start the agent again when that is mended."
            ) from None
        finally:
            lock.release()

    async def _copy_once(self, db: sqlite3.Connection, pool: Database, with_vectors: bool) -> None:
        log.info("Moving %s to Postgres", self._path)
        if has_items := db.execute("SELECT 1 FROM items").fetchone():
            await prepare_store(pool, with_vectors=with_vectors)
        [(holder, secret)] = db.execute("SELECT coalesce(holder, 0), secret FROM agent")
        async with await pool.connect() as postgres, postgres.transaction():
            note = "INSERT INTO sam_moves VALUES ($1, $2, $3) ON CONFLICT DO NOTHING RETURNING 1"
            if not await postgres.fetch(note, (self._agent, holder, secret)):
                return
            await self._note_taken(db, postgres)
            names = {"agent": self._agent, "prefix": f"{self._agent}/"}
            for target, query in _TABLES:
                await _insert_in_bulk(postgres, target, db.execute(query, names))
            if has_items:
                older = ((prefix, key, at) for prefix, key, _, _, at, *_ in self._items(db))
                await _execute(postgres, _DELETE_OLDER, older)
                await _insert(postgres, _ITEMS, self._items(db))
            if has_items and with_vectors:
                await _insert(postgres, _VECTORS, self._vectors(db))

    async def _note_taken(self, db: sqlite3.Connection, postgres: DatabaseConnection) -> None:
        """The file replaces a conversation of which Postgres has only turns that it has too."""
        db.execute("CREATE TEMP TABLE taken (conversation TEXT PRIMARY KEY)")
        prefix, taken = f"{self._agent}/", 0
        statement = """SELECT conversation, array_agg(turn) FROM sam_turns
            WHERE conversation = ANY($1) GROUP BY conversation"""
        for batch in _batches(db.execute("SELECT ? || conversation FROM conversations", (prefix,))):
            for key, theirs in await postgres.fetch(statement, ([key for (key,) in batch],)):
                name = key.removeprefix(prefix)
                ours = db.execute(
                    "SELECT ? || turn FROM turns WHERE conversation = ?", (prefix, name)
                )
                if {turn for (turn,) in ours}.issuperset(theirs):
                    await postgres.fetch("SELECT sam_erase($1)", (key,))
                else:
                    taken += db.execute("INSERT INTO taken VALUES (?)", (name,)).rowcount
        if taken:
            log.warning(
                "%d conversations have gone on in Postgres already, and keep the state that they "
                "have there. Keep the file if you need their state in it.",
                taken,
            )

    def _items(self, db: sqlite3.Connection) -> Iterator[tuple[Any, ...]]:
        columns = "prefix, key, value, created_at, updated_at, expires_at, round(ttl_minutes)"
        for prefix, key, value, *times in db.execute(f"SELECT {columns} FROM items"):
            yield *self._address(prefix, key), _as_jsonb(value), *times

    def _vectors(self, db: sqlite3.Connection) -> Iterator[tuple[Any, ...]]:
        rows = db.execute("SELECT prefix, key, vectors, fields, updated_at FROM items")
        for prefix, key, vectors, fields, updated_at in rows:
            for name, vector in vectors_in(vectors, fields).items():
                yield name, str(list(vector)), *self._address(prefix, key), updated_at

    def _address(self, prefix: str, key: str) -> list[str]:
        names = f"{root_label(self._agent)}.{prefix}".removesuffix("."), key
        return [name.replace("\0", "\ufffd") for name in names]


def _as_jsonb(text: str) -> str:
    """JSONB can hold no zero character and no lone surrogate, so each becomes U+FFFD."""
    unescaped = json.dumps(json.loads(text), ensure_ascii=False)
    refused = r"(\\\\)|\\u0000|[\ud800-\udfff]"
    return re.sub(refused, lambda found: found[1] or "\ufffd", unescaped)


async def _insert(postgres: DatabaseConnection, target: str, rows: Iterable[Any]) -> None:
    await _execute(postgres, f"INSERT INTO {target} ON CONFLICT DO NOTHING", rows)


async def _insert_in_bulk(postgres: DatabaseConnection, target: str, rows: Iterable[Any]) -> None:
    """One statement takes a whole batch, since the tasks are counted after each statement."""
    table, _, row_form = target.partition("VALUES")
    for batch in _batches(rows):
        values = ",".join([row_form] * len(batch))
        statement = f"INSERT INTO {table} VALUES {values} ON CONFLICT DO NOTHING"
        await postgres.execute(statement, [value for row in batch for value in row])


async def _execute(postgres: DatabaseConnection, statement: str, rows: Iterable[Any]) -> None:
    async with postgres.cursor() as cursor:
        for batch in _batches(rows):
            await cursor.executemany(statement, batch)


def _batches(rows: Iterable[Any]) -> Iterator[list[Any]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += sum(len(value) for value in row if isinstance(value, str | bytes))
        if len(batch) >= _BATCH_ROWS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch

"""One thread's rows, in the tables of langgraph-checkpoint-postgres. Each call is one statement."""

import json
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from ..checkpoints.tables import CheckpointRow, Chunks, Row, Serialised, WriteRow
from ..chunks.format import Link
from ..contract import LeaseLost
from .connection import Rows

# In each query $1 is the thread, and $2 the namespace. Checkpoints are in the order of their ids,
# which `compat.make_later_ids` keeps rising whatever a replica's clock says.
# Not `::bytea`, which reads a backslash in a node's name as an escape.
_WRITES = """
    SELECT array_agg(array[convert_to(task_id, 'UTF8'), convert_to(channel, 'UTF8'),
        w.type::bytea, w.blob, convert_to(task_path, 'UTF8'), idx::text::bytea])
    FROM checkpoint_writes w WHERE thread_id = $1"""
_SELECT = f"""
    SELECT checkpoint, checkpoint_ns, checkpoint_id, parent_checkpoint_id, (
        SELECT array_agg(array[convert_to(v.key, 'UTF8'), b.type::bytea, b.blob])
        FROM jsonb_each_text(checkpoint -> 'channel_versions') v, LATERAL (
            SELECT type, blob FROM checkpoint_blobs WHERE thread_id = $1
            AND checkpoint_ns = c.checkpoint_ns AND channel = v.key AND version = v.value LIMIT 1
        ) b
    ), ({_WRITES} AND checkpoint_ns = c.checkpoint_ns AND checkpoint_id = c.checkpoint_id)
    FROM checkpoints c"""
_LATEST = f"""{_SELECT} WHERE thread_id = $1 AND checkpoint_ns = $2
    ORDER BY checkpoint_id DESC LIMIT 1"""
_BY_ID = f"{_SELECT} WHERE thread_id = $1 AND checkpoint_ns = $2 AND checkpoint_id = $3"
_LIST = f"""{_SELECT} WHERE thread_id = $1
    AND checkpoint_ns = coalesce($2, checkpoint_ns) AND checkpoint_id = coalesce($3, checkpoint_id)
    AND ($4::text IS NULL OR checkpoint_id < $4) ORDER BY checkpoint_id DESC LIMIT 20"""
# A checkpoint's ancestors back to the nearest that holds the channel's value, oldest first.
_DELTA_HISTORY = f"""
    WITH RECURSIVE chain (depth, id, parent, type, blob) AS (
        (SELECT 0, checkpoint_id, parent_checkpoint_id, NULL::text, NULL::bytea FROM checkpoints
         WHERE thread_id = $1 AND checkpoint_ns = $2 AND checkpoint_id = coalesce($3, checkpoint_id)
         ORDER BY checkpoint_id DESC LIMIT 1)
        UNION ALL
        SELECT depth + 1, c.checkpoint_id, c.parent_checkpoint_id, b.type, b.blob FROM chain
        CROSS JOIN LATERAL (
            SELECT * FROM checkpoints
            WHERE thread_id = $1 AND checkpoint_ns = $2 AND checkpoint_id = chain.parent LIMIT 1
        ) c
        LEFT JOIN LATERAL (
            SELECT type, blob FROM checkpoint_blobs
            WHERE thread_id = $1 AND checkpoint_ns = $2 AND channel = $4
            AND version = c.checkpoint -> 'channel_versions' ->> $4 LIMIT 1
        ) b ON true
        WHERE chain.type IS NULL
    )
    SELECT type, blob, (
        {_WRITES} AND checkpoint_ns = $2 AND checkpoint_id = chain.id AND channel = $4
    ) FROM chain WHERE depth > 0 ORDER BY depth DESC"""
_VERSIONS = """SELECT version, type, blob FROM checkpoint_blobs
    WHERE thread_id = $1 AND checkpoint_ns = $2 AND channel = $3"""
_FOLLOW = "SELECT link, sam_follow($1, link) FROM sam_parts($2) link"
_PRESENT = "SELECT link FROM sam_parts($2) link WHERE sam_follow($1, link) IS NOT NULL"


async def _refuse(*_: Any) -> None:
    raise LeaseLost


class PostgresTables:
    """`write` calls an SQL function with the lease's identity, and raises if that is stale."""

    def __init__(
        self,
        read: Callable[..., Awaitable[Rows]],
        thread_id: str,
        write: Callable[..., Awaitable[Any]] = _refuse,
        *,
        is_branch: bool = False,
    ) -> None:
        self._read, self.thread_id, self._write, self._is_branch = read, thread_id, write, is_branch

    async def checkpoint(self, namespace: str, checkpoint_id: str | None) -> CheckpointRow | None:
        if checkpoint_id:
            rows = await self._read(_BY_ID, self.thread_id, namespace, checkpoint_id)
        else:
            rows = await self._read(_LATEST, self.thread_id, namespace)
        return _checkpoint(*rows[0]) if rows else None

    async def checkpoints(
        self, namespace: str | None, checkpoint_id: str | None, before: str | None
    ) -> list[CheckpointRow]:
        rows = await self._read(_LIST, self.thread_id, namespace, checkpoint_id, before)
        return [_checkpoint(*row) for row in rows]

    async def delta_history(
        self, namespace: str, checkpoint_id: str | None, channel: str
    ) -> list[tuple[Serialised | None, list[WriteRow]]]:
        keys = self.thread_id, namespace, checkpoint_id, channel
        rows = await self._read(_DELTA_HISTORY, *keys)
        return [(kind and (kind, seed), _writes(writes)) for kind, seed, writes in rows]

    async def versions(self, namespace: str, channel: str) -> dict[str, Serialised]:
        rows = await self._read(_VERSIONS, self.thread_id, namespace, channel)
        return {version: (kind, blob) for version, kind, blob in rows}

    async def follow(self, links: Collection[Link]) -> dict[bytes, bytes | None]:
        return dict(await self._read(_FOLLOW, self.thread_id, b"".join(links)))

    async def present(self, links: Collection[Link]) -> list[bytes]:
        if self._is_branch:
            # It links to chunks that another lease wrote. The question counts as a write, so a
            # standby that lacks those chunks lacks this write too.
            return list(await self._write("sam_present", b"".join(links)))
        rows = await self._read(_PRESENT, self.thread_id, b"".join(links))
        return [link for (link,) in rows]

    async def put_checkpoint(self, *arguments: Any) -> None:
        await self._put("sam_put_checkpoint", *arguments)

    async def put_writes(self, *arguments: Any) -> None:
        await self._put("sam_put_writes", *arguments)

    async def clear(self) -> None:
        await self._write("sam_clear_thread")

    async def _put(self, function: str, *arguments: Any) -> None:
        *keys, rows, chunks = arguments
        await self._write(function, *keys, *_packed(rows, chunks))


def _checkpoint(
    checkpoint: Any,
    namespace: str,
    checkpoint_id: str,
    parent_id: str | None,
    blobs: list[list[bytes]] | None,
    writes: list[list[bytes]] | None,
) -> CheckpointRow:
    values = {channel.decode(): (kind.decode(), blob) for channel, kind, blob in blobs or ()}
    return CheckpointRow(namespace, checkpoint_id, parent_id, checkpoint, values, _writes(writes))


def _writes(writes: list[list[bytes]] | None) -> list[WriteRow]:
    return [
        WriteRow(path.decode(), task.decode(), int(index), channel.decode(), kind.decode(), blob)
        for task, channel, kind, blob, path, index in writes or ()
    ]


def _packed(rows: list[Row], chunks: Chunks) -> list[str | bytes]:
    """Rows and chunks as JSON that names their places in one run of bytes. Arrays cost more."""
    placed, blobs, start = [], [], 0
    for row in (*rows, *({"blob": chunk} for chunk in chunks.values())):
        blobs.append(blob := row.pop("blob"))
        placed.append(row | {"start": start, "size": len(blob)})
        start += len(blob)
    packed: list[str | bytes] = [json.dumps(placed[: len(rows)]), b"".join(blobs)]
    return [*packed, json.dumps(placed[len(rows) :])] if chunks else packed

"""A replica's hold on one thread. The database checks it inside every write.

Statements that write are numbered and sent one at a time, and the lease's row has the last number.
If a failover loses a write, the next finds a lower number there, and the lease is lost. The turn
then goes on from what is stored, so nothing is built on rows that are gone.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, islice
from typing import Any

from ...tasks import Outcome, TurnRecord
from ..chunks import Link
from ..codec import encode_outcome
from ..contract import Closed, LeaseLost
from ..saver import (
    CheckpointRow,
    Chunks,
    ChunkSaver,
    Row,
    Serialised,
    ThreadTables,
    ThreadValues,
    WriteRow,
)
from .database import Database, Rows
from .replica import Replica
from .schema import IF_CURRENT

# $1 to $3 name the lease, $4 is its last acknowledged write, and $5 is this one.
_COUNTED = "sam_count_write($1, $2, $3, $4, $5)"
# Takes no lock, and holds if the lease is gone, as it is when a finish is repeated.
_NO_WRITE_IS_LOST = """NOT EXISTS (SELECT FROM sam_leases
    WHERE thread_id = $1 AND replica = $2 AND token = $3 AND writes < $4)"""


_CALLS_AT_ONCE = 16


@dataclass(eq=False)
class _Statement:
    """A call of an SQL function, whose first three arguments name the lease."""

    function: str
    arguments: tuple[Any, ...]
    result: Any = None


class PostgresLease:
    def __init__(
        self,
        database: Database,
        replica: Replica,
        token: int,
        agent: str,
        turn: TurnRecord,
        values_in: Callable[[ThreadTables], ThreadValues],
        *,
        is_empty: bool,
    ) -> None:
        self._database, self._replica, self._token, self._agent = database, replica, token, agent
        self._ended = False
        self._writing = asyncio.Lock()
        self._unsent: dict[_Statement, None] = {}  # in order
        self._sent = self._acknowledged = 0
        self._is_in_doubt = False  # whether the last write was given up, and may yet be stored
        self.turn = turn
        self.thread_id = f"{agent}/{turn.request.thread}"
        self.stopped: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        tables = PostgresTables(
            self._read, self.thread_id, self._write, is_branch=bool(turn.request.branch)
        )
        self.checkpointer = ChunkSaver(values_in(tables), is_empty=is_empty)
        replica.watch(token, self.stop)

    def stop(self, reason: str) -> None:
        if reason == "lost":
            self._ended = True
            self._replica.drop(self._token)
        if not self.stopped.done():
            self.stopped.set_result(reason)

    async def finish(self, outcome: Outcome) -> None:
        request = self.turn.request
        keys = f"{self._agent}/{request.turn_id}", f"{self._agent}/{request.conversation}"
        ending = encode_outcome(outcome), outcome.state, outcome.ended_at
        # A beat that finds the lease gone from now on does not mean a takeover.
        self._replica.watch(self._token, None)
        try:
            call = _Statement("sam_finish", (*keys, *ending, bool(request.branch)))
            await self._send(_NO_WRITE_IS_LOST, [call])
            self._ended = True
        finally:
            self._replica.drop(self._token)

    async def release(self) -> None:
        self._replica.drop(self._token)
        if not self._ended:
            self._ended = True
            with suppress(Closed):
                await self._database.run("SELECT sam_release($1, $2, $3)", *self._identity)

    @property
    def _identity(self) -> tuple[str, str, int]:
        return self.thread_id, self._replica.id, self._token

    async def _read(self, statement: str, *parameters: Any) -> Rows:
        # Settle a write that was given up, or the read could see rows that a failover may lose.
        if self._is_in_doubt:
            await self._write("sam_holds")
        return await self._database.run(statement, *parameters)

    async def _write(self, function: str, *arguments: Any) -> Any:
        """Writes that come together share a statement, as a step's writes and checkpoint do."""
        call = _Statement(function, arguments)
        self._unsent[call] = None
        try:
            await asyncio.sleep(0)  # lets the others of this tick join
            async with self._writing:
                while call in self._unsent:  # unless another writer has sent it
                    await self._send_unsent()
        finally:
            self._unsent.pop(call, None)
        return call.result

    async def _send_unsent(self) -> None:
        calls = list(islice(self._unsent, _CALLS_AT_ONCE))
        self._sent += 1
        try:
            await self._send(_COUNTED, calls)
        except asyncio.CancelledError:
            self._is_in_doubt = True
            raise
        self._acknowledged, self._is_in_doubt = self._sent, False
        for call in calls:
            self._unsent.pop(call, None)

    async def _send(self, condition: str, calls: list[_Statement]) -> None:
        """Gives each call its result, or raises `LeaseLost`."""
        rows: Rows = []
        if not self._ended:
            functions = tuple((call.function, len(call.arguments)) for call in calls)
            lease = *self._identity, self._acknowledged, self._sent
            arguments = (argument for call in calls for argument in call.arguments)
            with suppress(Closed):
                statement = _statement(condition, functions)
                rows = await self._database.run(statement, *lease, *arguments)
        if not rows or None in rows[0] or False in rows[0]:
            if not self._ended:
                self.stop("lost")
            raise LeaseLost(self.thread_id)
        for call, result in zip(calls, rows[0], strict=True):
            call.result = result


@lru_cache
def _statement(condition: str, functions: tuple[tuple[str, int], ...]) -> str:
    """Calls the functions in order, each with so many arguments, if the condition holds."""
    places = (f"${number}" for number in count(6))
    calls = (
        f"{function}({', '.join(['$1, $2, $3', *islice(places, arity)])})"
        for function, arity in functions
    )
    return f"SELECT {', '.join(calls)} {IF_CURRENT} AND {condition}"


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
    """One thread's rows, in the tables of langgraph-checkpoint-postgres. A call is one statement.

    `write` calls an SQL function with the lease's identity, and raises if the lease is stale.
    """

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

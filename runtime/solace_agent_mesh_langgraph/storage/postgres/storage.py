"""The storage on Postgres. The rules that replicas must agree on are in schema.sql."""

import asyncio
import json
import uuid
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from ...concurrency import keep_trying
from ...settings.storage import StorageSettings
from ...tasks import (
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
    Lease,
    Outline,
    Span,
    StorageFull,
    counted_periods,
    start_retention,
)
from ..saver import ChunkSaver, ThreadValues, uploads_in
from ..store import Config
from .database import SLOW_SECONDS, Database, Rows
from .lease import PostgresLease, PostgresTables
from .mailbox import PostgresMailbox
from .moving import Move
from .replica import Replica
from .schema import IF_CURRENT, explained, prepare
from .store import PostgresStore

_STARTUP_SECONDS = 10
_RETENTION_BATCH = 100
_MOST_ROWS = 2**61  # an offset and a limit must add up to a bigint

_TURNS = "SELECT request, outcome, attempts FROM sam_turns"
_JSON_OF = """substr({0}, 1,
    coalesce(nullif(position(decode('00', 'hex') IN {0}), 0) - 1, length({0})))"""
_OUTLINES = f"""SELECT {_JSON_OF.format("request")}, {_JSON_OF.format("outcome")}, attempts
    FROM sam_turns WHERE conversation = $1
    AND number >= coalesce((SELECT number FROM sam_turns WHERE turn = $2), 0) ORDER BY number"""
_LARGE_REQUEST = 100_000  # bytes
_CLAIM = "sam_claim_turn($1, $2, $3, $4) claim"
# Takes the request's digest in its place, and gives no row unless that very request is recorded.
_CLAIM_RECORDED = """(
        SELECT request FROM sam_turns
        WHERE turn = $1::json ->> 'turn' AND sha256(request) = $2 OFFSET 0
    ) recorded, sam_claim_turn($1, request, $3, $4) claim"""
_HAS_CHUNKS = "EXISTS (SELECT FROM sam_chunks WHERE thread_id = $5)"
_ABANDONED = """
    WITH oldest AS (SELECT number, request FROM sam_turns t
    WHERE outcome IS NULL AND agent = $1
    AND (awaited_until IS NULL OR awaited_until < now())
    AND (accepted_by IS NULL OR NOT sam_is_alive(accepted_by, $2))
    AND NOT coalesce(
        (SELECT sam_is_alive(replica, $2) FROM sam_leases l WHERE l.thread_id = t.thread_id), false
    )
    ORDER BY number LIMIT $3)
    SELECT request FROM (
        SELECT *, sum(length(request)) OVER (ORDER BY number) AS total FROM oldest
    ) summed WHERE total - length(request) < $4 ORDER BY number"""
_COUNT_PAUSED = """SELECT count(*) FROM sam_turns t WHERE paused AND agent = $1
    AND NOT EXISTS (SELECT FROM sam_turns WHERE thread_id = t.thread_id AND outcome IS NULL)"""
_IS_RECORDED = "SELECT FROM sam_turns WHERE turn = $1"
_WAS_ERASED = f"SELECT FROM sam_erased_turns WHERE turn = $1 AND NOT EXISTS ({_IS_RECORDED})"
_STORED_BYTES = """SELECT sum(pg_total_relation_size(oid)) FROM pg_class
    WHERE relnamespace = quote_ident(current_schema())::regnamespace AND relname IN (
    'sam_turns', 'sam_task_counts', 'sam_conversations', 'sam_chunks', 'sam_push_configs',
    'sam_peer_contexts', 'checkpoints',
    'checkpoint_blobs', 'checkpoint_writes', 'store', 'store_vectors')"""
# An agent keeps the secret of its embedded database, so that a retry is still the same task.
SECRET = """SELECT coalesce(
    (SELECT secret FROM sam_moves WHERE agent = $1 ORDER BY moved_at LIMIT 1), secret
) FROM sam_secret"""
# $1 is the caller, $2 a conversation, $3 a state, and $4, $8 and $9 come from `counted_periods`.
# `few` looks at each turn of the conversation, or else at each unfinished turn. The rest come in
# order from an index, and are counted already. OFFSET 0 keeps the planner from other indexes.
_ENDED = """FROM sam_turns WHERE $2::text IS NULL AND caller = $1 AND changed_at >= $4
    AND state IS NOT NULL AND NOT followed AND ($3::text IS NULL OR state = $3)"""
_COUNTED = """SELECT coalesce(sum(tasks), 0)::bigint FROM sam_task_counts WHERE $2::text IS NULL
    AND caller = sha256(convert_to($1, 'UTF8')) AND ($3::text IS NULL OR state = $3)"""
_TASKS = f"""
    WITH few AS (
        SELECT turn, task, number, changed_at FROM (
            SELECT * FROM sam_turns
            WHERE conversation = $2::text OR $2::text IS NULL AND outcome IS NULL OFFSET 0
        ) turns WHERE caller = $1 AND NOT followed AND changed_at >= $4 AND ($3::text IS NULL
            OR coalesce(state, CASE attempts WHEN 0 THEN 'submitted' ELSE 'working' END) = $3)
    ), matches AS (
        SELECT * FROM few UNION ALL (
            SELECT turn, task, number, changed_at {_ENDED}
            ORDER BY changed_at DESC, number DESC LIMIT $5::bigint + $6::bigint
        )
    ), sized AS (
        SELECT *, sum(size) OVER (ORDER BY changed_at DESC, number DESC) - size AS before
        FROM (SELECT * FROM matches ORDER BY changed_at DESC, number DESC OFFSET $5 LIMIT $6) m,
        LATERAL (
            SELECT sum(length(request) + coalesce(length(outcome), 0)) AS size
            FROM sam_turns WHERE task = m.task
        ) measured
    )
    SELECT total, request, outcome, attempts
    FROM (
        SELECT (SELECT count(*) FROM few) + (SELECT count(*) {_ENDED} AND changed_at < $8)
            + ({_COUNTED} AND span = 60 AND start >= $8::bigint AND start < $9::bigint)
            + ({_COUNTED} AND span = 86400 AND start >= $9::bigint) AS total OFFSET 0
    ) counted
    LEFT JOIN sized page ON before < $7
    LEFT JOIN sam_turns USING (turn)
    ORDER BY page.changed_at DESC, page.number DESC"""


class PostgresStorage:
    durable = shared = True
    # False even while a move waits for the file, since readiness tells an operator that it is done.
    is_waiting = False
    secret: bytes

    def __init__(
        self,
        url: str,
        settings: StorageSettings,
        agent: str,
        pool: Database | None = None,
        embedded: Path | None = None,
    ) -> None:
        """A `pool` is borrowed. `embedded` is the agent's file, if it ran with no database."""
        self._url, self._embedded = url, embedded
        self._timeout = settings.lease_seconds
        self._store: PostgresStore | None = None
        self._agent = agent
        self._retention_days = settings.retention_days
        self._retention: asyncio.Task[None] | None = None
        self.database = pool or Database(url, settings.pool_size, settings.lease_seconds)
        self._owns_pool = pool is None
        self._replica = Replica(url, settings.lease_seconds)
        self.mailbox = PostgresMailbox(self.database, self._replica, agent, settings.lease_seconds)
        self.announcing, self.cancel_orders = self.mailbox.announcing, self.mailbox.cancel_orders
        self._cache = ChunkCache()

    @property
    def ready(self) -> bool:
        is_stuck = any(pool.is_cut_off or pool.blockage.is_stalled for pool in self._pools)
        return self._replica.connected and not is_stuck

    @property
    def is_full(self) -> bool:
        return any(pool.blockage.is_full for pool in self._pools)

    @property
    def _pools(self) -> list[Database]:
        return [self.database, self._store.database] if self._store else [self.database]

    @property
    def connections(self) -> dict[str, int]:
        return self.database.connections

    async def open(self, wait: float | None = None) -> None:
        try:
            attempt = partial(prepare, self.database, self._replica.register)
            await keep_trying(attempt, _STARTUP_SECONDS if wait is None else wait)
            if self._store:
                await self._store.open()
            if self._embedded:
                has_index = bool(self._store and self._store.index_config)
                await Move(self._embedded, self._agent).run(self.database, with_vectors=has_index)
            with explained():
                [(self.secret,)] = await self.database.run(SECRET, self._agent)
        except BaseException:
            if self._store:
                await self._store.close()
            await self._close_pool()
            raise
        self._replica.start(self.database)
        self._retention = start_retention(self._retention_days, self._expire)

    async def close(self) -> None:
        self.mailbox.close()
        if self._retention:
            self._retention.cancel()
        try:
            if self._store:
                await self._store.close()
            await self._replica.leave(self.database)
        finally:
            await self._close_pool()

    async def _close_pool(self) -> None:
        if self._owns_pool:
            await self.database.close()

    def make_store(self, config: Config) -> PostgresStore:
        self._store = PostgresStore(config, self._url, self._timeout, self._agent)
        return self._store

    async def accept(self, request: Request) -> None:
        record = self._record(request)
        await self._add(request, "SELECT FROM sam_record($1, $2, $3)", *record, self._replica.id)

    async def claim(self, request: Request) -> Lease | TurnRecord | None:
        record = self._record(request)
        token = self._replica.new_token()
        claimed = None
        try:
            claimed = await self._claim(request, record, token)
            return claimed
        finally:
            if not isinstance(claimed, PostgresLease):
                self._replica.drop(token)

    async def settle(self, request: Request, outcome: Outcome) -> bool:
        [(settled,)] = await self._write(
            "SELECT sam_settle($1, $2, $3, $4, $5, $6)",
            *self._record(request),
            encode_outcome(outcome),
            outcome.state,
            outcome.ended_at,
            uuid.uuid4().hex,
        )
        return bool(settled)

    async def cancel(self, turn: TurnRecord) -> None:
        holders = await self.database.run(
            """UPDATE sam_turns t SET canceled = true WHERE turn = $1 AND outcome IS NULL
            RETURNING (SELECT token FROM sam_leases l
                WHERE l.thread_id = t.thread_id AND l.turn = t.turn AND replica = $2)""",
            self._key(turn.request.turn_id),
            self._replica.id,
        )
        for (token,) in holders:  # stops our own turn now, and not at the next beat
            self._replica.stop_lease(token, "canceled")

    async def abandoned(self, limit: int, max_bytes: int = 2**62) -> list[Request]:
        if self._replica.outdated:  # the sweep calls this, and the agent exits when that fails
            raise self._replica.outdated
        rows = await self.database.run(_ABANDONED, self._agent, self._replica.id, limit, max_bytes)
        return [decode_request(request) for (request,) in rows]

    async def turns(self, task_id: str) -> list[TurnRecord]:
        return await self._turns("task = $1", self._key(key_segment(task_id)))

    async def outlines(self, conversation: str, since: str | None = None) -> list[Outline]:
        keys = self._key(conversation), since and self._key(since)
        rows = await self.database.run(_OUTLINES, *keys, timeout=SLOW_SECONDS)
        return [decode_outline(*row) for row in rows]

    async def file_bytes(self, span: Span) -> bytes | None:
        statement = f"SELECT substr({span.record}, $2::int, $3::int) FROM sam_turns WHERE turn = $1"
        place = self._key(span.turn_id), span.start + 1, span.size
        rows = await self.database.run(statement, *place, timeout=SLOW_SECONDS)
        return rows[0][0] if rows else None

    async def was_erased(self, request: Request) -> bool:
        return bool(await self.database.run(_WAS_ERASED, self._key(request.turn_id)))

    async def paused(self, conversation: str) -> list[TurnRecord]:
        return await self._turns("conversation = $1 AND paused", self._key(conversation))

    async def count_paused(self) -> int:
        [(count,)] = await self.database.run(_COUNT_PAUSED, self._agent, timeout=SLOW_SECONDS)
        return int(count)

    async def stored_bytes(self) -> int:
        [(size,)] = await self.database.run(_STORED_BYTES, timeout=SLOW_SECONDS)
        return int(size)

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
        moment, minute, day = counted_periods(changed_after)
        rows = await self.database.run(
            _TASKS,
            self._caller(origin, user_id),
            None if context_id is None else self._key(conversation_key(user_id, context_id)),
            None if state is None else key_segment(state),
            moment,
            min(offset, _MOST_ROWS),
            min(limit, _MOST_ROWS),
            PAGE_BYTES,
            minute,
            day,
            timeout=SLOW_SECONDS,
        )
        return [decode_turn(*turn) for _, *turn in rows if turn[0]], rows[0][0]

    def reader(self, conversation: str) -> tuple[ChunkSaver, str]:
        tables = PostgresTables(self.database.run, self._key(conversation))
        return ChunkSaver(ThreadValues(tables, self._cache)), tables.thread_id

    async def push_configs(self, task: Request) -> dict[str, PushConfig]:
        rows = await self.database.run(
            """SELECT config FROM sam_push_configs
            WHERE conversation = $1 AND task = sha256($2) ORDER BY number""",
            self._key(task.conversation),
            encode_id(task.task_id),
        )
        configs = (PushConfig(**decode_fields(config)) for (config,) in rows)
        return {config.id: config for config in configs}

    async def set_push_config(self, task: Request, config: PushConfig) -> None:
        await self._set_push_config(task, config.id, encode_fields(config))

    async def delete_push_config(self, task: Request, config_id: str) -> None:
        await self._set_push_config(task, config_id, None)

    async def add_peer_context(self, request: Request, peer: PeerContext) -> None:
        arguments = self._agent, self._key(request.conversation), encode_fields(peer)
        await self._write("SELECT sam_add_peer_context($1, $2, $3)", *arguments)

    async def erase(self, conversation: str) -> list[PeerContext]:
        key = self._key(conversation)
        while True:
            # Read first: if the erasing statement gave them, they would be lost with its reply.
            peers = await self.database.run(
                "SELECT peer FROM sam_peer_contexts WHERE conversation = $1 ORDER BY number", key
            )
            statement = "SELECT sam_erase($1, $2)"
            if await self._write(statement, key, len(peers), timeout=SLOW_SECONDS) == [(True,)]:
                return [PeerContext(**decode_fields(peer)) for (peer,) in peers]

    async def _write(self, statement: str, *parameters: Any, **options: Any) -> Rows:
        return await self.database.run(f"{statement} {IF_CURRENT}", *parameters, **options)

    async def _add(self, request: Request, statement: str, *parameters: Any) -> Rows:
        """Runs a statement that records the request. On a full disk, only begun work waits."""

        async def refuse_if_new() -> None:
            key = self._key(request.turn_id)
            if not (request.withdraws or await self.database.run(_IS_RECORDED, key)):
                raise StorageFull

        if self.is_full:
            await refuse_if_new()
        return await self._write(statement, *parameters, if_full=refuse_if_new)

    async def _set_push_config(self, task: Request, config_id: str, config: bytes | None) -> None:
        await self._write(
            "SELECT sam_set_push_config($1, $2, $3, $4, $5)",
            self._agent,
            self._key(task.conversation),
            encode_id(task.task_id),
            encode_id(config_id),
            config,
        )

    async def _claim(
        self, request: Request, record: tuple[str, bytes], token: int
    ) -> PostgresLease | TurnRecord | None:
        row = await self._try_claim(request, record, token)
        result, key, same_request, attempts, canceled, is_empty, inherits = row
        if result == "busy":
            return None
        stored_request = record[1]
        if not same_request:
            # Read apart: a large reply to a frozen replica would keep the claim's locks held.
            key = key or self._key(request.turn_id)
            rows = await self.database.run(f"{_TURNS} WHERE turn = $1", key)
            if not rows:  # erased meanwhile
                return None
            stored = decode_turn(*rows[0])
            if result == "ended":
                return stored if stored.outcome else None
            request, stored_request = stored.request, rows[0][0]
        main = PostgresTables(self.database.run, self._key(request.conversation))
        uploads = uploads_in(request, stored_request)
        values = partial(
            ThreadValues, cache=self._cache, uploads=uploads, inherits=main if inherits else None
        )
        turn = TurnRecord(request, attempts=attempts)
        lease = PostgresLease(
            self.database, self._replica, token, self._agent, turn, values, is_empty=is_empty
        )
        if canceled:
            lease.stop("canceled")
        return lease

    async def _try_claim(
        self, request: Request, record: tuple[str, bytes], token: int
    ) -> tuple[Any, ...]:
        """A large request is not sent again if it was accepted, or waits for its thread."""
        keys, encoded = record
        inherits, rest = "false", [self._replica.id, token]
        if request.branch:
            inherits, rest = _HAS_CHUNKS, [*rest, self._key(request.conversation)]

        async def claim(source: str, sent: bytes) -> Rows:
            statement = f"SELECT claim.*, {inherits} FROM {source}"
            return await self._add(request, statement, keys, sent, *rest)

        rows = len(encoded) > _LARGE_REQUEST and await claim(
            _CLAIM_RECORDED, sha256(encoded).digest()
        )
        return (rows or await claim(_CLAIM, encoded))[0]

    async def _turns(self, condition: str, key: str) -> list[TurnRecord]:
        rows = await self.database.run(f"{_TURNS} WHERE {condition} ORDER BY number", key)
        return [decode_turn(*row) for row in rows]

    async def _expire(self, seconds: float) -> None:
        arguments = self._agent, seconds, _RETENTION_BATCH
        statement = "SELECT sam_expire_conversations($1, $2, $3)"
        while await self._write(statement, *arguments, timeout=SLOW_SECONDS) != [(0,)]:
            pass

    def _record(self, request: Request) -> tuple[str, bytes]:
        keys = {
            "turn": self._key(request.turn_id),
            "agent": self._agent,
            "caller": self._caller(request.origin, request.user_id),
            "task": self._key(key_segment(request.task_id)),
            "conversation": self._key(request.conversation),
            "thread_id": self._key(request.thread),
            "changed_at": request.sent_at,
        }
        return json.dumps(keys), encode_request(request)

    def _caller(self, origin: str, user_id: str) -> str:
        return self._key(f"{key_segment(origin)}/{key_segment(user_id)}")

    def _key(self, name: str) -> str:
        return f"{self._agent}/{name}"

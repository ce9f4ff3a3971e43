"""An operator's view of the database that agents share."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any

import psycopg

from ...errors import SetupError
from ...settings.storage import StorageSettings
from ...tasks import PeerContext, key_segment
from ..administration import (
    Administration,
    StoredUser,
    StoreItem,
    TaskSummary,
    UserRecords,
    segments,
)
from ..codec import decode_fields
from ..store import escape, unescape
from .database import Database, Rows, describe
from .schema import has_table, migrate
from .storage import SECRET, PostgresStorage
from .store import root_label

_STATEMENT_SECONDS = 120

_CONVERSATIONS = """(
    SELECT agent, conversation FROM sam_conversations
    UNION ALL SELECT agent, conversation FROM sam_turns WHERE outcome IS NULL
) known"""
_USERS = f"SELECT DISTINCT agent || '/' || split_part(conversation, '/', 3) FROM {_CONVERSATIONS}"
# A request can be large, so it is read only if an id was too long for its key.
_TASKS = """
    SELECT concat_ws('/', conversation, split_part(caller, '/', 3), split_part(task, '/', 3)),
        state, changed_at, CASE WHEN strpos(task || conversation, '#') > 0 THEN request END
    FROM (
        SELECT task, caller, conversation, changed_at, number, request, CASE
            WHEN outcome IS NULL THEN CASE attempts WHEN 0 THEN 'submitted' ELSE 'working' END
            WHEN state = 'input-required' AND NOT EXISTS (
                SELECT FROM sam_turns WHERE paused AND conversation = t.conversation
                AND thread_id = t.thread_id AND changed_at = t.changed_at
            ) THEN 'superseded'
            ELSE state END AS state
        FROM sam_turns t WHERE agent = ANY($1)
        AND ($2::text IS NULL OR task IN (SELECT unnest($1::text[]) || '/' || $2))
        AND ($3::text IS NULL OR split_part(conversation, '/', 3) = $3)
        AND ($6::text IS NULL OR split_part(conversation, '/', 4) = $6)
        AND NOT EXISTS (
            SELECT FROM sam_turns WHERE task = t.task AND caller = t.caller AND number > t.number
        )
    ) last WHERE $4::text IS NULL OR state = $4
    ORDER BY changed_at DESC, number DESC LIMIT $5"""
_COUNTS = """SELECT
    (SELECT count(DISTINCT task) FROM sam_turns WHERE conversation = ANY($1)),
    (SELECT count(*) FROM sam_push_configs WHERE conversation = ANY($1))"""


class PostgresAdministration(Administration):
    def __init__(self, url: str, settings: StorageSettings, namespace: str) -> None:
        super().__init__(namespace)
        self._url, self._settings = url, settings
        self._database = Database(url, 2, _STATEMENT_SECONDS)

    @asynccontextmanager
    async def connected(self, *, writes: bool) -> AsyncIterator[None]:
        """Whoever `writes` first brings the tables up to date, as a starting replica does."""
        try:
            if not await has_table(self._database, "sam_turns"):
                raise SetupError("No agent has used this database. Check SAM_DATABASE_URL.")
            if writes:
                await migrate(self._database)
            yield
        except psycopg.Error as error:
            raise SetupError(
                f"SAM_DATABASE_URL: cannot use the database: {describe(error)}. "
                "Check the host, port, database name, user and password."
            ) from None
        finally:
            await self._database.close()

    def storage(self, agent: str) -> PostgresStorage:
        return PostgresStorage(self._url, self._settings, self.key(agent), self._database)

    async def secret(self, agent: str) -> bytes:
        # A dry run does not upgrade the tables, and older ones note no moves.
        if await has_table(self._database, "sam_moves"):
            return bytes((await self._run(SECRET, self.key(agent)))[0][0])
        is_kept = await has_table(self._database, "sam_secret")
        return bytes((await self._run("SELECT secret FROM sam_secret"))[0][0]) if is_kept else b""

    async def agents(self) -> list[str]:
        """The agents that have a conversation."""
        rows = await self._run(f"SELECT DISTINCT agent FROM {_CONVERSATIONS} ORDER BY 1")
        return [name for space, name in (segments(key) for (key,) in rows) if self.is_ours(space)]

    async def users(self) -> list[StoredUser]:
        return [StoredUser(*segments(key)) for (key,) in await self._run(_USERS)]

    async def tasks(
        self,
        agents: list[str],
        *,
        task_id: str | None = None,
        user_id: str | None = None,
        context_id: str | None = None,
        state: str | None = None,
        limit: int | None = None,
    ) -> list[TaskSummary]:
        ids = (None if text is None else key_segment(text) for text in (task_id, user_id))
        context = context_id and key_segment(context_id)
        rows = await self._run(_TASKS, list(map(self.key, agents)), *ids, state, limit, context)
        return [TaskSummary.of(*row) for row in rows]

    async def records_of(self, agent: str, user_id: str) -> UserRecords:
        rows = await self._run(
            f"""SELECT DISTINCT conversation FROM {_CONVERSATIONS}
            WHERE agent = $1 AND split_part(conversation, '/', 3) = $2""",
            key := self.key(agent),
            key_segment(user_id),
        )
        keys = [conversation for (conversation,) in rows]
        [(tasks, push_configs)] = await self._run(_COUNTS, keys)
        rows = await self._run(
            "SELECT peer FROM sam_peer_contexts WHERE conversation = ANY($1) ORDER BY number", keys
        )
        peers = [PeerContext(**decode_fields(peer)) for (peer,) in rows]
        conversations = [conversation.removeprefix(f"{key}/") for conversation in keys]
        return UserRecords(conversations, tasks, push_configs, peers)

    def store_root(self, agent: str, namespace: str | None = None) -> str:
        return root_label(self.key(agent, namespace))

    async def store_items(self, names: Collection[str]) -> list[StoreItem]:
        if not await has_table(self._database, "store"):
            return []
        rows = await self._run(
            """SELECT string_to_array(prefix, '.'), key FROM store
            WHERE (string_to_array(prefix, '.'))[2:] && $1 OR key = ANY($2) ORDER BY prefix, key""",
            list(escape(names)),
            list(names),
        )
        return [StoreItem(root, unescape(tuple(labels)), key) for (root, *labels), key in rows]

    async def delete_store_items(self, items: list[StoreItem]) -> None:
        if items:
            await self._run(
                """DELETE FROM store
                WHERE (prefix, key) IN (SELECT * FROM unnest($1::text[], $2::text[]))""",
                [".".join((item.root, *escape(item.namespace))) for item in items],
                [item.key for item in items],
            )

    async def _run(self, statement: str, *parameters: Any) -> Rows:
        return await self._database.run_once(statement, *parameters, timeout=_STATEMENT_SECONDS)

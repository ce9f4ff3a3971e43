"""An operator's view of the files in a state folder. Their agents may be running meanwhile."""

import sqlite3
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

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
from . import files
from .storage import SqliteStorage
from .store import namespace_of, prefix_of

_OF_USER = "conversation > ?1 || '/' AND conversation < ?1 || '0'"
_USERS = "SELECT DISTINCT substr(conversation, 1, instr(conversation, '/') - 1) FROM conversations"
# A request can be large, so it is read only if an id was too long for its key.
_TASKS = f"""
    SELECT conversation || '/' || origin || '/' || task, shown, changed_at, CASE
        WHEN instr(task || conversation, '#') THEN (
            SELECT request FROM requests WHERE number = last.number
        ) END
    FROM (
        SELECT *, CASE
            WHEN state IS NULL THEN CASE attempts WHEN 0 THEN 'submitted' ELSE 'working' END
            WHEN state = 'input-required' AND NOT EXISTS (
                SELECT 1 FROM turns INDEXED BY paused_turns WHERE paused
                AND conversation = t.conversation AND thread = t.thread
                AND changed_at = t.changed_at
            ) THEN 'superseded'
            ELSE state END AS shown
        FROM turns t WHERE (?1 IS NULL OR {_OF_USER}) AND task = coalesce(?2, task)
        AND (?5 IS NULL OR substr(conversation, instr(conversation, '/') + 1) = ?5)
        AND NOT EXISTS (
            SELECT 1 FROM turns INDEXED BY turns_by_task WHERE task = t.task AND origin = t.origin
            AND conversation = t.conversation AND number > t.number
        )
    ) last WHERE shown = coalesce(?3, shown)
    ORDER BY changed_at DESC, number DESC LIMIT coalesce(?4, -1)"""


class SqliteAdministration(Administration):
    def __init__(self, folder: Path, settings: StorageSettings, namespace: str) -> None:
        super().__init__(namespace)
        self._folder, self._settings = folder, settings
        self._storages: dict[str, SqliteStorage] = {}  # by the agent's key
        self._opened = AsyncExitStack()

    @asynccontextmanager
    async def connected(self, *, writes: bool) -> AsyncIterator[None]:
        async with self._opened:
            try:
                for agent, path in files.agents_in(self._folder).items():
                    self._attach(agent, path)
                yield
            except sqlite3.Error as error:
                raise SetupError(
                    f"AGENT_STATE_DIR: cannot use {self._folder}: {error}. If its disk is full, "
                    "free a few megabytes there or enlarge it, and run the command again."
                ) from None

    def storage(self, agent: str) -> SqliteStorage:
        """An agent with no file has an empty database, which is gone with the command."""
        return self._storages.get(key := self.key(agent)) or self._attach(key, None)

    async def secret(self, agent: str) -> bytes:
        return self.storage(agent).secret

    async def agents(self) -> list[str]:
        keys = (segments(key) for key, storage in self._storages.items() if storage.durable)
        return sorted(name for namespace, name in keys if self.is_ours(namespace))

    async def users(self) -> list[StoredUser]:
        return [
            StoredUser(*segments(f"{key}/{user}"))
            for key, storage in self._storages.items()
            for (user,) in await storage.database.fetch(_USERS)
        ]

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
        ids = [None if text is None else key_segment(text) for text in (user_id, task_id)]
        filters = *ids, state, limit, context_id and key_segment(context_id)
        found = [
            TaskSummary.of(f"{self.key(agent)}/{key}", *rest)
            for agent in agents
            for key, *rest in await self.storage(agent).database.fetch(_TASKS, *filters)
        ]
        return sorted(found, key=lambda task: -task.changed_at)[:limit]

    async def records_of(self, agent: str, user_id: str) -> UserRecords:
        async def select(what: str, table: str) -> list[Any]:
            statement = f"SELECT {what} FROM {table} WHERE {_OF_USER}"
            rows = await self.storage(agent).database.fetch(statement, key_segment(user_id))
            return [value for (value,) in rows]

        peers = await select("peer", "peer_contexts")
        return UserRecords(
            await select("conversation", "conversations"),
            len(await select("DISTINCT task", "turns")),
            len(await select("id", "push_configs")),
            [PeerContext(**decode_fields(peer)) for peer in peers],
        )

    def store_root(self, agent: str, namespace: str | None = None) -> str:
        return self.key(agent, namespace)

    async def store_items(self, names: Collection[str]) -> list[StoreItem]:
        statement = "SELECT prefix, key FROM items WHERE instr('.' || prefix, ?) OR key = ?"
        found = {
            StoreItem(root, unescape(namespace_of(prefix)), key)
            for root, storage in self._storages.items()
            for name, label in zip(names, escape(names), strict=True)
            for prefix, key in await storage.database.fetch(statement, f".{label}.", name)
        }
        return sorted(found)

    async def delete_store_items(self, items: list[StoreItem]) -> None:
        for root in {item.root for item in items}:
            database, statement = (
                self._storages[root].database,
                "DELETE FROM items WHERE prefix = ? AND key = ?",
            )
            for item in (item for item in items if item.root == root):
                await database.execute(statement, prefix_of(escape(item.namespace)), item.key)
            await database.compact()

    async def scrub(self, agent: str) -> bool:
        storage = self.storage(agent)
        return not storage.durable or await storage.database.rewrite()

    def _attach(self, agent: str, path: Path | None) -> SqliteStorage:
        storage = self._storages[agent] = SqliteStorage(path, self._settings, agent)
        self._opened.push_async_callback(storage.close)
        storage.attach(serves=path is None)
        return storage

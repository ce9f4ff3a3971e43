"""One leased thread's checkpoints, in the tables of langgraph-checkpoint-postgres.

That library's saver holds one lock for all queries, writes in transactions that a frozen client
keeps open, and passes values through JSONB, which changes some and refuses others. It also stores
the whole history again at every step. This one makes each call one fenced statement, and stores
only what is new.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    PendingWrite,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.postgres.base import BasePostgresSaver

from ... import compat
from .checkpoint_queries import BY_ID, DELTA_HISTORY, LATEST, LIST
from .database import Database
from .transcripts import Transcripts
from .values import ThreadValues

# LangGraph's own metadata, which JSONB can hold. The whole of it is under `_EXACT_METADATA`.
_PLAIN_METADATA = ("source", "step", "parents", "counters_since_delta_snapshot")
_EXACT_METADATA = "sam_metadata"


class PostgresSaver(BaseCheckpointSaver[str]):
    """`write` calls an SQL function with the lease's identity, and raises if that is stale."""

    get_next_version = BasePostgresSaver.get_next_version

    def __init__(
        self,
        database: Database,
        thread_id: str,
        values: ThreadValues,
        write: Callable[..., Awaitable[None]],
        *,
        is_empty: bool,
    ) -> None:
        self._database = database
        self._thread_id = thread_id
        self._values = values
        self._write = write
        self._transcripts = Transcripts(database, thread_id, values)
        # Known only of a thread that began empty. A set, since LangGraph may copy a saver.
        self._namespaces: set[str] | None = set() if is_empty else None

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        namespace = _namespace(config)
        if self._namespaces is not None and namespace not in self._namespaces:
            return None
        if checkpoint_id := get_checkpoint_id(config):
            rows = await self._database.run(BY_ID, self._thread_id, namespace, checkpoint_id)
        else:
            rows = await self._database.run(LATEST, self._thread_id, namespace)
        return await self._load(*rows[0]) if rows else None

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        wanted = config["configurable"] if config else {}
        keys = self._thread_id, wanted.get("checkpoint_ns"), wanted.get("checkpoint_id") or None
        cursor = get_checkpoint_id(before) if before else None
        found = 0
        while found != limit and (rows := await self._database.run(LIST, *keys, cursor)):
            for row in rows:
                saved = await self._load(*row)
                cursor = saved.checkpoint["id"]
                if all(saved.metadata.get(key) == value for key, value in (filter or {}).items()):
                    yield saved
                    if (found := found + 1) == limit:
                        return

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        namespace = _namespace(config)
        blobs: list[tuple[dict[str, Any], Any]] = []
        for channel, value in checkpoint["channel_values"].items():
            if channel not in new_versions:
                continue
            if isinstance(value, compat.TranscriptWrite):
                blobs += self._transcripts.blobs(namespace, checkpoint["id"], value)
                value = compat.TranscriptRef(value.transcript_id, value.head)
            blobs.append(({"channel": channel, "version": new_versions[channel]}, value))
        whole = get_checkpoint_metadata(config, metadata)
        kind, exact = self.serde.dumps_typed(whole)
        row = {
            **checkpoint,
            "channel_values": {},
            _EXACT_METADATA: [kind, b64encode(exact).decode()],
        }
        if self._namespaces is not None:
            self._namespaces.add(namespace)
        send = partial(
            self._write,
            "sam_put_checkpoint",
            namespace,
            checkpoint["id"],
            get_checkpoint_id(config),
            json.dumps(row),
            json.dumps({key: value for key, value in whole.items() if key in _PLAIN_METADATA}),
        )
        await self._values.write(self.serde, blobs, send)
        return self._config(namespace, checkpoint["id"])

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        by_index = {WRITES_IDX_MAP.get(write[0], i): write for i, write in enumerate(writes)}
        rows = (
            ({"idx": index, "channel": channel}, value)
            for index, (channel, value) in by_index.items()
        )
        checkpoint = _namespace(config), get_checkpoint_id(config)
        send = partial(self._write, "sam_put_writes", *checkpoint, task_id, task_path)
        await self._values.write(self.serde, rows, send)

    async def adelete_thread(self, thread_id: str) -> None:
        await self._write("sam_clear_thread")

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, Any]:
        keys = self._thread_id, _namespace(config), get_checkpoint_id(config) or None
        histories: dict[str, dict[str, Any]] = {}
        for channel in channels:
            history = histories[channel] = {"writes": []}
            for kind, seed, writes in await self._database.run(DELTA_HISTORY, *keys, channel):
                if kind is not None:
                    [history["seed"]] = await self._values.read(self.serde, [(kind, seed)])
                history["writes"] += await self._load_writes(writes)
        return histories

    async def aget_transcript(self, *, config: RunnableConfig, ref: Any) -> Any:
        return await self._transcripts.read(_namespace(config), ref, self.serde)

    async def _load(
        self,
        checkpoint: Any,
        namespace: str,
        checkpoint_id: str,
        parent_id: str | None,
        blobs: list[list[bytes]] | None,
        writes: list[list[bytes]] | None,
    ) -> CheckpointTuple:
        kind, exact = checkpoint.pop(_EXACT_METADATA)
        stored = {channel.decode(): (kind.decode(), data) for channel, kind, data in blobs or ()}
        values = await self._values.read(self.serde, list(stored.values()))
        checkpoint["channel_values"] = dict(zip(stored, values, strict=True))
        return CheckpointTuple(
            self._config(namespace, checkpoint_id),
            checkpoint,
            self.serde.loads_typed((kind, b64decode(exact))),
            self._config(namespace, parent_id) if parent_id else None,
            await self._load_writes(writes),
        )

    async def _load_writes(self, writes: list[list[bytes]] | None) -> list[PendingWrite]:
        def order(write: list[bytes]) -> Any:
            """The order in which a step applies them."""
            task_id, *_, task_path, index = write
            return task_path, task_id, int(index)

        writes = sorted(writes or (), key=order)
        stored = [(kind.decode(), data) for _, _, kind, data, *_ in writes]
        values = await self._values.read(self.serde, stored)
        return [
            (task_id.decode(), channel.decode(), value)
            for (task_id, channel, *_), value in zip(writes, values, strict=True)
        ]

    def _config(self, namespace: str, checkpoint_id: str) -> RunnableConfig:
        keys = {"checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
        return {"configurable": {"thread_id": self._thread_id, **keys}}


def _namespace(config: RunnableConfig) -> str:
    return str(config["configurable"].get("checkpoint_ns", ""))

"""One leased thread's checkpoints, in the tables of langgraph-checkpoint-postgres.

That library's saver holds one lock for all queries, writes in transactions that a frozen client
keeps open, and passes values through JSONB, which changes some and refuses others. This one writes
rows that it can read, each call as one fenced statement.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    PendingWrite,
    get_checkpoint_id,
    get_checkpoint_metadata,
    writes_sort_key,
)
from langgraph.checkpoint.postgres.base import BasePostgresSaver
from langgraph.checkpoint.serde.types import _Transcript, _TranscriptRef, _TranscriptWrite

from .checkpoint_queries import BY_ID, DELTA_HISTORY, LATEST, LIST
from .database import Database
from .transcripts import Transcripts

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
        write: Callable[..., Awaitable[None]],
        *,
        is_empty: bool,
    ) -> None:
        self._database = database
        self._thread_id = thread_id
        self._write = write
        self._transcripts = Transcripts(database, thread_id)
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
        return self._load(*rows[0]) if rows else None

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
                saved = self._load(*row)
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
            if isinstance(value, _TranscriptWrite):
                blobs += self._transcripts.blobs(namespace, checkpoint["id"], value)
                value = _TranscriptRef(value.transcript_id, value.head)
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
        await self._write(
            "sam_put_checkpoint",
            namespace,
            checkpoint["id"],
            get_checkpoint_id(config),
            json.dumps(row),
            json.dumps({key: value for key, value in whole.items() if key in _PLAIN_METADATA}),
            *self._pack(blobs),
        )
        return self._config(namespace, checkpoint["id"])

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        by_index = {WRITES_IDX_MAP.get(write[0], i): write for i, write in enumerate(writes)}
        packed = self._pack(
            ({"idx": index, "channel": channel}, value)
            for index, (channel, value) in by_index.items()
        )
        checkpoint = _namespace(config), get_checkpoint_id(config)
        await self._write("sam_put_writes", *checkpoint, task_id, task_path, *packed)

    async def adelete_thread(self, thread_id: str) -> None:
        await self._write("sam_clear_thread")

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        keys = self._thread_id, _namespace(config), get_checkpoint_id(config) or None
        histories: dict[str, DeltaChannelHistory] = {}
        for channel in channels:
            history = histories[channel] = DeltaChannelHistory(writes=[])
            for kind, seed, writes in await self._database.run(DELTA_HISTORY, *keys, channel):
                if kind is not None:
                    history["seed"] = self.serde.loads_typed((kind, seed))
                history["writes"] += self._load_writes(writes)
        return histories

    async def aget_transcript(self, *, config: RunnableConfig, ref: _TranscriptRef) -> _Transcript:
        return await self._transcripts.read(_namespace(config), ref, self.serde)

    def _pack(self, values: Iterable[tuple[dict[str, Any], Any]]) -> tuple[str, bytes]:
        """Rows as one JSON array and one run of bytes, which is cheaper to send than arrays."""
        rows, parts, start = [], [], 0
        for columns, value in values:
            kind, data = self.serde.dumps_typed(value)
            rows.append({**columns, "type": kind, "start": start, "size": len(data)})
            parts.append(data)
            start += len(data)
        return json.dumps(rows), b"".join(parts)

    def _load(
        self,
        checkpoint: Any,
        namespace: str,
        checkpoint_id: str,
        parent_id: str | None,
        blobs: list[list[bytes]] | None,
        writes: list[list[bytes]] | None,
    ) -> CheckpointTuple:
        kind, exact = checkpoint.pop(_EXACT_METADATA)
        checkpoint["channel_values"] = {
            channel.decode(): self.serde.loads_typed((kind.decode(), data))
            for channel, kind, data in blobs or ()
        }
        return CheckpointTuple(
            self._config(namespace, checkpoint_id),
            checkpoint,
            self.serde.loads_typed((kind, b64decode(exact))),
            self._config(namespace, parent_id) if parent_id else None,
            self._load_writes(writes),
        )

    def _load_writes(self, writes: list[list[bytes]] | None) -> list[PendingWrite]:
        def order(write: list[bytes]) -> Any:
            task_id, *_, task_path, index = write
            return writes_sort_key(task_path.decode(), task_id.decode(), int(index))

        return [
            (task_id.decode(), channel.decode(), self.serde.loads_typed((kind.decode(), data)))
            for task_id, channel, kind, data, *_ in sorted(writes or (), key=order)
        ]

    def _config(self, namespace: str, checkpoint_id: str) -> RunnableConfig:
        keys = {"checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
        return {"configurable": {"thread_id": self._thread_id, **keys}}


def _namespace(config: RunnableConfig) -> str:
    return str(config["configurable"].get("checkpoint_ns", ""))

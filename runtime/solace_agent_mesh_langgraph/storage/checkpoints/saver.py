"""One thread's checkpoints.

LangGraph's own savers store the whole history again at every step, and know of no lease. Its saver
for Postgres also holds one lock for all queries, writes in transactions that a frozen client keeps
open, and passes values through JSONB, which changes some and refuses others.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Mapping, Sequence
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
from langgraph.checkpoint.memory import InMemorySaver

from ...graph import compat
from .tables import CheckpointRow, Row, ThreadTables, WriteRow
from .transcripts import Transcripts
from .values import ThreadValues

# LangGraph's own metadata, which JSONB can hold. The whole of it is under `_EXACT_METADATA`.
_PLAIN_METADATA = ("source", "step", "parents", "counters_since_delta_snapshot")
_EXACT_METADATA = "sam_metadata"


class ChunkSaver(BaseCheckpointSaver[str]):
    get_next_version = InMemorySaver.get_next_version

    def __init__(self, values: ThreadValues, *, is_empty: bool = False) -> None:
        self._tables: ThreadTables = values.tables
        self._values = values
        self._transcripts = Transcripts(values)
        # Known only of a thread that began empty. A set, since LangGraph may copy a saver.
        self._namespaces: set[str] | None = set() if is_empty else None

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        namespace = _namespace(config)
        if self._namespaces is not None and namespace not in self._namespaces:
            return None
        row = await self._tables.checkpoint(namespace, get_checkpoint_id(config) or None)
        return row and await self._load(row)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        wanted = config["configurable"] if config else {}
        keys = wanted.get("checkpoint_ns"), wanted.get("checkpoint_id") or None
        cursor = get_checkpoint_id(before) if before else None
        found = 0
        while found != limit and (rows := await self._tables.checkpoints(*keys, cursor)):
            for row in rows:
                saved = await self._load(row)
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
        blobs: list[tuple[Row, Any]] = []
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
            self._tables.put_checkpoint,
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
        send = partial(self._tables.put_writes, *checkpoint, task_id, task_path)
        await self._values.write(self.serde, rows, send)

    async def adelete_thread(self, thread_id: str) -> None:
        await self._tables.clear()

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, Any]:
        keys = _namespace(config), get_checkpoint_id(config) or None
        histories: dict[str, dict[str, Any]] = {}
        for channel in channels:
            history = histories[channel] = {"writes": []}
            for seed, writes in await self._tables.delta_history(*keys, channel):
                if seed:
                    [history["seed"]] = await self._values.read(self.serde, [seed])
                history["writes"] += await self._load_writes(writes)
        return histories

    async def aget_transcript(self, *, config: RunnableConfig, ref: Any) -> Any:
        return await self._transcripts.read(_namespace(config), ref, self.serde)

    async def _load(self, row: CheckpointRow) -> CheckpointTuple:
        kind, exact = row.checkpoint.pop(_EXACT_METADATA)
        values = await self._values.read(self.serde, list(row.blobs.values()))
        row.checkpoint["channel_values"] = dict(zip(row.blobs, values, strict=True))
        return CheckpointTuple(
            self._config(row.namespace, row.id),
            row.checkpoint,
            self.serde.loads_typed((kind, b64decode(exact))),
            self._config(row.namespace, row.parent_id) if row.parent_id else None,
            await self._load_writes(row.writes),
        )

    async def _load_writes(self, writes: list[WriteRow]) -> list[PendingWrite]:
        writes = sorted(writes)
        values = await self._values.read(self.serde, [(w.type, w.blob) for w in writes])
        return [(w.task_id, w.channel, value) for w, value in zip(writes, values, strict=True)]

    def _config(self, namespace: str, checkpoint_id: str) -> RunnableConfig:
        keys = {"checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
        return {"configurable": {"thread_id": self._tables.thread_id, **keys}}


def _namespace(config: RunnableConfig) -> str:
    return str(config["configurable"].get("checkpoint_ns", ""))

"""LangGraph's checkpointer for both storages. Each storage gives it the rows, as `ThreadTables`.

LangGraph's own savers store the whole history again at every step, and know of no lease. Its saver
for Postgres also holds one lock for all queries, writes in transactions that a frozen client keeps
open, and passes values through JSONB, which changes some and refuses others.
"""

import asyncio
import json
import math
from base64 import b64decode, b64encode
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Mapping,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple, Protocol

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
from langgraph.checkpoint.serde.base import SerializerProtocol

from ..graph import compat
from ..tasks import Request
from .chunks import (
    CHUNK,
    SMALLEST_VALUE,
    TYPE_PREFIX,
    UPLOAD_AS_BASE64,
    ChunkCache,
    Link,
    Splitter,
    TooLong,
    Upload,
    decode,
)
from .codec import file_spans

Serialised = tuple[str, bytes]  # the serialiser's type, and its bytes
Row = dict[str, Any]  # by column, with a value's `type` and `blob` among them
Chunks = Mapping[Link, bytes]  # each after those that it links to


class WriteRow(NamedTuple):
    """These sort in the order in which a step applies its writes."""

    task_path: str
    task_id: str
    idx: int
    channel: str
    type: str
    blob: bytes


class CheckpointRow(NamedTuple):
    namespace: str
    id: str
    parent_id: str | None
    checkpoint: Any  # JSON, with no channel values
    blobs: dict[str, Serialised]  # by channel
    writes: list[WriteRow]


class ThreadTables(Protocol):
    """A write stores its rows whole or not at all, and raises `LeaseLost` with no lease."""

    thread_id: str

    async def checkpoint(self, namespace: str, checkpoint_id: str | None) -> CheckpointRow | None:
        """With no id, the latest."""

    async def checkpoints(
        self, namespace: str | None, checkpoint_id: str | None, before: str | None
    ) -> list[CheckpointRow]:
        """A page of those that were written before the id `before`, the latest first."""

    async def delta_history(
        self, namespace: str, checkpoint_id: str | None, channel: str
    ) -> list[tuple[Serialised | None, list[WriteRow]]]:
        """The channel's value and writes in each of a checkpoint's ancestors, oldest first.

        It goes back to the nearest ancestor that holds a value.
        """

    async def versions(self, namespace: str, channel: str) -> dict[str, Serialised]: ...

    async def follow(self, links: Collection[Link]) -> dict[bytes, bytes | None]:
        """The chunk or the uploaded file that each link stands for."""

    async def present(self, links: Collection[Link]) -> list[bytes]:
        """The links whose chunks are stored."""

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
        """`checkpoint` and `metadata` are JSON. A blob has a `channel` and a `version`."""

    async def put_writes(
        self,
        namespace: str,
        checkpoint_id: str | None,
        task_id: str,
        task_path: str,
        writes: list[Row],
        chunks: Chunks,
    ) -> None:
        """A write has a `channel` and an `idx`. Only one with a negative `idx` replaces another."""

    async def clear(self) -> None: ...


# LangGraph's own metadata, which JSONB can hold. The whole of it is under `_EXACT_METADATA`.
_PLAIN_METADATA = ("source", "step", "parents", "counters_since_delta_snapshot")
_EXACT_METADATA = "sam_metadata"


class ChunkSaver(BaseCheckpointSaver[str]):
    get_next_version = InMemorySaver.get_next_version

    def __init__(self, values: "ThreadValues", *, is_empty: bool = False) -> None:
        self._tables: ThreadTables = values.tables
        self._values = values
        self._transcripts = Transcripts(values)
        # The namespaces that have a checkpoint, known only if the thread began empty. It spares a
        # read, and is changed in place, since LangGraph may copy a saver.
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


_ON_THE_LOOP_BYTES = 8_000_000  # more is split in a thread, so that other tasks go on meanwhile
_THREAD = ThreadPoolExecutor(2, "splitter")
_FEW_CHUNKS = 8  # cheaper to send again than to ask about
_LINKED_UPLOADS = 64  # of one request; each long text is searched for each of them


class ThreadValues:
    """The serialised values of one thread. A large value is stored as a tree of chunks.

    For a branch, `inherits` is the conversation's own thread, whose chunks the branch may link to.
    """

    def __init__(
        self,
        tables: ThreadTables,
        cache: ChunkCache,
        uploads: Sequence[Upload] = (),
        inherits: ThreadTables | None = None,
    ) -> None:
        self.tables, self._cache = tables, cache
        self._uploads, self._inherits = uploads, inherits
        # Chunks seen in the database under this lease. None is deleted while the lease stands.
        self._stored: set[bytes] = set()
        self._sending = asyncio.Lock()

    async def write(
        self,
        serde: SerializerProtocol,
        values: Iterable[tuple[Row, Any]],
        send: Callable[[list[Row], Chunks], Awaitable[None]],
    ) -> None:
        """`values` pairs a row's other columns with its value. `send` stores them all at once."""
        if self._inherits:
            await self._inherit()
        values = list(values)
        try:
            rows, chunks = self._split(serde, values, _ON_THE_LOOP_BYTES)
        except TooLong:
            split = partial(self._split, serde, values, math.inf)
            rows, chunks = await asyncio.get_running_loop().run_in_executor(_THREAD, split)
        if not chunks:
            await send(rows, {})
            return
        # A step's writes and its checkpoint come together, and hold the same new messages.
        async with self._sending:
            new = {k: chunk for k, chunk in chunks.items() if k not in self._stored}
            if len(new) > _FEW_CHUNKS:
                roots = _roots((row["type"], row["blob"]) for row in rows)
                new = await self._lacking(new, roots.values())
            await send(rows, new)
            self._stored.update(new)
        for link, chunk in new.items():
            self._cache.parts.put(link, decode(chunk), len(chunk))

    async def read(self, serde: SerializerProtocol, values: Sequence[Serialised]) -> list[Any]:
        roots = _roots(values)
        found = await self._fetch(roots.values(), with_uploads=True)
        loaded = []
        for index, (kind, blob) in enumerate(values):
            if index in roots:
                kind, blob = kind.removeprefix(TYPE_PREFIX), _joined(roots[index], found)
            loaded.append(serde.loads_typed((kind, blob)))
        return loaded

    def _split(
        self, serde: SerializerProtocol, values: list[tuple[Row, Any]], limit: float
    ) -> tuple[list[Row], Chunks]:
        splitter = Splitter(serde, self._cache, self._stored, self._uploads, limit)
        rows = []
        for columns, value in values:
            kind, blob = splitter.dumps_typed(value)
            rows.append(columns | {"type": kind, "blob": blob})
        return rows, splitter.chunks

    async def _lacking(
        self, chunks: dict[Link, bytes], roots: Iterable[list[bytes]]
    ) -> dict[Link, bytes]:
        """The chunks that the database lacks. Earlier turns stored more than this turn has read.

        It asks from the top of each tree down, since a stored chunk has all that it links to.
        """
        lacking: dict[Link, bytes] = {}
        while level := {p for parts in roots for p in parts if type(p) is Link and p in chunks}:
            self._stored.update(await self.tables.present(level))
            found = {link: chunks[link] for link in level if link not in self._stored}
            lacking |= found
            roots = map(decode, found.values())
        return {link: chunk for link, chunk in chunks.items() if link in lacking}

    async def _inherit(self) -> None:
        """Notes the chunks of the conversation's latest checkpoint as stored, to link to them."""
        async with self._sending:
            if self._inherits and (latest := await self._inherits.checkpoint("", None)):
                values = [*latest.blobs.values(), *((w.type, w.blob) for w in latest.writes)]
                links = {p for parts in _roots(values).values() for p in parts if type(p) is Link}
                present = await self.tables.present(links)  # a failover may have come between
                await self._fetch([list(map(Link, present))], with_uploads=False)
            self._inherits = None

    async def _fetch(
        self, roots: Iterable[list[bytes]], *, with_uploads: bool
    ) -> dict[bytes, list[bytes]]:
        """The parts of every link below `roots`, with one query for each level not in the cache."""
        found: dict[bytes, list[bytes]] = {}
        holders: list[Link] = []  # of uploads
        level = {part for parts in roots for part in parts if type(part) is Link}
        while level:
            missing = []
            for link in level:
                if parts := self._cache.parts.get(link):
                    found[link] = parts
                elif with_uploads or link[0] == CHUNK:
                    missing.append(link)
            found |= await self._query(missing)
            below = set()
            for link in level & found.keys():
                for part in found[link]:
                    if type(part) is Link and part not in found:
                        below.add(part)
                    if type(part) is Link and part[0] != CHUNK and with_uploads:
                        holders.append(link)
            level = below
        self._stored.update(found)
        # Remember the texts that hold uploads: a later turn could not tell, and would copy them.
        for link in holders:
            self._cache.links.put(sha256(_joined([link], found)).digest(), link)
        return found

    async def _query(self, links: list[Link]) -> dict[bytes, list[bytes]]:
        found: dict[bytes, list[bytes]] = {}
        if not links:
            return found
        for link, data in (await self.tables.follow(links)).items():
            if data is None:
                raise LookupError(f"Part of thread {self.tables.thread_id} has been deleted.")
            if link[0] == CHUNK:
                found[link] = decode(data)
            else:
                found[link] = [b64encode(data) if link[0] == UPLOAD_AS_BASE64 else data]
            self._cache.parts.put(link, found[link], sum(map(len, found[link])))
        return found


def uploads_in(request: Request, record: bytes) -> list[Upload]:
    """The request's files, largest first, to which checkpoints can link instead of copying."""
    contents = [file.content or b"" for file in request.content.files]
    if not any(len(content) >= SMALLEST_VALUE for content in contents):
        return []
    spans = file_spans(record[: record.index(0)], request.turn_id, "request")
    uploads = (
        Upload(span.turn_id, span.start, content)
        for span, content in zip(spans, contents, strict=True)
        if span and span.size >= SMALLEST_VALUE
    )
    return sorted(uploads, key=lambda upload: -len(upload.content))[:_LINKED_UPLOADS]


def _roots(values: Iterable[Serialised]) -> dict[int, list[bytes]]:
    return {
        n: decode(blob) for n, (kind, blob) in enumerate(values) if kind.startswith(TYPE_PREFIX)
    }


def _joined(parts: Sequence[bytes], found: dict[bytes, list[bytes]]) -> bytes:
    literals: list[bytes] = []
    pending = list(reversed(parts))
    while pending:
        if type(part := pending.pop()) is Link:
            pending += reversed(found[part])
        else:
            literals.append(part)
    return b"".join(literals)


TRANSCRIPT_PREFIX = "sam_transcript:"


class Transcripts:
    """The entries of LangGraph's `TranscriptChannel`, kept among the channels' values.

    Each transcript is stored as a channel. A version is an entry's position, and version 0 says
    from which transcript it forked, and where.
    """

    def __init__(self, values: ThreadValues) -> None:
        self._values = values
        # Each transcript's last position, and the checkpoint that wrote it, under this lease.
        self._heads: dict[tuple[str, str], tuple[int, str]] = {}

    def blobs(
        self, namespace: str, checkpoint_id: str, write: compat.TranscriptWrite
    ) -> list[tuple[dict[str, Any], Any]]:
        if write.entries:
            key = namespace, write.transcript_id
            head, writer = self._heads.get(key, (0, checkpoint_id))
            if write.base < head and writer != checkpoint_id:  # on this error, LangGraph forks
                raise compat.TranscriptConflictError(
                    f"transcript {write.transcript_id} has moved on"
                )
            self._heads[key] = write.head, checkpoint_id
        values = {entry.seq: [entry.message_id, entry.value] for entry in write.entries}
        if write.parent_transcript_id is not None:
            values[0] = [write.parent_transcript_id, write.fork_seq]
        channel = TRANSCRIPT_PREFIX + write.transcript_id
        return [({"channel": channel, "version": seq}, value) for seq, value in values.items()]

    async def read(
        self, namespace: str, ref: compat.TranscriptRef, serde: SerializerProtocol
    ) -> compat.Transcript:
        entries: list[compat.TranscriptEntry] = []
        has_later_entries = False
        transcript_id, head = ref
        while True:
            channel = TRANSCRIPT_PREFIX + transcript_id
            rows = await self._values.tables.versions(namespace, channel)
            if transcript_id == ref.transcript_id:
                has_later_entries = any(int(seq) > head for seq in rows)
            stored = {int(seq): value for seq, value in rows.items() if int(seq) <= head}
            loaded = await self._values.read(serde, list(stored.values()))
            values = dict(zip(stored, loaded, strict=True))
            fork = values.pop(0, None)
            entries += [compat.TranscriptEntry(seq, *value) for seq, value in values.items()]
            if fork is None:
                break
            transcript_id, head = fork[0], min(head, fork[1])
        if len(entries) != ref.head:
            raise ValueError(f"transcript {ref.transcript_id} lacks some of its {ref.head} entries")
        entries.sort(key=lambda entry: entry.seq)
        return compat.Transcript(ref.transcript_id, entries, has_later_entries)

"""The serialised values of one thread. A large one is a tree of chunks."""

import asyncio
import math
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from ...tasks import Request
from ..chunks.cache import ChunkCache
from ..chunks.format import CHUNK, TYPE_PREFIX, UPLOAD_AS_BASE64, Link, decode
from ..chunks.splitter import SMALLEST_VALUE, Splitter, TooLong, Upload
from .tables import Chunks, Row, Serialised, ThreadTables

_ON_THE_LOOP_BYTES = 8_000_000  # more is split in a thread, so that other tasks go on meanwhile
_THREAD = ThreadPoolExecutor(2, "splitter")
_FEW_CHUNKS = 8  # cheaper to send again than to ask about
_LINKED_UPLOADS = 64  # of one request; each long text is searched for each of them


class ThreadValues:
    """`inherits` is the thread whose history this one, a branch, may share."""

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
        """Asks the database, from the top down: earlier turns stored more than this one read."""
        lacking: dict[Link, bytes] = {}
        while level := {p for parts in roots for p in parts if type(p) is Link and p in chunks}:
            self._stored.update(await self.tables.present(level))
            found = {link: chunks[link] for link in level if link not in self._stored}
            lacking |= found
            roots = map(decode, found.values())
        return {link: chunk for link, chunk in chunks.items() if link in lacking}

    async def _inherit(self) -> None:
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
        for link in holders:  # a later turn cannot tell from the text that it is an upload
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
    files = sorted((file.content or b"" for file in request.content.files), key=len, reverse=True)
    return [
        Upload(request.turn_id, record.index(content), content)
        for content in files[:_LINKED_UPLOADS]
        if len(content) >= SMALLEST_VALUE
    ]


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

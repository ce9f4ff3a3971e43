"""Cuts serialised values into chunks: long texts, objects, and runs of a long list's items."""

import math
from base64 import b64encode
from collections.abc import Container, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any
from zlib import crc32

import ormsgpack
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from . import msgpack
from .cache import ChunkCache
from .format import (
    TYPE_PREFIX,
    UPLOAD,
    UPLOAD_AS_BASE64,
    Link,
    Part,
    chunk_link,
    encode,
    upload_link,
)

# Sizes in bytes. They can change freely: a reader needs none of them.
SMALLEST_VALUE = 1024  # a smaller one is stored whole
_SMALLEST_TEXT = 256
_SMALLEST_CONTAINER = 128
_GROUP = 400  # the mean size of a run of items
LARGEST_TEXT = 2**21  # a longer one is cut, so that other tasks can write between its pieces
_LONG_LIST = 8  # items
# Python reads about a million values a second. Beyond this many new ones, the rest stays whole.
_MOST_VALUES = 200_000

# Refuses all but plain data, which two equal encodings then prove to be the same.
_PLAIN_ONLY = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_UUID
)


@dataclass(frozen=True)
class Upload:
    """A file that is stored already, at `start` in a turn's request record."""

    turn_id: str
    start: int
    content: bytes

    def link(self, kind: int) -> Link:
        return upload_link(kind, self.turn_id, self.start, self.content)


class TooLong(Exception):
    """The values are more than the splitter's `limit`."""


class Splitter:
    """Splits the values of one write. `chunks` collects those that are not yet `stored`."""

    def __init__(
        self,
        serde: SerializerProtocol,
        cache: ChunkCache,
        stored: Container[bytes],
        uploads: Sequence[Upload] = (),
        limit: float = math.inf,
    ) -> None:
        self._bytes_left = limit
        self.chunks: dict[Link, bytes] = {}
        self._serde, self._links, self._stored, self._uploads = serde, cache.links, stored, uploads
        self._budget = _MOST_VALUES

    def dumps_typed(self, value: Any) -> tuple[str, bytes]:
        if _is_history(value) and (parts := self._history(value)):
            return TYPE_PREFIX + "msgpack", encode(parts)
        kind, data = self._serde.dumps_typed(value)
        if len(data) < SMALLEST_VALUE:
            return kind, data
        self._spend(len(data))
        view = memoryview(data)
        parts = self._document(view) if kind == "msgpack" else [self._text(view, 0)]
        return TYPE_PREFIX + kind, encode(parts)

    def _history(self, messages: list[Any]) -> list[Part] | None:
        """Serialises only the messages that are new or changed, in place or not."""
        items: list[Part] = []
        for message in messages:
            held = _contents(message)
            self._spend(len(held))
            # The prefix keeps these keys apart from the digests of serialised values.
            key = held and b"message" + sha256(held).digest()
            if link := key and self._known(key):
                items.append(link)
                continue
            kind, data = self._serde.dumps_typed([message])
            if kind != "msgpack" or data[0] != msgpack.ARRAY_OF_ONE:
                return None
            self._spend(0 if held else len(data))
            parts = self._document(memoryview(data)[1:])
            if sum(map(len, parts)) >= _SMALLEST_CONTAINER:  # a message as a dictionary
                parts = [self._chunk(parts)]
            if key and len(parts) == 1 and type(parts[0]) is Link:
                self._links.put(key, parts[0])
            items += parts
        return [msgpack.array_header(len(messages)), *self._grouped(items)]

    def _document(self, data: memoryview) -> list[Part]:
        """Splits one whole msgpack value. Anything else is one chunk."""
        try:
            parts, end = self._value(data, 0)
        except (LookupError, RecursionError, OverflowError):
            end = -1
        return parts if end == len(data) else [self._chunk(self._pieces(data))]

    def _value(self, data: memoryview, start: int) -> tuple[list[Part], int]:
        kind, body, size = msgpack.header(data, start)
        if kind is msgpack.Kind.CONTAINER:
            return self._container(data, start, body, size)
        end = body + size
        whole = data[start:end]
        if kind is msgpack.Kind.OBJECT and size >= _SMALLEST_CONTAINER:
            key = sha256(whole).digest()
            if not (link := self._known(key)):
                link = self._chunk([data[start:body], *self._document(data[body:end])])
                self._links.put(key, link)
            return [link], end
        return [self._text(whole, body - start) if size >= _SMALLEST_TEXT else whole], end

    def _container(
        self, data: memoryview, start: int, body: int, count: int
    ) -> tuple[list[Part], int]:
        self._budget -= count
        if self._budget < 0:
            raise OverflowError
        items: list[Part] = []
        end = body
        for _ in range(count):
            parts, end = self._value(data, end)
            items += parts
        if end - start < _SMALLEST_CONTAINER:
            return [data[start:end]], end
        return [data[start:body], *self._grouped(items)], end

    def _text(self, whole: memoryview, body: int) -> Link:
        """A string or bytes, of which an uploaded file can be the whole or a part."""
        if len(whole) < SMALLEST_VALUE:
            return self._chunk([whole])
        key = sha256(whole).digest()
        if not (link := self._known(key)):
            link = self._chunk(self._around_upload(whole, body) or self._pieces(whole))
            self._links.put(key, link)
        return link

    def _pieces(self, whole: memoryview) -> list[Part]:
        if len(whole) <= LARGEST_TEXT:
            return [whole]
        starts = range(0, len(whole), LARGEST_TEXT)
        return [self._chunk([whole[start : start + LARGEST_TEXT]]) for start in starts]

    def _around_upload(self, whole: memoryview, body: int) -> list[Part] | None:
        for upload in self._uploads:
            if len(upload.content) > len(whole) - body:
                continue
            text = whole.tobytes()
            for kind in (UPLOAD, UPLOAD_AS_BASE64):
                wanted = upload.content if kind == UPLOAD else b64encode(upload.content)
                if (at := text.find(wanted, body)) >= 0:
                    return [whole[:at], upload.link(kind), whole[at + len(wanted) :]]
        return None

    def _grouped(self, items: list[Part]) -> list[Part]:
        """A tree of runs. An item's own content ends a run, so an edit changes no other run."""
        while sum(map(len, items)) > _GROUP:
            groups: list[Part] = []
            first = size = 0
            for last, item in enumerate(items, 1):
                size += len(item)
                if size > _GROUP / 4 and (crc32(item) % _GROUP < len(item) or size > 4 * _GROUP):
                    groups.append(self._chunk(items[first:last]))
                    first, size = last, 0
            if not groups:
                break
            items = groups + items[first:]
        return items

    def _chunk(self, parts: list[Part]) -> Link:
        chunk = encode(parts)
        link = chunk_link(chunk)
        if link not in self._stored:
            self.chunks[link] = chunk
        return link

    def _spend(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise TooLong

    def _known(self, key: bytes) -> Link | None:
        link = self._links.get(key)
        return link if link in self._stored or link in self.chunks else None


def _is_history(value: Any) -> bool:
    if type(value) is not list or len(value) < _LONG_LIST:
        return False
    return isinstance(value[0], BaseMessage) or (type(value[0]) is dict and "role" in value[0])


def _contents(message: Any) -> bytes:
    """All that the message holds, if that is plain data. Far cheaper than serialising it."""
    if type(message) is dict:
        held: Any = ["dict", message]
    elif BaseMessage in (kind := type(message)).__mro__ and not message.__pydantic_private__:
        held = [kind.__module__, kind.__qualname__, vars(message), message.__pydantic_extra__]
    else:
        return b""
    try:
        return ormsgpack.packb(held, option=_PLAIN_ONLY)
    except ormsgpack.MsgpackEncodeError:
        return b""

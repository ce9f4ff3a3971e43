"""Cuts serialised values into trees of chunks, so that what two values share is stored once.

A step's state is mostly the last step's. `Splitter` cuts its bytes along their own structure: long
texts, objects, and runs of a long list's items. A chunk is a run of literal bytes and of links,
and is named by its digest. Joining the chunks gives back the serialiser's very bytes.

docs/contributing/storage-format.md describes the stored form. postgres/schema.sql reads it too.
"""

import math
import struct
import threading
from base64 import b64encode
from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from hashlib import sha256
from itertools import groupby
from typing import Any, Generic, TypeVar
from zlib import crc32

import ormsgpack
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

TYPE_PREFIX = "sam_chunks:"  # before the serialiser's own type, on a value in this form

# The first byte of each part.
LITERAL, CHUNK, UPLOAD, UPLOAD_AS_BASE64 = b"LCUB"

_LITERAL = struct.Struct(">BI")  # size; the bytes follow
_UPLOAD = struct.Struct(">B32sII16s")  # turn id; start and size in its request record; digest
_DIGEST_SIZE = 16


class Link(bytes):
    """A part that stands for a chunk or an uploaded file, in its stored form."""

    __slots__ = ()


Part = Link | bytes | memoryview


def chunk_link(chunk: bytes) -> Link:
    return Link(bytes([CHUNK]) + sha256(chunk).digest()[:_DIGEST_SIZE])


def upload_place(link: Link) -> tuple[str, int, int]:
    """The turn whose request record holds the file, and the file's start and size there."""
    _, turn_id, start, size, _ = _UPLOAD.unpack(link)
    return turn_id.decode(), start, size


def links_in(chunk: bytes) -> list[bytes]:
    return [part for part in decode(chunk) if type(part) is Link]


def encode(parts: Iterable[Part]) -> bytes:
    """The stored form of the parts. Neighbouring literals are joined."""
    encoded: list[Part] = []
    for are_links, group in groupby(parts, lambda part: type(part) is Link):
        run = list(group)
        if not are_links:
            encoded.append(_LITERAL.pack(LITERAL, sum(map(len, run))))
        encoded += run
    return b"".join(encoded)


def decode(chunk: bytes) -> list[bytes]:
    parts: list[bytes] = []
    end = 0
    while (start := end) < len(chunk):
        if chunk[start] == LITERAL:
            end += _LITERAL.size + _LITERAL.unpack_from(chunk, start)[1]
            parts.append(chunk[start + _LITERAL.size : end])
        else:
            end += 1 + _DIGEST_SIZE if chunk[start] == CHUNK else _UPLOAD.size
            parts.append(Link(chunk[start:end]))
    return parts


T = TypeVar("T")

CACHE_BYTES = 32 * 2**20
_PER_ENTRY = 400  # what Python spends on objects around the bytes


class LruCache(Generic[T]):
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._lock = threading.Lock()  # large values are split in other threads
        self._entries: OrderedDict[bytes, tuple[T, int]] = OrderedDict()

    def get(self, key: bytes) -> T | None:
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                return entry[0]
        return None

    def put(self, key: bytes, value: T, size: int = 0) -> None:
        if size > self._limit / 16:  # one file would push out many conversations
            return
        with self._lock:
            self._size += size + _PER_ENTRY - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, size + _PER_ENTRY
            while self._size > self._limit:
                self._size -= self._entries.popitem(last=False)[1][1]


class ChunkCache:
    """What a replica remembers between turns, so that it neither fetches nor serialises it again.

    Both tables are keyed by content, so neither goes stale. Neither says what is stored.
    """

    def __init__(self, limit: int | None = None) -> None:
        limit = limit or CACHE_BYTES
        self.parts = LruCache[list[bytes]](limit * 3 // 4)  # by the chunk's link
        self.links = LruCache[Link](limit // 4)  # by a digest of what the chunk was made from


# Sizes in bytes. They can change freely: a reader needs none of them.
SMALLEST_VALUE = 1024  # a smaller value is stored whole
_SMALLEST_TEXT = 256
_SMALLEST_CONTAINER = 128
_GROUP = 400  # the mean size of a run of items
LARGEST_TEXT = 2**21  # a longer text is cut, so that other tasks can write between the pieces
_LONG_LIST = 8  # items
# Python reads about a million values a second, so beyond this many the rest stays whole.
_MOST_VALUES = 200_000

# Makes ormsgpack refuse all but plain data. Two equal encodings then mean equal values.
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
    # What `find_in` gave, by the text's digest. Writes that overlap hold the same new text.
    places: dict[bytes, tuple[int, int, Link] | None] = field(default_factory=dict, compare=False)

    @cached_property
    def _digest(self) -> bytes:
        return sha256(self.content).digest()

    def link(self, kind: int) -> Link:
        """The digest tells two files apart if an erased turn's id is used again."""
        place = self.turn_id.encode(), self.start, len(self.content)
        return Link(_UPLOAD.pack(kind, *place, self._digest))

    def find_in(self, text: bytes, first: int) -> tuple[int, int, Link] | None:
        """Where the file begins and ends in the text, in base64 or as it is, and its link.

        It looks for the file's first bytes, since a search for megabytes is slow to set up.
        """
        size = len(self.content)
        for kind, spell, length in (
            (UPLOAD_AS_BASE64, b64encode, (size + 2) // 3 * 4),
            (UPLOAD, bytes, size),
        ):
            head = spell(self.content[:48])
            at = text.find(head, first, max(0, len(text) - length + len(head)))
            if at < 0:
                continue
            wanted = spell(self.content)
            if text.startswith(wanted, at) or (at := text.find(wanted, at)) >= 0:
                return at, at + length, self.link(kind)
        return None


class TooLong(Exception):
    """The values have more bytes than the splitter's `limit`."""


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
            if kind != "msgpack" or data[0] != ARRAY_OF_ONE:
                return None
            self._spend(0 if held else len(data))
            parts = self._document(memoryview(data)[1:])
            if sum(map(len, parts)) >= _SMALLEST_CONTAINER:  # a message as a dictionary
                parts = [self._chunk(parts)]
            if key and len(parts) == 1 and type(parts[0]) is Link:
                self._links.put(key, parts[0])
            items += parts
        return [_array_header(len(messages)), *self._grouped(items)]

    def _document(self, data: memoryview) -> list[Part]:
        """Splits one whole msgpack value. Anything else is one chunk."""
        try:
            parts, end = self._value(data, 0)
        except (LookupError, RecursionError, OverflowError):
            end = -1
        return parts if end == len(data) else [self._chunk(self._pieces(data))]

    def _value(self, data: memoryview, start: int) -> tuple[list[Part], int]:
        kind, body, size = _msgpack_header(data, start)
        if kind is _Kind.CONTAINER:
            return self._container(data, start, body, size)
        end = body + size
        whole = data[start:end]
        if kind is _Kind.OBJECT and size >= _SMALLEST_CONTAINER:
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
            link = self._chunk(self._around_upload(whole, body, key) or self._pieces(whole))
            self._links.put(key, link)
        return link

    def _pieces(self, whole: memoryview) -> list[Part]:
        if len(whole) <= LARGEST_TEXT:
            return [whole]
        starts = range(0, len(whole), LARGEST_TEXT)
        return [self._chunk([whole[start : start + LARGEST_TEXT]]) for start in starts]

    def _around_upload(self, whole: memoryview, body: int, key: bytes) -> list[Part] | None:
        text = b""
        for upload in self._uploads:
            if len(upload.content) > len(whole) - body:
                continue
            if key not in upload.places:
                upload.places[key] = upload.find_in(text := text or whole.tobytes(), body)
            if found := upload.places[key]:
                start, end, link = found
                return [whole[:start], link, whole[end:]]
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
        """The link of a value that was split before, if its chunk is stored or about to be."""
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


# The rest finds where msgpack values begin and end, which no msgpack library tells.


ARRAY_OF_ONE = 0x91


class _Kind(Enum):
    SCALAR = "a number, a string, bytes or a constant"
    CONTAINER = "an array or a map"
    OBJECT = "an extension, in which LangGraph puts msgpack again"


# By first byte: the kind, the width of the length that follows, a fixed size, and the factor from
# that length to the size.
_HEADERS: dict[int, tuple[_Kind, int, int, int]] = {
    **dict.fromkeys([*range(0x80), 0xC0, 0xC2, 0xC3, *range(0xE0, 0x100)], (_Kind.SCALAR, 0, 0, 1)),
    **{0x80 + n: (_Kind.CONTAINER, 0, 2 * n, 1) for n in range(16)},
    **{0x90 + n: (_Kind.CONTAINER, 0, n, 1) for n in range(16)},
    **{0xA0 + n: (_Kind.SCALAR, 0, n, 1) for n in range(32)},
    **{first + n: (_Kind.SCALAR, 2**n, 0, 1) for first in (0xC4, 0xD9) for n in range(3)},
    **{0xC7 + n: (_Kind.OBJECT, 2**n, 0, 1) for n in range(3)},
    **{0xCA + n: (_Kind.SCALAR, 0, 4 * 2**n, 1) for n in range(2)},
    **{first + n: (_Kind.SCALAR, 0, 2**n, 1) for first in (0xCC, 0xD0) for n in range(4)},
    **{0xD4 + n: (_Kind.OBJECT, 0, 2**n, 1) for n in range(5)},
    **{0xDC + n: (_Kind.CONTAINER, 2 * 2**n, 0, 1) for n in range(2)},
    **{0xDE + n: (_Kind.CONTAINER, 2 * 2**n, 0, 2) for n in range(2)},
}


def _msgpack_header(data: memoryview, start: int) -> tuple[_Kind, int, int]:
    """The value's kind, where its body starts, and its size: in values for a container."""
    kind, width, size, factor = _HEADERS[data[start]]
    body = start + 1 + width
    if width:
        size = factor * int.from_bytes(data[start + 1 : body])
    return kind, body + (kind is _Kind.OBJECT), size  # an object's type takes one more byte


def _array_header(count: int) -> bytes:
    if count < 16:
        return bytes([0x90 + count])
    return b"\xdc" + count.to_bytes(2) if count < 2**16 else b"\xdd" + count.to_bytes(4)

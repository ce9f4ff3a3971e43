"""The stored form of a chunk: a run of literal bytes and links. migrations/3.sql reads it too."""

import struct
from collections.abc import Iterable
from hashlib import sha256
from itertools import groupby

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


def upload_link(kind: int, turn_id: str, start: int, content: bytes) -> Link:
    """The digest tells two files apart if an erased turn's id is used again."""
    return Link(_UPLOAD.pack(kind, turn_id.encode(), start, len(content), sha256(content).digest()))


def upload_place(link: Link) -> tuple[str, int, int]:
    """The turn whose request record holds the file, and the file's start and size there."""
    _, turn_id, start, size, _ = _UPLOAD.unpack(link)
    return turn_id.decode(), start, size


def links_in(chunk: bytes) -> list[bytes]:
    return [part for part in decode(chunk) if type(part) is Link]


def encode(parts: Iterable[Part]) -> bytes:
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

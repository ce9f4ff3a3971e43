"""Encodes and decodes SMF.

A frame is `u32 word | u32 header length | u32 frame length | header parameters | body`.
Integers are big-endian, strings end in a NUL, and a length counts its own type and length bytes.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from .codes import Header, Kind

VERSION = 3
FIXED = struct.Struct(">III")
BODY_HEAD = struct.Struct(">BBI")  # version, operation, length


class ProtocolError(Exception):
    """The peer sent something invalid, and loses its connection."""


class Refused(Exception):
    """A request fails. The client derives its error code from the exact text."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(f"{code} {text}")
        self.code, self.text = code, text


class Frame(NamedTuple):
    word: int
    params: bytes
    body: bytes

    @property
    def kind(self) -> int:
        return (self.word >> 16) & 0x3F


class Params(dict[int, bytes]):
    """Decoded parameters. Indexing one that is absent is the peer's fault."""

    def __missing__(self, kind: int) -> bytes:
        raise ProtocolError(f"parameter {kind} is missing")

    def number(self, kind: int) -> int:
        return int.from_bytes(self.get(kind, b""))

    def text(self, kind: int) -> bytes:
        return self.get(kind, b"").rstrip(b"\0")


def take_frame(buffer: bytearray, limit: int) -> Frame | None:
    """Remove the first frame from the buffer, if all of it has come."""
    if len(buffer) < FIXED.size:
        return None
    word, header, total = FIXED.unpack_from(buffer)
    if (word >> 24) & 7 != VERSION or not FIXED.size <= header <= total:
        raise ProtocolError("not an SMF version 3 frame")
    if total > limit:
        raise ProtocolError(f"a frame of {total} bytes is over the limit of {limit}")
    if len(buffer) < total:
        return None
    taken = Frame(word, bytes(buffer[FIXED.size : header]), bytes(buffer[header:total]))
    del buffer[:total]
    return taken


def header_params(data: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield the type, value and encoded form of each header parameter."""
    at = 0
    while at < len(data):
        first = data[at]
        if first & 0x20:  # short form: the type is in bits 4-2, the value's length in 1-0
            kind = 0x100 | (first >> 2) & 7
            value, end = _value(data, at, 1, 1 + (first & 3))
        elif kind := first & 0x1F:
            value, end = _param_value(data, at)
        else:
            return  # padding
        yield kind, value, data[at:end]
        at = end


def extended_params(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each starts with a u16: a size mode in bits 14-12 and the type in bits 11-0."""
    at = 0
    while at + 2 <= len(data):
        mode, kind = (data[at] >> 4) & 7, int.from_bytes(data[at : at + 2]) & 0xFFF
        if mode <= 4:
            value, at = _value(data, at, 2, 2 + (0, 1, 2, 4, 8)[mode])
        elif mode <= 6:  # a u8 or a u16 length follows
            skip = mode - 2
            value, at = _value(data, at, skip, int.from_bytes(data[at + 2 : at + skip]))
        else:
            raise ProtocolError("bad extended parameter")
        yield 0x1000 | kind, value


def login_params(body: bytes) -> Iterator[tuple[int, bytes]]:
    at = BODY_HEAD.size
    while at < len(body):
        kind = body[at] & 0x7F
        value, at = _value(body, at, 5, int.from_bytes(body[at + 1 : at + 5]))
        yield kind, value


def flow_params(body: bytes) -> Iterator[tuple[int, bytes]]:
    at = BODY_HEAD.size
    while at < len(body):
        if kind := body[at] & 0x3F:
            value, at = _param_value(body, at)
            yield kind, value
        else:
            at += 1  # padding


def _param_value(data: bytes, at: int) -> tuple[bytes, int]:
    if at + 1 < len(data) and (size := data[at + 1]):
        return _value(data, at, 2, size)
    return _value(data, at, 6, int.from_bytes(data[at + 2 : at + 6]))


def _value(data: bytes, at: int, skip: int, size: int) -> tuple[bytes, int]:
    """The value of the parameter at `at`, and where the next one starts."""
    end = at + size
    if size < skip or end > len(data):
        raise ProtocolError("bad parameter length")
    return data[at + skip : end], end


def param(kind: int, value: bytes = b"") -> bytes:
    """A header or flow parameter: a u8 length, or a zero and then a u32 length."""
    if len(value) <= 253:
        return bytes((kind, len(value) + 2)) + value
    return bytes((kind, 0)) + (len(value) + 6).to_bytes(4) + value


def login_param(kind: int, value: bytes) -> bytes:
    return bytes((kind,)) + (len(value) + 5).to_bytes(4) + value


def status(code: int = 200, text: str = "OK", tag: bytes | None = None) -> bytes:
    """The header of a reply. It echoes the request's correlation tag."""
    echo = b"" if tag is None else bytes((0x20 | len(tag),)) + tag
    return echo + param(Header.STATUS, code.to_bytes(4) + text.encode())


def frame(word: int, params: bytes = b"", body: bytes = b"") -> bytes:
    header = FIXED.size + len(params)
    return b"".join((FIXED.pack(word, header, header + len(body)), params, body))


def control_frame(kind: Kind, params: bytes = b"", body: bytes = b"") -> bytes:
    return frame(VERSION << 24 | kind << 16 | 1, params, body)


def login_frame(params: bytes, args: bytes = b"", op: int = 0) -> bytes:
    return control_frame(Kind.LOGIN, params, _body(1, op, args))


def flow_frame(op: int, params: bytes, args: bytes = b"") -> bytes:
    return control_frame(Kind.FLOW, params, _body(VERSION, op, args))


def _body(version: int, op: int, args: bytes) -> bytes:
    return BODY_HEAD.pack(version, op, BODY_HEAD.size + len(args)) + args

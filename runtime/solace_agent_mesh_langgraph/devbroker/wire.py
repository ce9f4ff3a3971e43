"""SMF, Solace's wire protocol: its numbers, as far as the broker uses them, and its encodings.

A frame is `u32 word | u32 header length | u32 frame length | header parameters | body`.
Integers are big-endian, strings end in a NUL, and a length counts its own type and length bytes.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

VERSION = 3
FIXED = struct.Struct(">III")
BODY_HEAD = struct.Struct(">BBI")  # version, operation, length

GUARANTEED = 1 << 28  # in a frame's first word
MUST_UNDERSTAND = 0x80  # on a parameter's type byte
NON_PERSISTENT = b"\x00"  # Header.MODE
NON_EXCLUSIVE = b"\x02"  # Arg.ACCESS
EXCLUSIVE = b"\x01"
BROWSER = b"\x02"  # Arg.FLOW_TYPE
MAY_CONSUME, MAY_MODIFY_TOPIC, MAY_DELETE, ALL_PERMISSIONS = 2, 4, 8, 15  # permission bits
DISCARD_SILENTLY = 0x1000  # in Arg.FLAGS; 0x2000 asks to tell the sender
FAILED = 1  # an outcome in Arg.SETTLE; accepted and rejected both end a message

QUEUE_PREFIX = b"#P2P/QUE/"
TEMPORARY_QUEUE_PREFIX = b"#P2P/QTMP/"


class Kind(IntEnum):
    """What a frame carries."""

    FLOW = 9
    OLD_KEEPALIVE = 10
    KEEPALIVE = 11
    LOGIN = 12
    DATA = 13
    SUBSCRIPTION = 15


class Header(IntEnum):
    """Header parameters. We offset short-form ones by 0x100 and extended ones by 0x1000."""

    PUBLISHER = 1
    PUBLISHER_SEQUENCE = 2
    USER = 6
    PASSWORD = 7
    STATUS = 8
    MODE = 16
    ID = 17
    PREVIOUS_ID = 18
    REDELIVERED = 19
    FLOW = 23
    TOPIC = 24
    TTL = 28
    EXTENDED = 31
    TAG = 0x100
    ACK_NOW = 0x103
    ID_TOKEN = 0x1030
    ACCESS_TOKEN = 0x1031


class Login(IntEnum):
    """Parameters in the body of a login frame."""

    VERSION = 0
    DATE = 1
    PLATFORM = 2
    CLIENT_NAME = 5
    VPN = 6
    INBOX = 8
    CAPABILITIES = 9
    VIRTUAL_ROUTER = 10
    ROUTER_NAME = 12
    SCHEME = 17
    MORE_CAPABILITIES = 19
    KEEPALIVE_SECONDS = 24


class Scheme(IntEnum):
    BASIC = 0
    CLIENT_CERTIFICATE = 1
    OAUTH2 = 10


class Capability(IntEnum):
    """Bit positions in Login.CAPABILITIES."""

    CONSUME = 2
    TEMPORARY_QUEUES = 3
    GUARANTEED_PUBLISH = 4  # without it publishes time out, with no other sign
    PROVISIONING = 6
    TIME_TO_LIVE = 8
    QUEUE_SUBSCRIPTIONS = 9
    ACTIVE_FLOW_UPDATES = 15
    DISCARD_BEHAVIOR = 17
    SHARED_SUBSCRIPTIONS = 23
    OUTCOMES = 25
    LONG_EXTENDED_PARAMETERS = 26


class Op(IntEnum):
    """What a flow frame asks for."""

    OPEN_PUBLISHER = 0
    ACK = 3
    BIND = 4
    UNBIND = 5
    CLOSE_PUBLISHER = 7
    CREATE_QUEUE = 8
    DELETE_QUEUE = 9
    FLOW_UPDATE = 12


class Arg(IntEnum):
    """Parameters in the body of a flow frame."""

    LAST_ACKED = 2
    WINDOW = 3
    SETTLE = 5
    FLOW = 6
    QUEUE = 7
    FLOW_NAME = 10
    ACCESS = 12
    SELECTOR = 13
    WIDE_WINDOW = 14
    LAST_RECEIVED = 16
    OTHERS_PERMISSIONS = 17
    FLOW_TYPE = 18
    QUOTA_MB = 19
    PERMISSIONS = 21
    RESPECT_TTL = 22
    ACTIVE = 32
    WANTS_UPDATES = 33
    FLAGS = 34
    PUBLISHER = 35
    MAX_REDELIVERY = 42
    MAX_UNACKED = 49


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

"""Where msgpack values begin and end, which no msgpack library tells."""

from enum import Enum

ARRAY_OF_ONE = 0x91


class Kind(Enum):
    SCALAR = "a number, a string, bytes or a constant"
    CONTAINER = "an array or a map"
    OBJECT = "an extension, in which LangGraph puts msgpack again"


# By first byte: the kind, the width of the length that follows, a fixed size, and the factor from
# that length to the size.
_HEADERS: dict[int, tuple[Kind, int, int, int]] = {
    **dict.fromkeys([*range(0x80), 0xC0, 0xC2, 0xC3, *range(0xE0, 0x100)], (Kind.SCALAR, 0, 0, 1)),
    **{0x80 + n: (Kind.CONTAINER, 0, 2 * n, 1) for n in range(16)},
    **{0x90 + n: (Kind.CONTAINER, 0, n, 1) for n in range(16)},
    **{0xA0 + n: (Kind.SCALAR, 0, n, 1) for n in range(32)},
    **{first + n: (Kind.SCALAR, 2**n, 0, 1) for first in (0xC4, 0xD9) for n in range(3)},
    **{0xC7 + n: (Kind.OBJECT, 2**n, 0, 1) for n in range(3)},
    **{0xCA + n: (Kind.SCALAR, 0, 4 * 2**n, 1) for n in range(2)},
    **{first + n: (Kind.SCALAR, 0, 2**n, 1) for first in (0xCC, 0xD0) for n in range(4)},
    **{0xD4 + n: (Kind.OBJECT, 0, 2**n, 1) for n in range(5)},
    **{0xDC + n: (Kind.CONTAINER, 2 * 2**n, 0, 1) for n in range(2)},
    **{0xDE + n: (Kind.CONTAINER, 2 * 2**n, 0, 2) for n in range(2)},
}


def header(data: memoryview, start: int) -> tuple[Kind, int, int]:
    """The value's kind, where its body starts, and its size: in values for a container."""
    kind, width, size, factor = _HEADERS[data[start]]
    body = start + 1 + width
    if width:
        size = factor * int.from_bytes(data[start + 1 : body])
    return kind, body + (kind is Kind.OBJECT), size  # an object's type takes one more byte


def array_header(count: int) -> bytes:
    if count < 16:
        return bytes([0x90 + count])
    return b"\xdc" + count.to_bytes(2) if count < 2**16 else b"\xdd" + count.to_bytes(4)

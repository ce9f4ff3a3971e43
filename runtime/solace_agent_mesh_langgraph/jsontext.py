"""JSON as it crosses the wire: strict, and bounded in depth and in its number of values."""

import json
import math
import re
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any, NoReturn

from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
_LONG_TEXT, _FEW_MARKS = 100_000, 200

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class BeyondLimit(ValueError):
    """The JSON is valid, but too large or too deep."""


class TooDeep(BeyondLimit):
    def __init__(self) -> None:
        super().__init__(f"JSON is nested more than {MAX_DEPTH} levels deep")


def parse(text: str | bytes, max_values: int = MAX_VALUES) -> Any:
    """Raises `ValueError`. Integers keep every digit."""
    if isinstance(text, bytes):
        text = text.decode(json.detect_encoding(text), "surrogatepass")
    if len(text) > max_values and _has_more_values(text, max_values):
        raise BeyondLimit(f"JSON has more than {max_values:,} values. Send large data as a file")
    try:
        value = _decode(text)
    except RecursionError:
        raise TooDeep from None
    may_be_deep = _count(text, "[{") > MAX_DEPTH
    if may_be_deep and _nested(next(islice(_levels(value), MAX_DEPTH, None), [])):
        raise TooDeep
    return value


def footprint(value: Any) -> int:
    """The bytes that parsed JSON takes in memory, which can be 25 times those of its text."""
    size = 0
    for level in _levels(value):
        size += sum(map(sys.getsizeof, level))
        size += sum(sum(map(len, item)) for item in level if isinstance(item, dict))  # the keys
    return size


def json_or_text(text: str) -> Any:
    """JSON, bare or in a Markdown code block, as its value; anything else unchanged."""
    bare = text.strip().removeprefix("```json").removeprefix("```").removesuffix("```")
    try:
        return parse(bare)
    except ValueError:
        return text


def dump(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def json_block(value: Any) -> str:
    """The value as a Markdown code block."""
    return f"```json\n{dump(value, indent=2)}\n```"


def encode(value: Any, errors: str = "replace") -> bytes:
    """`errors` says what becomes of a lone surrogate, as for `str.encode`."""
    try:
        return to_json(value)
    except PydanticSerializationError:  # `to_json` is faster, but takes only valid UTF-8
        return _compact(value).encode(errors=errors)


def jsonable(value: Any) -> Any:
    """Any value of a graph as JSON. An opaque object shows only its type: it may hold a secret."""
    plain = to_jsonable_python(
        value,
        bytes_mode="base64",
        fallback=lambda unknown: f"<{type(unknown).__name__}>",
    )
    return json.loads(json.dumps(plain), parse_constant=lambda _: None)  # JSON has no infinity


def _levels(value: Any) -> Iterator[list[Any]]:
    """The values at each depth."""
    level = [value]
    while level:
        yield level
        level = [v for x in _nested(level) for v in (x.values() if isinstance(x, dict) else x)]


def _nested(level: list[Any]) -> list[Any]:
    return [item for item in level if isinstance(item, (dict, list))]


def _has_more_values(text: str, limit: int) -> bool:
    """Counts without parsing: a comma or an opening bracket comes before each value."""
    if _count(text, ",[{") <= limit:
        return False
    bare, strings = _STRING.subn("s", text, 2 * limit + 1)  # a value may have a key
    empty = bare.count("[]") + bare.count("{}")  # which have no value after them
    return strings > 2 * limit or _count(bare, ",[{") - empty > limit


def _count(text: str, marks: str) -> int:
    """Counts some characters. In a long text it jumps from one to the next while they are few.

    A long text is mostly an upload's base64, which `find` crosses ten times as fast as `count`.
    """
    if len(text) < _LONG_TEXT:
        return sum(map(text.count, marks))
    total = 0
    for mark in marks:
        found, after = 0, 0
        while found < _FEW_MARKS and (after := text.find(mark, after) + 1):
            found += 1
        total += found + (text.count(mark, after) if after else 0)
    return total


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise BeyondLimit(f"number {digits[:30]} is too large for a float")
    return number


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_decode = json.JSONDecoder(parse_constant=_refuse, parse_float=_finite).decode

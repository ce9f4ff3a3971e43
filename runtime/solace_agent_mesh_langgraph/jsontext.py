"""JSON as it crosses the wire: strict, and bounded in depth."""

import json
import math
from typing import Any, NoReturn

from pydantic_core import to_jsonable_python

MAX_DEPTH = 64

_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class BeyondLimit(ValueError):
    """Valid JSON that is not taken."""


class TooDeep(BeyondLimit):
    def __init__(self) -> None:
        super().__init__(f"JSON is nested more than {MAX_DEPTH} levels deep")


def parse(text: str | bytes) -> Any:
    """Raises `ValueError`. Integers keep every digit."""
    try:
        value = json.loads(text, parse_constant=_refuse, parse_float=_finite)
    except RecursionError:
        raise TooDeep from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return value
        level = [v for item in nested for v in (item.values() if isinstance(item, dict) else item)]
    raise TooDeep


def json_or_text(text: str) -> Any:
    """JSON, bare or in a Markdown code block, as its value; anything else unchanged."""
    bare = text.strip().removeprefix("```json").removeprefix("```").removesuffix("```")
    try:
        return parse(bare)
    except ValueError:
        return text


def dump(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def encode(value: Any) -> bytes:
    return _compact(value).encode(errors="replace")


def jsonable(value: Any) -> Any:
    """Any value of a graph as JSON. An opaque object shows only its type: it may hold a secret."""
    plain = to_jsonable_python(
        value,
        bytes_mode="base64",
        fallback=lambda unknown: f"<{type(unknown).__name__}>",
    )
    return json.loads(json.dumps(plain), parse_constant=lambda _: None)  # JSON has no infinity


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise BeyondLimit(f"number {digits[:30]} is too large for a float")
    return number


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")

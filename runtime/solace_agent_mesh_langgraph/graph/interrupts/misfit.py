"""Tells an error that comes from the shape of an answer from any other error in its node."""

import json
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from decimal import InvalidOperation
from typing import Any

from pydantic import ValidationError

from ...compat import is_invalid_resume
from ..inputs import explain

_BAD_VALUE = (ValueError, InvalidOperation)
_SHAPE_ERRORS = (TypeError, AttributeError, LookupError, AssertionError, *_BAD_VALUE)
_SHAPE_CHECK = re.compile(r"\s*(if|elif|assert) .*\b(isinstance\(|type\(|len\(|not in )")
_VARIABLE = re.compile(r"""(?<![\w."'])\w+""")  # not an attribute, nor a quoted key
_KEY_READ = re.compile(rb"""\w+(?:\.get\(|\[)["'](\w+)["'].""")
_JSON_HINT = 'To give several values, type them as JSON, such as {"name": "Ada", "guests": 4}.'


def explain_misfit(error: BaseException, answers: list[Any]) -> str | None:
    """What to tell the user, or None if the error is not about one of these answers."""
    parts = list(_parts(answers))

    def is_answer(value: Any) -> bool:
        # Indexing or splitting text makes a new object.
        is_piece = isinstance(value, str) and value and any(value in _text(each) for each in parts)
        return bool(is_piece) or any(value is each for each in parts)

    if isinstance(error, ValidationError):
        inputs = (detail["input"] for detail in error.errors())
        fits = is_invalid_resume(error) or any(is_answer(each) or each in parts for each in inputs)
        return explain(error) if fits else None
    if isinstance(error, json.JSONDecodeError):
        return f"It is not JSON: {error}. {_JSON_HINT}" if is_answer(error.doc) else None
    if isinstance(error, _SHAPE_ERRORS) and any(map(is_answer, _operands(error, answers[0]))):
        hint = "" if isinstance(error, _BAD_VALUE) else f" {_json_hint(error)}"
        return f"{type(error).__name__}: {str(error)[:300].rstrip('.')}.{hint}"
    return explain_misfit(error.__cause__, answers) if error.__cause__ else None


def _json_hint(error: BaseException) -> str:
    """Names the key that the node tried to read, which its question seldom does."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    line = linecache.getline(place.filename, place.lineno or 1).encode()
    read = _KEY_READ.match(line, place.colno or 0)
    if read and read.end() >= (place.end_colno or 0):
        return f'Type it as JSON, such as {{"{read[1].decode()}": ...}}.'
    return _JSON_HINT


def _operands(error: BaseException, answer: Any) -> list[Any]:
    """The values of the variables in the expression that raised, or that called Python's own."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    outside_stdlib = [
        (frame, place)
        for frame, place in zip(frames, traceback.extract_tb(error.__traceback__), strict=False)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names
    ]
    if not outside_stdlib:
        return []
    frame, place = outside_stdlib[-1]
    first, last = place.lineno or 1, place.end_lineno or place.lineno or 1
    source = "".join(linecache.getlines(place.filename)[first - 1 : last])
    if source.lstrip().startswith(("raise", "assert")):
        # The node may have reasons of its own, so this counts only after a check of the shape.
        lines = (source, linecache.getline(place.filename, first - 1))
        checks = "".join(filter(_SHAPE_CHECK.match, lines))
        source = checks + source if isinstance(error, TypeError) else checks
    elif first == last and "unpack" not in str(error):  # which points at the targets alone
        source = source.encode()[place.colno : place.end_colno].decode(errors="replace")
    variables = {**frame.f_locals, "interrupt": answer}
    return [variables[name] for name in _VARIABLE.findall(source) if name in variables]


def _parts(values: Any) -> Iterator[Any]:
    for value in values:
        yield value
        if isinstance(value, dict | list):
            yield from _parts(value.values() if isinstance(value, dict) else value)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""

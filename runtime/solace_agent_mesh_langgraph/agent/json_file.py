"""Reads the card and langgraph.json."""

import json
from pathlib import Path
from typing import Any

from ..errors import SetupError
from ..jsontext import MAX_DEPTH, TooDeep, parse

MAX_BYTES = 1_000_000  # SAM drops a card above 1 MiB


def read_object(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise SetupError(f"{path} is larger than {MAX_BYTES:,} bytes. Shorten it.")
        value = json.loads(content)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except json.JSONDecodeError as error:
        raise SetupError(
            f"{path} is not JSON: {error}. "
            "JSON takes straight double quotes, no comments and no comma after the last item."
        ) from None
    except UnicodeError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise SetupError(f"{path} is not JSON: {error}") from None
    except RecursionError:
        raise _too_deep(path) from None
    if not isinstance(value, dict):
        raise SetupError(f"{path} must hold one JSON object, in braces.")
    return checked_copy(value, path)


def checked_copy(value: dict[str, Any], source: Path | str) -> dict[str, Any]:
    """A copy of `value`, which must be JSON within the limits."""
    try:
        content = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise SetupError(f"{source} holds a value that JSON cannot carry: {error}") from None
    except RecursionError:
        raise _too_deep(source) from None
    if len(content) > MAX_BYTES:
        raise SetupError(f"{source} is larger than {MAX_BYTES:,} bytes. Shorten it.")
    try:
        return dict(parse(content))
    except TooDeep:
        raise _too_deep(source) from None


def _too_deep(source: Path | str) -> SetupError:
    return SetupError(f"{source} is nested more than {MAX_DEPTH} levels deep. Flatten it.")

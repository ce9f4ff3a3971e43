"""Reads the payload of a broker event, which SAM's event gateway sends as text."""

import re
from contextlib import suppress
from dataclasses import replace

from .. import jsontext
from ..tasks import Content

CONTEXT_PREFIX = "event-mesh-session-"  # SAM 1.28 makes such a context for each event

# The closing quote is optional, so that an open string is scanned only once.
_PYTHON_TOKEN = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|True|False|None""")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def with_payload(content: Content) -> Content:
    """An object or a list becomes data, and its text JSON. Any other text stays as it is."""
    text = content.text
    if content.data or not text.lstrip().startswith(("{", "[")):
        return content
    with suppress(ValueError):
        return replace(content, data=[jsontext.parse(text)])
    # Without a template the gateway sends Python's `str(payload)`. `ast.literal_eval` would read
    # that too, but without the JSON parser's limits on memory.
    with suppress(ValueError):
        text = _PYTHON_TOKEN.sub(_as_json, text)
        return replace(content, text=text, data=[jsontext.parse(text)])
    return content


def _as_json(token: re.Match[str]) -> str:
    return _CONSTANTS.get(token[0]) or jsontext.dump(
        token[0][1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
    )

"""Keeps SAM's gateway from dropping text in guillemets.

It reads `«word:...»` as an instruction, and drops whatever follows a `«` that is never closed.
"""

import re

LONGEST_QUOTE = 500
_OPENING = re.compile(rf"«(?:([^«»]{{0,{LONGEST_QUOTE}}})»)?")
_UNDECIDED = re.compile(rf"«[^«»]{{0,{LONGEST_QUOTE}}}\Z")
_INSTRUCTION = re.compile(r"[a-zA-Z0-9_]+:")
_WORD_JOINER = "\u2060"


def defuse(text: str) -> str:
    return _OPENING.sub(_harmless, text)


def split_undecided(text: str) -> tuple[str, str]:
    """The part of a stream that can go out now, and an open quotation that may yet close."""
    found = _UNDECIDED.search(text, max(text.rfind("«"), 0))
    return (text[: found.start()], found[0]) if found else (text, "")


def _harmless(opening: re.Match[str]) -> str:
    if opening[1] is None:
        return "\u2039\u2039"
    return f"«{_WORD_JOINER}{opening[1]}»" if _INSTRUCTION.match(opening[1]) else opening[0]

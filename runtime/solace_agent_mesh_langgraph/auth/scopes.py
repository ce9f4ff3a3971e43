"""SAM's scopes: which ones a user holds, and what they allow."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from ..jsontext import json_or_text

_DEPLOYED = re.compile(r"(agent|workflow)_([0-9a-f]{8}(?:_[0-9a-f]{4}){3}_[0-9a-f]{12})", re.I)


def covers(granted: str, required: str) -> bool:
    """Only the granted side has wildcards."""
    held, wanted = granted.split(":"), required.split(":")
    if len(held) == 3 and held[1] == "_":
        held[1] = "*"
    if held[-1] == "*":  # the rest, even nothing
        held.pop()
        wanted = wanted[: len(held)]
    return len(held) == len(wanted) and all(map(_segment_covers, held, wanted))


def _segment_covers(held: str, wanted: str) -> bool:
    if held == "*" or "*" not in held:
        return held in ("*", wanted)
    patterns, parts = held.split("/"), wanted.split("/")  # a glob stops at a slash
    return len(patterns) == len(parts) and all(map(fnmatchcase, parts, patterns))


def missing(granted: Sequence[str], required: Iterable[str]) -> list[str]:
    return [scope for scope in required if not any(covers(held, scope) for held in granted)]


def narrowed(signed: list[str], user_config: Any) -> list[str]:
    """A sender may give up scopes in `a2aUserConfig`. That is unsigned, so it never adds one."""
    match json_or_text(user_config) if isinstance(user_config, str) else user_config:
        case {"_enterprise_capabilities": [_, *_] as kept} if all(isinstance(s, str) for s in kept):
            return signed if missing(signed, kept) else list(kept)
    return signed


def to_call(peer: str, *, is_workflow: bool) -> list[str]:
    """Any one of these lets a user call the peer: SAM 2's scope, then SAM 1.28's."""
    if deployed := _DEPLOYED.fullmatch(peer):
        return [f"{deployed[1]}:{deployed[2].replace('_', '-')}:invoke"]
    return [f"{'workflow' if is_workflow else 'agent'}:{peer}:invoke", f"agent:{peer}:delegate"]

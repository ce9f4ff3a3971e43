"""What SAM adds to a user's words, on the mesh and through its proxy for A2A over HTTP."""

import re
from dataclasses import replace
from typing import Any

from ..tasks import Content, Request

_TIMESTAMP = re.compile(r"Request received by gateway at: \d{4}-\S+\s*")
_PEER_PREAMBLE = re.compile(
    r"You are part of a multi-agent AI platform\..{0,4000}?"
    r"Now please execute this task that was given to you:\s*"
    r"|Request from [^\n]{1,2000}?could not find\.\n\n",
    re.DOTALL,
)


def is_from_sam(message: dict[str, Any]) -> bool:
    """SAM's proxy sends no header of its own, but every message on the mesh names its agent."""
    return _has_timestamp(message.get("parts")) or "agent_name" in (message.get("metadata") or {})


def scheduled_run(request: Request) -> list[tuple[str, str]]:
    """The roles and texts of the scheduled run that a chat continues. Each message has them.

    Only the mesh is believed, or any HTTP caller could put words in the agent's mouth.
    """
    entries = request.metadata.get("schedulerConversationHistory")
    said = []
    for entry in entries if request.origin == "mesh" and isinstance(entries, list) else ():
        match entry:
            case {"role": "user" | "assistant" as role, "content": str(text)} if text.strip():
                said.append((role, text))
    return said


def _has_timestamp(parts: Any) -> bool:
    """Whether the first part is the time that a gateway puts before the user's parts."""
    match parts:
        case [{"text": str(first)}, _, *_]:
            return bool(_TIMESTAMP.fullmatch(first))
    return False


def without_timestamp(parts: Any) -> Any:
    return parts[1:] if _has_timestamp(parts) else parts


def without_preamble(content: Content) -> Content:
    """Removes the words about the platform with which a delegating agent begins."""
    preamble = _PEER_PREAMBLE.match(content.text)
    return replace(content, text=content.text[preamble.end() :]) if preamble else content

"""What a caller can watch while a turn runs."""

from dataclasses import dataclass, field
from typing import Any

from ..tasks import Usage


@dataclass(frozen=True)
class Began:
    """The turn has its thread and a slot."""


@dataclass(frozen=True)
class Delta:
    """The next piece of the text that the user sees."""

    text: str


@dataclass(frozen=True)
class Status:
    text: str


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    args: dict[str, Any]


@dataclass(frozen=True)
class ToolResult:
    id: str
    name: str
    result: Any


@dataclass(frozen=True)
class ModelCall:
    model: str
    prompt: str  # the last message only, or a long chat would cost its length at every call


@dataclass(frozen=True)
class ModelResult:
    model: str
    text: str
    tool_calls: list[ToolCall]
    usage: Usage | None


@dataclass(frozen=True)
class SignIn:
    """A peer waits for the user to sign in somewhere. The data is secret, and is never stored."""

    data: dict[str, Any] = field(repr=False)
    peer: str = ""
    tool_call_id: str | None = None


Event = Began | Delta | Status | ToolCall | ToolResult | ModelCall | ModelResult | SignIn

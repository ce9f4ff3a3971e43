"""What a caller can ask for, whichever version of A2A it speaks."""

from dataclasses import dataclass
from typing import Any

from ..tasks import MAX_ID_LENGTH, Content, PushConfig
from .jsonrpc import Json, invalid_params, require
from .parts import read_parts

CARD_PATHS = ("/.well-known/agent-card.json", "/.well-known/agent.json")

MAX_PAGE_SIZE = 100


@dataclass
class SendMessage:
    message_id: str
    context_id: str
    task_id: str
    content: Content
    metadata: Json
    streaming: bool
    blocking: bool
    history_length: int | None
    push_config: PushConfig | None
    from_sam: bool  # whether it came through SAM's proxy

    def __post_init__(self) -> None:
        require(self.message_id, "message.messageId is missing")
        longest = max(map(len, (self.message_id, self.context_id, self.task_id)))
        require(longest <= MAX_ID_LENGTH, f"an id is longer than {MAX_ID_LENGTH} characters")
        _check_history(self.history_length)


@dataclass(frozen=True)
class AboutTask:
    task_id: str

    def __post_init__(self) -> None:
        require(self.task_id, "the task's id is missing")


@dataclass(frozen=True)
class GetTask(AboutTask):
    history_length: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_history(self.history_length)


class CancelTask(AboutTask):
    pass


class Subscribe(AboutTask):
    pass


@dataclass(frozen=True)
class SetPushConfig(AboutTask):
    config: PushConfig


@dataclass(frozen=True)
class GetPushConfig(AboutTask):
    config_id: str


class ListPushConfigs(AboutTask):
    pass


@dataclass(frozen=True)
class DeletePushConfig(AboutTask):
    config_id: str


@dataclass(frozen=True)
class ListTasks:
    context_id: str | None
    state: str | None
    changed_after: float | None
    offset: int
    page_size: int
    history_length: int
    with_artifacts: bool

    def __post_init__(self) -> None:
        require(0 < self.page_size <= MAX_PAGE_SIZE, f"pageSize must be 1 to {MAX_PAGE_SIZE}")
        _check_history(self.history_length)


Method = SendMessage | ListTasks | AboutTask


def read_content(parts: Any) -> Content:
    """Reads the parts of a caller's message. Raises `RpcError`."""
    require(parts, "message.parts needs at least one part")
    try:
        return read_parts(parts)
    except ValueError as error:
        raise invalid_params(f"message.{error}") from None


def _check_history(length: int | None) -> None:
    require((length or 0) >= 0, "historyLength must not be negative")

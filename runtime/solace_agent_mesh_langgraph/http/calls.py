"""What a caller can ask for, whichever version of A2A it speaks."""

import mimetypes
from dataclasses import dataclass, field
from typing import Any

from a2a.utils.errors import InternalError, InvalidParamsError

from ..tasks import MAX_ID_LENGTH, Content, File

Json = dict[str, Any]

MAX_PAGE_SIZE = 100


class Busy(InternalError):
    """The same request may succeed in a moment, here or on another replica."""


@dataclass(frozen=True)
class Webhook:
    id: str
    url: str = field(repr=False)
    token: str = field(repr=False)
    scheme: str
    credentials: str = field(repr=False)
    version: str  # of A2A, in which its notifications are written


@dataclass(frozen=True)
class Send:
    message_id: str
    context_id: str
    task_id: str
    content: Content
    metadata: Json
    streaming: bool
    blocking: bool
    history_length: int | None
    webhook: Webhook | None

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
class Get(AboutTask):
    history_length: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_history(self.history_length)


class Cancel(AboutTask):
    pass


class Subscribe(AboutTask):
    pass


@dataclass(frozen=True)
class SetWebhook(AboutTask):
    webhook: Webhook


@dataclass(frozen=True)
class GetWebhook(AboutTask):
    webhook_id: str


class ListWebhooks(AboutTask):
    pass


@dataclass(frozen=True)
class DeleteWebhook(AboutTask):
    webhook_id: str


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


Call = Send | ListTasks | AboutTask


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidParamsError(f"Invalid params: {problem}.")


def make_file(name: str | None, mime_type: str | None, source: bytes | str) -> File:
    name = name or "file"
    mime_type = mime_type or mimetypes.guess_type(name)[0] or File.mime_type
    if isinstance(source, bytes):
        return File(name, mime_type, source)
    return File(name, mime_type, uri=source)


def _check_history(length: int | None) -> None:
    require((length or 0) >= 0, "historyLength must not be negative")

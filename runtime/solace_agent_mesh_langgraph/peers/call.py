"""One message to another agent, and its reply."""

import asyncio
import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tenacity import (
    AsyncRetrying,
    retry_if_exception,
    stop_after_attempt,
    wait_exponential,
    wait_random,
)

from ..auth.oauth import TokenSource
from ..engine.answers import ANSWERS, BY_MODEL, USER_MESSAGE
from ..errors import TaskError
from ..tasks import Content, File


class PeerError(TaskError):
    """Another agent gave no reply. Left uncaught, it fails the task with its text."""


@dataclass(frozen=True)
class Reply:
    """`state` is completed, input-required, auth-required, failed, rejected or canceled."""

    agent: str
    state: str
    text: str = ""
    data: list[Any] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    task_id: str | None = None
    context_id: str | None = None
    question_ids: list[str] = field(default_factory=list, repr=False)

    def as_dict(self) -> dict[str, Any]:
        """Plain values, which any checkpointer can store."""
        return vars(self) | {"files": [dict(vars(file)) for file in self.files]}

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> Self:
        return replace(cls(**plain), files=[File(**file) for file in plain["files"]])


@dataclass(frozen=True)
class PeerCall:
    target: str = field(repr=False)  # a name on the mesh, or a URL
    content: Content
    remember: bool
    timeout: float
    retries: int
    headers: Mapping[str, str] = field(repr=False)
    tokens: TokenSource | None = None
    answering: Reply | None = None
    by_model: bool = False  # whether it is an answer that no person or program has given
    tool_call_id: str | None = None  # set if a model's call already shows in Activity
    # Filled in just before sending.
    message_id: str = ""
    context_id: str | None = None
    user_message: str | None = None
    depth: int = 1
    budget: Mapping[str, Any] = field(default_factory=dict)  # metadata; see exchange.py
    deadline: asyncio.Timeout | None = None

    @property
    def by_url(self) -> bool:
        return is_url(self.target)

    @property
    def agent(self) -> str:
        return shown_name(self.target)

    @property
    def fingerprint(self) -> str:
        """The same whenever the same thing is said to the same agent."""
        files = [(f.name, f.uri, hashlib.sha256(f.content or b"").digest()) for f in self.files]
        answered = self.answering and self.answering.task_id
        said = self.content.text, self.content.data, files
        return digest(self.target, said, answered)

    @property
    def intent(self) -> dict[str, Any]:
        """Metadata that tells an agent on this runtime which questions, if any, this answers."""
        intent: dict[str, Any] = {USER_MESSAGE: self.user_message} if self.user_message else {}
        if self.answering and self.answering.question_ids:
            intent[ANSWERS] = self.answering.question_ids
        elif not (self.answering or self.by_model):
            intent[ANSWERS] = []
        return intent | ({BY_MODEL: True} if self.by_model else {})

    @property
    def files(self) -> list[File]:
        return self.content.files


def digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def is_url(target: str) -> bool:
    return target.lower().startswith(("http://", "https://"))


def shown_name(target: str) -> str:
    """A URL loses its login and query, which may be secret."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", target) if is_url(target) else target


def tool_name(target: str) -> str:
    """Begins with `peer_`, since SAM's Activity view draws such a tool as a delegation."""
    name = shown_name(target).split("://")[-1].strip("/")
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    # Model providers take up to 64 such characters.
    if len(plain) > 59 or not name.isascii():
        plain = f"{plain[:50]}_{digest(name)[:8]}"
    return f"peer_{plain}"


def attempts(retries: int, is_transient: Callable[[BaseException], bool]) -> AsyncRetrying:
    """Tries again after a transient fault, with a growing pause."""
    return AsyncRetrying(
        retry=retry_if_exception(is_transient),
        stop=stop_after_attempt(retries + 1),
        wait=wait_exponential(multiplier=0.25, max=10) + wait_random(0, 0.25),
        reraise=True,
    )

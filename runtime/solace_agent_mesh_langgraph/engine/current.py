"""What a node or a tool can learn about the request.

A graph may keep a `Task` in its state, and checkpoints name its class by this module's path.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

from ..auth.user import User
from ..tasks import Content, File, Identity, Request
from .turn import ActiveTurn


@dataclass(frozen=True)
class Task:
    task_id: str
    context_id: str
    message_id: str
    user_id: str
    metadata: dict[str, Any]
    text: str
    data: list[Any]
    files: list[File]
    # What the caller's credential has proved. With no proof, `subject` is None.
    subject: str | None = None
    roles: list[str] = field(default_factory=list)
    scopes: list[str] = field(default_factory=list)
    files_by_reference: bool = False  # whether a model is told of files, and not shown them

    @classmethod
    def of(cls, request: Request, content: Content, *, files_by_reference: bool) -> Self:
        """`content` is the request's, with its files fetched."""
        ids = request.task_id, request.context_id, request.message_id, request.graph_user_id
        proof = request.identity or Identity("", "")
        # Copies, so that a graph cannot grant its user a scope by accident.
        proved = proof.subject or None, list(proof.roles), list(proof.scopes)
        said = request.metadata, content.text, content.data, content.files
        return cls(*ids, *said, *proved, files_by_reference)


running_task: ContextVar[Task] = ContextVar("running_task")


@dataclass(frozen=True)
class ChatFile:
    name: str
    mime_type: str
    size: int | None  # None for a URL
    uri: str | None
    _load: Callable[[], Awaitable[bytes]] = field(repr=False)

    async def read(self) -> bytes:
        """The exact bytes. In a sync tool, write `asyncio.run(file.read())`."""
        return await self._load()

    async def opened(self) -> File:
        """A URL stays a URL."""
        content = None if self.size is None else await self.read()
        return File(self.name, self.mime_type, content, self.uri)


def user_of(turn: ActiveTurn) -> User:
    """The user as auth handlers see them. A turn from storage has only what its identity holds."""
    if identity := turn.request.identity:
        return turn.channel.user or User.of(identity)
    return User({"identity": turn.request.graph_user_id, "is_authenticated": False})

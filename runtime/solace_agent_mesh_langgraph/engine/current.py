"""What a node or a tool can learn about the request."""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

from ..tasks import Content, File, Identity, Request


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
unfinished_turns: set[asyncio.Future[Any]] = set()  # one for each turn that this process is running

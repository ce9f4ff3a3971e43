"""What a node or a tool can learn about the request."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from ..errors import TaskError
from ..files import NO_STORE, Artifacts, StoreFailed, is_stored, named_files
from ..protocol.media_types import type_of
from ..storage.contract import Outline, Span, TaskStorage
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
unfinished_turns: set[asyncio.Future[Any]] = set()  # one for each turn that this process is running


# A conversation's files, for its nodes and tools.
#
# The files are those that the records of its turns hold, or refer to in SAM's store.


T = TypeVar("T")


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


class Sender(Protocol):
    """Keeps the files that the turn sends. `graph/outbox.py` provides it."""

    @property
    def files(self) -> list[File]: ...

    def add(self, file: File) -> None: ...


class ChatFiles:
    """For one attempt at a turn. Its calls come from any thread, and any event loop."""

    def __init__(
        self, turn: ActiveTurn, storage: TaskStorage, artifacts: Artifacts | None, outbox: Sender
    ) -> None:
        self.outbox = outbox
        self.of_this_message: list[File] = []
        self._turn, self._storage, self._artifacts = turn, storage, artifacts
        self._user, self._loop = turn.request.user_id, asyncio.get_running_loop()
        self._counted: set[Span | str] = set()  # the files for which the turn has taken memory
        unfinished_turns.add(turn.finished)
        turn.finished.add_done_callback(unfinished_turns.discard)

    async def all(self) -> list[ChatFile]:
        return [*await self._on_loop(self._recorded), *map(_in_memory, self.outbox.files)]

    async def uploads_since(self, turn_id: str) -> list[tuple[Request, list[File]]]:
        """The files of this thread's earlier messages, from the turn with this id on."""
        ours, found = self._turn.request, []
        for outline in await self._storage.outlines(ours.conversation, turn_id):
            request = outline.turn.request
            if request.thread == ours.thread and outline.turn.state == "input-required":
                found.append((request, [await f.opened() for f in await self._uploads(outline)]))
        return found

    async def _recorded(self) -> list[ChatFile]:
        files, replies = [], set()
        for outline in await self._storage.outlines(self._turn.request.conversation):
            turn = outline.turn
            if turn.attempts:  # or else it waits behind this turn, or was turned away
                files += await self._uploads(outline)
            if turn.outcome and turn.outcome.ended_at not in replies:  # a question can be repeated
                replies.add(turn.outcome.ended_at)
                sent = zip(turn.outcome.content.files, outline.replies, strict=True)
                files += filter(None, [await self._entry(*each, is_reply=True) for each in sent])
        # SAM sends a stored file's address each time that the user attaches it.
        return list({file.uri or number: file for number, file in enumerate(files)}.values())

    async def _uploads(self, outline: Outline) -> list[ChatFile]:
        request, store = outline.turn.request, self._artifacts
        files = list(zip(request.content.files, outline.uploads, strict=True))
        for name, version in named_files(request).items() if store else ():
            with suppress(TaskError):  # a version that is none, which has failed its turn
                assert store
                uri = store.uri_of(name, version, self._user, request.context_id)
                files.append((File(name, type_of(name), uri=uri), None))
        return list(filter(None, [await self._entry(*each) for each in files]))

    async def _entry(
        self, file: File, span: Span | None, *, is_reply: bool = False
    ) -> ChatFile | None:
        """None for a file that has been deleted from the store, or is not this user's to read."""
        name, size, store = file.name, span and span.size, self._artifacts
        if store and is_stored(file):
            try:
                size = await store.size(str(file.uri), self._user)
                name = await store.given_name(file, self._user) if is_reply else name
            except StoreFailed:
                raise
            except TaskError:
                return None
        load = partial(self._on_loop, partial(self._read, file, span, size))
        return ChatFile(name, file.mime_type, size, file.uri, load)

    async def _read(self, file: File, span: Span | None, size: int | None) -> bytes:
        if size is None:
            reason = f"The file {file.name!r} is only an address, which the agent does not fetch."
            raise TaskError(NO_STORE if is_stored(file) else reason)
        if (place := span or str(file.uri)) not in self._counted:
            self._counted.add(place)
            await self._turn.ticket.make_room_for(size)
        if span:
            content = await self._storage.file_bytes(span)
        else:
            assert self._artifacts
            content = (await self._artifacts.read(str(file.uri), self._user)).content
        if content is None:
            raise TaskError(f"The file {file.name!r} has been erased.")
        return content

    async def _on_loop(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """A sync tool has a loop of its own, and storage works only on the runtime's."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work(), self._loop))


running_files: ContextVar[ChatFiles] = ContextVar("running_files")


def _in_memory(file: File) -> ChatFile:
    content = file.content or b""

    async def load() -> bytes:
        return content

    return ChatFile(file.name, file.mime_type, len(content), None, load)

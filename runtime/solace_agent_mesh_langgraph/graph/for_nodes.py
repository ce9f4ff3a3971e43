"""What a node or a tool can call, and the files behind it.

`chat_files()` reads from `ChatFiles`, and `send_file()` writes to the `Outbox`.
"""

import asyncio
import hashlib
import logging
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypedDict, TypeVar

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.base import empty_checkpoint

from ..engine.current import ChatFile, Task, running_task
from ..engine.turn import ActiveTurn, TaskStopped
from ..errors import TaskError
from ..files import NO_STORE, Artifacts, StoreFailed, is_stored, named_files
from ..protocol.media_types import type_of
from ..storage.contract import Outline, Span, TaskStorage
from ..tasks import File, Request
from .checkpointer import ThreadSaver, Writes
from .compat import ERROR, INTERRUPT, running_step

log = logging.getLogger(__name__)

T = TypeVar("T")

_NAMESPACE = "sam_sent"  # of the checkpoint that holds the sent files

running_files: ContextVar["ChatFiles"] = ContextVar("running_files")
_unfinished_turns: set[asyncio.Future[Any]] = set()  # one for each turn that this process runs


def current_task() -> Task:
    """The task that the calling node or tool works on.

    Where something else runs the graph, such as `langgraph dev`, it has only that run's ids.
    """
    if task := running_task.get(None):
        return task
    config = _unserved_run("current_task")
    known = {**config.get("metadata", {}), **config.get("configurable", {})}
    run, thread = (str(known.get(key) or "") for key in ("run_id", "thread_id"))
    user = str(known.get("langgraph_auth_user_id") or known.get("user_id") or "anonymous")
    return Task(run, thread, run, user, {}, "", [], [])


async def chat_files() -> list[ChatFile]:
    """The conversation's uploads and the files that the agent has sent, oldest first.

    In a sync tool, write `asyncio.run(chat_files())`.
    """
    chat = _running("chat_files")
    return await chat.all() if chat else []


def send_file(name: str, content: bytes | str, mime_type: str | None = None) -> None:
    """Has the file go out with the turn's answer or question. Text is sent as UTF-8."""
    chat = _running("send_file")
    if not (isinstance(name, str) and name and isinstance(mime_type, str | None)):
        raise TypeError(
            'send_file() takes a name and a type as text, like "sales.csv", "text/csv".'
        )
    if isinstance(content, str):
        content, mime_type = content.encode(), mime_type or type_of(name, "text/plain")
    elif not isinstance(content, bytes | bytearray | memoryview):
        raise TypeError(
            f"send_file() takes the content as bytes or text, not as {type(content).__name__}. "
            "Give it path.read_bytes() or buffer.getvalue()."
        )
    if chat:
        chat.outbox.add(File(name, mime_type or type_of(name), bytes(content)))
    else:
        log.warning("The file %r is not sent, because this run has no caller to get it.", name)


def _running(function: str) -> "ChatFiles | None":
    """None where something else runs the graph, such as `langgraph dev`."""
    if (chat := running_files.get(None)) is None:
        _unserved_run(function)
    return chat


def _unserved_run(function: str) -> RunnableConfig:
    """The config of a run that has no task.

    While a turn runs, the caller is more likely a thread that has lost its task. Plain values
    would then mix up users or drop a file, so that is an error.
    """
    config = var_child_runnable_config.get()
    if config is None or _unfinished_turns:
        raise RuntimeError(
            f"{function}() works only inside a node or tool. A graph's factory runs before the "
            "task begins: move the call into a node, or give the factory a `config` parameter, "
            "which has the user and the thread. Start a thread of your own with "
            "asyncio.to_thread() or contextvars.copy_context().run(), which pass the task on."
        )
    return config


class ChatFiles:
    """A conversation's files: those that the records of its turns hold, or name in SAM's store.

    Each attempt at a turn has its own. Its calls come from any thread, and any event loop.
    """

    def __init__(
        self, turn: ActiveTurn, storage: TaskStorage, artifacts: Artifacts | None, outbox: "Outbox"
    ) -> None:
        self.outbox = outbox
        self.of_this_message: list[File] = []
        self._turn, self._storage, self._artifacts = turn, storage, artifacts
        self._user, self._loop = turn.request.user_id, asyncio.get_running_loop()
        self._counted: set[Span | str] = set()  # the files for which the turn has taken memory
        _unfinished_turns.add(turn.finished)
        turn.finished.add_done_callback(_unfinished_turns.discard)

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
            with suppress(TaskError):  # the version is not valid, and that has failed its turn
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


def _in_memory(file: File) -> ChatFile:
    content = file.content or b""

    async def load() -> bytes:
        return content

    return ChatFile(file.name, file.mime_type, len(content), None, load)


class _Step(TypedDict):
    """What is stored for one step, in a channel named by the id of LangGraph's task."""

    turn: str
    number: int  # which orders the steps
    files: list[list[Any]]  # each as its name, type and bytes
    delivered: list[list[str]]  # the name and digest of each file that went out with a question
    is_paused: bool


class _Unsettled(NamedTuple):
    """A file whose step still runs."""

    namespace: str  # which ends with the step's id, and has those of the steps around it
    attempt: int
    file: File

    @property
    def step(self) -> str:
        return self.namespace.rpartition(":")[2]


class Outbox:
    """The files that a turn's steps send, until they go out with its outcome.

    A step's files are stored just before its result, in a checkpoint beside the graph's own. So a
    step that has finished cannot lose them, and a step that runs again replaces them.
    """

    def __init__(self, saver: ThreadSaver, turn_id: str) -> None:
        self._saver, self._turn_id = saver, turn_id
        self._steps: dict[str, _Step] = {}
        self._versions: dict[str, Any] = {}
        self._unsettled: list[_Unsettled] = []
        self._changing = threading.Lock()  # `add` is called on the threads of the nodes
        self._storing = asyncio.Lock()
        self._is_closed = False
        saver.before_writes, saver.before_checkpoint = self._before_writes, self._before_checkpoint

    @property
    def files(self) -> list[File]:
        with self._changing:
            ours = [step for step in self._steps.values() if step["turn"] == self._turn_id]
            settled = [File(*file) for step in ours for file in step["files"]]
            return list(dict.fromkeys(settled + [each.file for each in self._unsettled]))

    def add(self, file: File) -> None:
        if self._is_closed:
            raise TaskStopped("The task has ended, so it can send no more files.")
        namespace, attempt = running_step()
        with self._changing:
            self._take(lambda each: each.namespace == namespace and each.attempt < attempt)
            self._unsettled.append(_Unsettled(namespace, attempt, file))

    def close(self) -> None:
        self._is_closed = True

    async def load(self, config: RunnableConfig) -> None:
        """Reads the stored files back, for a run that goes on after a question or a crash."""
        if found := await self._saver.aget_tuple(_beside(config)):
            steps = found.checkpoint["channel_values"]
            for key in sorted(steps, key=lambda key: steps[key]["number"]):
                if steps[key]["turn"] == self._turn_id or steps[key]["is_paused"]:
                    self._steps[key] = steps[key]
                    self._versions[key] = found.checkpoint["channel_versions"][key]

    async def pause(self, config: RunnableConfig) -> None:
        """Stores the files of steps that wait at a subgraph's breakpoint, and so wrote nothing."""
        for each in list(self._unsettled):
            if each.namespace:
                await self._settle(config, each.step, {INTERRUPT})

    async def _before_writes(self, config: RunnableConfig, task_id: str, writes: Writes) -> None:
        """Stores a step's files before the writes that say that the step has ended."""
        if self._has_files:
            await self._settle(config, task_id, {channel for channel, _ in writes})

    async def _before_checkpoint(self, config: RunnableConfig) -> None:
        """Stores the files of all steps, since a sync subgraph's checkpoint can pass its writes."""
        graph = config["configurable"].get("checkpoint_ns", "")
        if graph == _NAMESPACE or not self._has_files:
            return
        for each in list(self._unsettled):
            if each.namespace and each.namespace.rpartition("|")[0] == graph:
                await self._settle(config, each.step, set())
        async with self._storing:  # wait for the files that another call is storing
            pass

    @property
    def _has_files(self) -> bool:
        """Whether any file has been sent. Most turns send none, and then wait for no lock."""
        return bool(self._unsettled or self._steps)

    async def _settle(self, config: RunnableConfig, key: str, written: set[str]) -> None:
        with self._changing:
            files = self._take(lambda each: key in each.namespace)
            if has_files := bool(files) and ERROR not in written:
                self._steps[key] = self._step(key, files, is_paused=INTERRUPT in written)
        async with self._storing:
            if has_files:
                version = self._versions[key] = self._saver.get_next_version(
                    self._versions.get(key), None
                )
                checkpoint = empty_checkpoint()
                checkpoint["channel_versions"] = dict(self._versions)
                checkpoint["channel_values"] = {each: self._steps[each] for each in self._versions}
                metadata: Any = {"source": "update", "step": -1, "parents": {}}
                await self._saver.aput(_beside(config), checkpoint, metadata, {key: version})

    def _step(self, key: str, files: list[File], *, is_paused: bool) -> _Step:
        """Leaves out what went out with the step's question, which its second run sends again."""
        before = self._steps.get(key)
        delivered = list(before["delivered"]) if before else []
        if before and before["turn"] != self._turn_id:
            delivered += [[name, _digest(content)] for name, _, content in before["files"]]
        unmatched, new = list(delivered), []
        for file in files:
            digest = unmatched and _digest(file.content or b"")
            if same := [each for each in unmatched if each[0] == file.name or each[1] == digest]:
                unmatched.remove(same[0])
            else:
                new.append([file.name, file.mime_type, file.content])
        number = max((each["number"] + 1 for each in self._steps.values()), default=0)
        return _Step(
            turn=self._turn_id, number=number, files=new, delivered=delivered, is_paused=is_paused
        )

    def _take(self, is_wanted: Callable[[_Unsettled], bool]) -> list[File]:
        taken = [each.file for each in self._unsettled if is_wanted(each)]
        self._unsettled = [each for each in self._unsettled if not is_wanted(each)]
        return taken


def _beside(config: RunnableConfig) -> RunnableConfig:
    thread_id = config["configurable"]["thread_id"]
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": _NAMESPACE}}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

"""The checkpointer that a graph runs with, in front of storage's or the graph's own.

It lets the graph call its thread by the context id, while storage keys it by agent and user. It
also marks each checkpoint, hides what a turn must not see, and refuses a stopped turn's writes.
"""

import asyncio
import copy
import inspect
import logging
from collections import deque
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Iterable,
    Iterator,
    Sequence,
)
from dataclasses import fields, is_dataclass
from typing import Any, Self, TypeVar

from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send
from pydantic import BaseModel

from ..errors import TaskError
from .compat import (
    ERROR,
    ERROR_SOURCE_NODE,
    INTERNAL_PREFIXES,
    RESUME,
    STAND_INS,
    InterruptCall,
    make_later_ids,
    marked_if_finished,
    resume_only_its_own_call,
)
from .shape import is_history

log = logging.getLogger(__name__)

T = TypeVar("T")
Writes = Sequence[tuple[str, Any]]  # of one step: each channel, with its value

# In a checkpoint's metadata: the turn that began the request, if that started afresh.
_FRESH_REQUEST = "sam_request"


class ThreadSaver(BaseCheckpointSaver[Any]):
    """One thread of another checkpointer, for one turn. The other may be sync-only."""

    def __init__(self, inner: BaseCheckpointSaver[Any], thread_id: str) -> None:
        self.serde = inner.serde
        self.stamp: dict[str, Any] = {}  # added to each checkpoint's metadata
        self.hides_writes = False  # whether to read as if the unfinished step had written nothing
        self.unstored: tuple[str, ...] = ()  # keys of `configurable` that may hold secrets
        self.on_interrupt: Callable[[InterruptCall], Any] | None = None
        self.before_writes: Callable[[RunnableConfig, str, Writes], Awaitable[None]] | None = None
        self.before_checkpoint: Callable[[RunnableConfig], Awaitable[None]] | None = None
        self.after_step: Callable[[], None] | None = None  # may raise, so that no other follows
        self._inner = inner
        self._thread_id = thread_id
        self._loop = asyncio.get_running_loop()
        self._hides_answers = False
        # Shared with the copies that `with_allowlist` makes.
        self._peeked: list[CheckpointTuple | None] = []
        self._omitted: set[str] = set()
        self._amended: dict[str, Any] = {}
        self._seeds: dict[str, Any] = {}
        self._request: dict[str, str | None] = {}
        self._revoked = asyncio.Event()

    def revoke(self) -> None:
        """Refuses all later writes, from nodes that ignore being cancelled."""
        self._revoked.set()

    async def peek(self, config: RunnableConfig) -> CheckpointTuple | None:
        """Reads the latest checkpoint once for both the engine and the graph."""
        latest = await self.aget_tuple(config)
        if latest is None or not latest.pending_writes:  # applying writes changes it in place
            self._peeked[:] = [latest]
        return latest

    def forget(self) -> None:
        """Drops what `peek` has read."""
        self._peeked.clear()

    def omit(self, channels: Collection[str]) -> None:
        """Until the next write, the thread reads as if these had never been written."""
        self._omitted.update(channels)

    def begin(self, fresh_request: str | None, seeds: dict[str, Any]) -> None:
        """With a `fresh_request`, subgraphs keep only their chats from earlier requests.

        The next checkpoint stores the `seeds`, or those channels would replay their earlier writes.
        """
        self._request[_FRESH_REQUEST] = fresh_request
        self._seeds.update(seeds)

    def amend(self, channel: str, value: Any) -> None:
        """Until the next write, the channel reads as this. Its next update stores the result."""
        self._amended[channel] = value

    def for_snapshots(self) -> Self:
        """A view that hides resume writes.

        Before LangGraph 1.3, a node paused at its second `interrupt()` is reported as finished.
        """
        view = copy.copy(self)
        view._hides_answers = True
        return view

    def with_serde(self, serde: SerializerProtocol) -> "ThreadSaver":
        inner = copy.copy(self._inner)
        inner.serde = serde
        return ThreadSaver(inner, self._thread_id)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        where = config["configurable"]
        is_root = not where.get("checkpoint_ns")
        if self._peeked and is_root and not where.get("checkpoint_id"):
            found = self._peeked[0]
        else:
            found = await self._call("get_tuple", self._inward(config))
            if found:
                make_later_ids(found.checkpoint["id"])
                found = _renamed(found, where["thread_id"])
        if found and not is_root:
            resume_only_its_own_call(where, found.metadata)
            if self._request.get(_FRESH_REQUEST) not in (None, found.metadata.get(_FRESH_REQUEST)):
                found = _without(found, _stale_keys(found.checkpoint))
        if found and self.hides_writes:
            found = found._replace(pending_writes=[])
        if found and self._hides_answers:
            found = _without(found, {RESUME})
        if found and is_root:
            if mark := found.metadata.get(_FRESH_REQUEST):
                self._request.setdefault(_FRESH_REQUEST, str(mark))
            found.checkpoint["channel_values"].update(self._amended)
            return _without(found, self._omitted)
        return found

    async def alist(
        self, config: RunnableConfig | None, **options: Any
    ) -> AsyncIterator[CheckpointTuple]:
        for found in await self._history(config, options):
            yield found

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        if self.before_checkpoint:
            await self.before_checkpoint(config)
        self._begin_write()
        if self.after_step and not config["configurable"].get("checkpoint_ns"):
            self.after_step()
        if self._seeds:
            newest = max(checkpoint["channel_versions"].values())
            versions = dict.fromkeys(self._seeds, self.get_next_version(newest, None))
            checkpoint, new_versions = checkpoint.copy(), new_versions | versions
            checkpoint["channel_values"] = checkpoint["channel_values"] | self._seeds
            checkpoint["channel_versions"] = checkpoint["channel_versions"] | versions
            self._seeds.clear()
        request = {key: turn for key, turn in self._request.items() if turn}
        # Blank the secret keys: a checkpointer fills the metadata's gaps from `configurable`.
        stamped = {**dict.fromkeys(self.unstored), **metadata, **request, **self.stamp}
        stored = await self._write("put", self._inward(config), checkpoint, stamped, new_versions)
        return _on_thread(stored, config["configurable"]["thread_id"])

    async def aput_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        if self.before_writes:
            await self.before_writes(config, task_id, writes)
        self._begin_write()
        if any(channel == ERROR for channel, _ in writes):
            # Store only the error, since the node has to run again from nothing. With its output
            # stored it would pass for finished, and with its answer it could not be asked again.
            writes = [write for write in writes if write[0] in (ERROR, ERROR_SOURCE_NODE)]
        writes = marked_if_finished(writes, task_id)
        await self._write("put_writes", self._inward(config), writes, task_id, task_path)

    # Work the signature out once, since LangGraph inspects this method on every run.
    aput_writes.__signature__ = inspect.signature(aput_writes)  # type: ignore[attr-defined]

    async def adelete_thread(self, thread_id: str) -> None:
        self._begin_write()
        await self._call("delete_thread", self._thread_id)

    async def aget_transcript(self, *, config: RunnableConfig, ref: Any) -> Any:
        return await self._call("get_transcript", config=self._inward(config), ref=ref)

    async def aget_delta_channel_history(self, *, config: RunnableConfig, channels: Any) -> Any:
        inward = self._inward(config)
        return await self._call("get_delta_channel_history", config=inward, channels=channels)

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self._inner.get_next_version(current, channel)

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        clone = copy.copy(self)
        clone._inner = self._inner.with_allowlist(extra_allowlist)
        return clone

    # A subgraph that a sync node invokes calls these, from a worker thread.

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._on_loop(self.aget_tuple(config))

    def put(self, *args: Any, **options: Any) -> RunnableConfig:
        return self._on_loop(self.aput(*args, **options))

    def put_writes(
        self, config: RunnableConfig, writes: Any, task_id: str, task_path: str = ""
    ) -> None:
        self._on_loop(self.aput_writes(config, writes, task_id, task_path))

    def get_transcript(self, **options: Any) -> Any:
        return self._on_loop(self.aget_transcript(**options))

    def get_delta_channel_history(self, **options: Any) -> Any:
        return self._on_loop(self.aget_delta_channel_history(**options))

    def _on_loop(self, call: Coroutine[Any, Any, T]) -> T:
        if asyncio._get_running_loop() is self._loop:
            call.close()
            raise RuntimeError("In an async node, call a subgraph with `await ....ainvoke(...)`.")
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()

    async def _call(self, method: str, *args: Any, **options: Any) -> Any:
        try:
            return await getattr(self._inner, f"a{method}")(*args, **options)
        except NotImplementedError:
            return await asyncio.to_thread(getattr(self._inner, method), *args, **options)

    async def _write(self, method: str, config: RunnableConfig, values: Any, *args: Any) -> Any:
        try:
            return await self._call(method, config, values, *args)
        except TypeError as error:  # as the serializer raises
            if (storable := _without_unstorable(values, self.serde)) is not values:
                return await self._write(method, config, storable, *args)
            by_key = values["channel_values"].items() if method == "put" else values
            if not (problem := _explain_unstorable(by_key, self.serde)):
                raise
            log.error("%s", problem)
            raise TaskError(problem) from error

    async def _history(
        self, config: RunnableConfig | None, options: dict[str, Any]
    ) -> Sequence[CheckpointTuple]:
        if config is None:
            raise ValueError("A task can list only its own thread's checkpoints.")
        inward = self._inward(config)
        try:
            found = [each async for each in self._inner.alist(inward, **options)]
        except NotImplementedError:
            found = await asyncio.to_thread(lambda: [*self._inner.list(inward, **options)])
        return [_renamed(each, config["configurable"]["thread_id"]) for each in found]

    def _begin_write(self) -> None:
        if self._revoked.is_set():
            raise RuntimeError("The task has ended, so its checkpoints are closed.")
        self._peeked.clear()
        self._omitted.clear()
        self._amended.clear()

    def _inward(self, config: RunnableConfig) -> RunnableConfig:
        return _on_thread(config, self._thread_id)

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        return iter(self._on_loop(self._history(config, options)))


def _stale_keys(checkpoint: Checkpoint) -> set[str]:
    """A subgraph's state keys that hold no chat. Its channels are not known here, only values."""
    return {
        key
        for key, value in checkpoint["channel_values"].items()
        if not key.startswith(INTERNAL_PREFIXES)
        and not (isinstance(value, STAND_INS) or is_history(key, value))
    }


def _on_thread(config: RunnableConfig, thread_id: str) -> RunnableConfig:
    return {**config, "configurable": {**config["configurable"], "thread_id": thread_id}}


def _without(found: CheckpointTuple, channels: set[str]) -> CheckpointTuple:
    for channel in channels:
        found.checkpoint["channel_values"].pop(channel, None)
        found.checkpoint["channel_versions"].pop(channel, None)
    writes = [write for write in found.pending_writes or () if write[1] not in channels]
    return found._replace(pending_writes=writes)


def _renamed(found: CheckpointTuple, thread_id: str) -> CheckpointTuple:
    return found._replace(
        config=_on_thread(found.config, thread_id),
        parent_config=found.parent_config and _on_thread(found.parent_config, thread_id),
    )


# Values that a checkpoint cannot hold, such as a DataFrame.


_MAX_DEPTH = 16  # an artifact, or the state around it, may contain itself


def _without_unstorable(value: Any, serde: SerializerProtocol, depth: int = 0) -> Any:
    """Drops unstorable tool artifacts from a copy, since the running graph still uses them.

    With none to drop, it gives `value` itself.
    """

    def clean(parts: dict[Any, Any]) -> dict[Any, Any]:
        """The parts that had to change."""
        cleaned = {key: _without_unstorable(part, serde, depth + 1) for key, part in parts.items()}
        return {key: part for key, part in cleaned.items() if part is not parts[key]}

    if isinstance(value, ToolMessage) and value.artifact is not None:
        kept = _storable_part(value.artifact, serde)
        return value if kept is value.artifact else value.model_copy(update={"artifact": kept})
    if isinstance(value, str | BaseMessage | type) or depth > _MAX_DEPTH:
        return value
    if isinstance(value, dict):
        return value | changed if (changed := clean(value)) else value
    if isinstance(value, list | tuple | deque):
        if not (changed := clean(dict(enumerate(value)))):
            return value
        items = [changed.get(index, each) for index, each in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    if changed := clean({name: getattr(value, name) for name in _attributes(value)}):
        value = copy.copy(value)
        for name, part in changed.items():
            object.__setattr__(value, name, part)  # which a frozen class allows too
    return value


def _explain_unstorable(values: Iterable[tuple[str, Any]], serde: SerializerProtocol) -> str:
    """Names the first key that cannot be stored, and the type at fault. Empty if there is none."""
    path: list[str] = []
    kind = ""
    for _ in range(_MAX_DEPTH):
        if not (found := next((each for each in values if not _is_storable(each[1], serde)), None)):
            break
        key, value = found
        path, kind = [*path, key], type(value).__name__
        if isinstance(value, list | tuple | set | deque):
            values = [("", each) for each in value]
        else:
            named = {name: getattr(value, name) for name in _attributes(value)}
            values = (value if isinstance(value, dict) else named).items()
    name = next((str(key) for key in path if key not in ("", "arg") and str(key)[:2] != "__"), "")
    return kind and (
        f"{f'The state key `{name}`' if name else 'A result'} holds a value of type `{kind}`, "
        "which cannot be stored. Keep plain data there, and such objects outside the state."
    )


def _attributes(value: Any) -> list[str]:
    if isinstance(value, BaseModel):
        return list(type(value).model_fields)
    if is_dataclass(value):
        return [field.name for field in fields(value)]
    return ["arg"] if isinstance(value, Send) else []


def _storable_part(artifact: Any, serde: SerializerProtocol) -> Any:
    if _is_storable(artifact, serde):
        return artifact
    if isinstance(artifact, dict):
        kept = {key: part if _is_storable(part, serde) else None for key, part in artifact.items()}
        return kept if _is_storable(kept, serde) else None
    return None


def _is_storable(artifact: Any, serde: SerializerProtocol) -> bool:
    try:
        serde.dumps_typed(ToolMessage("", tool_call_id="", artifact=artifact))
    except TypeError:
        return False
    return True

"""Lets the graph call its thread by the context id, while storage keys it by agent and user."""

import asyncio
import copy
import inspect
from collections.abc import AsyncIterator, Collection, Coroutine, Iterator, Sequence
from typing import Any, Self, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import ERROR
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.pregel._task_status import CONTROL_WRITES

T = TypeVar("T")


class ThreadSaver(BaseCheckpointSaver[Any]):
    """One thread of another checkpointer, for one turn. The other may be sync-only."""

    def __init__(self, inner: BaseCheckpointSaver[Any], thread_id: str) -> None:
        self.serde = inner.serde
        self.stamp: dict[str, Any] = {}  # added to each checkpoint's metadata
        self._inner = inner
        self._thread_id = thread_id
        self._loop = asyncio.get_running_loop()
        # Shared with the copies that `with_allowlist` makes.
        self._peeked: list[CheckpointTuple | None] = []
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

    def omit(self, channels: Collection[str]) -> None:
        """Lets the graph start from the peeked checkpoint as if these had never been written."""
        for latest in filter(None, self._peeked):
            for channel in channels:
                latest.checkpoint["channel_values"].pop(channel, None)
                latest.checkpoint["channel_versions"].pop(channel, None)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        where = config["configurable"]
        if self._peeked and not where.get("checkpoint_ns") and not where.get("checkpoint_id"):
            return self._peeked[0]
        found = await self._call("get_tuple", self._inward(config))
        return found and _renamed(found, where["thread_id"])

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
        self._begin_write()
        stamped = {**metadata, **self.stamp}
        stored = await self._call("put", self._inward(config), checkpoint, stamped, new_versions)
        return _on_thread(stored, config["configurable"]["thread_id"])

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self._begin_write()
        if any(channel == ERROR for channel, _ in writes):
            # A node that was stopped on its conditional edge has output but no successor. With
            # that output stored, a later attempt would take it for finished, and end the graph.
            writes = [write for write in writes if write[0] in CONTROL_WRITES]
        await self._call("put_writes", self._inward(config), writes, task_id, task_path)

    # LangGraph inspects this method on every run.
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

    def _inward(self, config: RunnableConfig) -> RunnableConfig:
        return _on_thread(config, self._thread_id)

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        return iter(self._on_loop(self._history(config, options)))


def _on_thread(config: RunnableConfig, thread_id: str) -> RunnableConfig:
    return {**config, "configurable": {**config["configurable"], "thread_id": thread_id}}


def _renamed(found: CheckpointTuple, thread_id: str) -> CheckpointTuple:
    return found._replace(
        config=_on_thread(found.config, thread_id),
        parent_config=found.parent_config and _on_thread(found.parent_config, thread_id),
    )

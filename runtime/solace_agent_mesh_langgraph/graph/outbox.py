"""The files that a turn's steps send, until they go out with its outcome.

A step's files are stored just before its result, in a checkpoint beside the graph's own. So a step
that has finished cannot lose them, and a step that runs again replaces them.
"""

import asyncio
import hashlib
import threading
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import empty_checkpoint

from ..engine.turn import TaskStopped
from ..tasks import File
from .checkpointer import ThreadSaver
from .compat import ERROR, INTERRUPT, running_step

_NAMESPACE = "sam_sent"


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
    def __init__(self, saver: ThreadSaver, turn_id: str) -> None:
        self._saver, self._turn_id = saver, turn_id
        self._steps: dict[str, _Step] = {}
        self._versions: dict[str, Any] = {}
        self._unsettled: list[_Unsettled] = []
        self._changing = threading.Lock()  # `add` is called on the threads of the nodes
        self._storing = asyncio.Lock()
        self._is_closed = False
        self._put = saver.aput
        self._precede_writes()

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
        """For a run that goes on after a question or a crash."""
        if found := await self._saver.aget_tuple(_beside(config)):
            steps = found.checkpoint["channel_values"]
            for key in sorted(steps, key=lambda key: steps[key]["number"]):
                if steps[key]["turn"] == self._turn_id or steps[key]["is_paused"]:
                    self._steps[key] = steps[key]
                    self._versions[key] = found.checkpoint["channel_versions"][key]

    async def pause(self, config: RunnableConfig) -> None:
        """A step that waits at a subgraph's breakpoint has written nothing, but will run again."""
        for each in list(self._unsettled):
            if each.namespace:
                await self._settle(config, each.step, {INTERRUPT})

    def _precede_writes(self) -> None:
        """Has the saver store the files of a step before anything that says that it has ended."""
        put, put_writes = self._saver.aput, self._saver.aput_writes

        @wraps(put_writes)
        async def after_a_step(
            config: RunnableConfig,
            writes: Sequence[tuple[str, Any]],
            task_id: str,
            task_path: str = "",
        ) -> None:
            await self._settle(config, task_id, {channel for channel, _ in writes})
            await put_writes(config, writes, task_id, task_path)

        @wraps(put)
        async def after_all_steps(config: RunnableConfig, *args: Any, **options: Any) -> Any:
            # A sync subgraph writes from several threads, so its checkpoint can come first.
            graph = config["configurable"].get("checkpoint_ns", "")
            for each in list(self._unsettled):
                if each.namespace and each.namespace.rpartition("|")[0] == graph:
                    await self._settle(config, each.step, set())
            async with self._storing:
                pass
            return await put(config, *args, **options)

        vars(self._saver).update(aput_writes=after_a_step, aput=after_all_steps)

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
                await self._put(_beside(config), checkpoint, metadata, {key: version})

    def _step(self, key: str, files: list[File], *, is_paused: bool) -> _Step:
        """A step that runs again after its question sends again what went out with the question."""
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

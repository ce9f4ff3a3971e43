"""LangGraph's private names, and those that only its later releases have.

Each has a test that fails when it changes.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from itertools import count
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol
from uuid import UUID, uuid5

import langgraph.channels
import langgraph.types
from langgraph._internal import _constants
from langgraph._internal._constants import (
    CONFIG_KEY_CHECKPOINT_MAP,
    CONFIG_KEY_CHECKPOINTER,
    CONFIG_KEY_READ,
    CONFIG_KEY_RESUMING,
    CONFIG_KEY_RUNTIME,
    CONFIG_KEY_SCRATCHPAD,
    CONFIG_KEY_SEND,
    ERROR,
    INTERRUPT,
    NO_WRITES,
    NULL_TASK_ID,
    RESUME,
    RETURN,
    TASKS,
)
from langgraph.channels import UntrackedValue
from langgraph.checkpoint import base
from langgraph.checkpoint.base import id as checkpoint_ids
from langgraph.checkpoint.serde import jsonplus, types
from langgraph.config import get_config
from langgraph.constants import END, START, TAG_HIDDEN
from langgraph.pregel import Pregel, _runner
from langgraph.pregel._loop import AsyncPregelLoop, PregelLoop
from pydantic import TypeAdapter

__all__ = [
    "CONFIG_KEY_CHECKPOINTER",
    "ERROR",
    "ERROR_SOURCE_NODE",
    "INTERRUPT",
    "RESUME",
    "TASKS",
    "Transcript",
    "TranscriptConflictError",
    "TranscriptEntry",
    "TranscriptRef",
    "TranscriptWrite",
]

if TYPE_CHECKING or hasattr(base, "TranscriptConflictError"):
    TranscriptConflictError = base.TranscriptConflictError
    Transcript = types._Transcript
    TranscriptEntry = types._TranscriptEntry
    TranscriptRef = types._TranscriptRef
    TranscriptWrite = types._TranscriptWrite
else:  # with no TranscriptChannel, no value is of these types
    Transcript = TranscriptEntry = TranscriptRef = TranscriptWrite = type("Absent", (), {})
    TranscriptConflictError = Exception

# What a checkpoint holds for a DeltaChannel or a TranscriptChannel, in place of the value itself.
STAND_INS = getattr(types, "_DeltaSnapshot", TranscriptRef), TranscriptRef

# LangGraph 1.0 has no error handlers.
ERROR_SOURCE_NODE: str = getattr(_constants, "ERROR_SOURCE_NODE", "__error_source_node__")

# A checkpoint says which node runs next by the names of its channels.
EDGE_PREFIX = "branch:to:"  # then the node
JOIN_PREFIX = "join:"  # then "a+b:c", for an edge from both a and b to c
INTERNAL_PREFIXES = ("__", EDGE_PREFIX, JOIN_PREFIX)  # of the channels that are no state keys

_MARKS_FINISHED_TASKS = find_spec("langgraph.pregel._task_status") is not None


def marked_if_finished(
    writes: Sequence[tuple[str, Any]], task_id: str
) -> Sequence[tuple[str, Any]]:
    """Adds a write for a node that took an answer and returned nothing.

    Before LangGraph 1.3, such a node would look as if it were still paused.
    """
    if _MARKS_FINISHED_TASKS or task_id == NULL_TASK_ID:
        return writes
    is_silent = {channel for channel, _ in writes} == {RESUME}
    return [*writes, (NO_WRITES, None)] if is_silent else writes


def resume_only_its_own_call(configurable: dict[str, Any], metadata: Mapping[str, Any]) -> None:
    """Has a subgraph take its input, if the `metadata` of its checkpoint is an earlier call's.

    A step that is resumed tells its subgraphs to resume. One with `checkpointer=True` that had not
    begun would resume its previous call, and give that call's result again.
    """
    parents = configurable.get(CONFIG_KEY_CHECKPOINT_MAP)
    if configurable.get(CONFIG_KEY_RESUMING) and metadata.get("parents", parents) != parents:
        configurable[CONFIG_KEY_RESUMING] = False


class InterruptCall:
    """A call of `interrupt()` that has yet to return or raise."""

    def __init__(self, frame: FrameType, value: Any, options: dict[str, Any]) -> None:
        self.frame, self.value, self._options = frame, value, options
        named = options.get("response_schema") or {}
        self.schema = named if isinstance(named, dict) else TypeAdapter(named).json_schema()
        self._configurable = get_config()["configurable"]
        scratchpad = self._configurable[CONFIG_KEY_SCRATCHPAD]
        # Its counter of the node's calls cannot be read without moving it, so it is put back.
        self._answers, self._index = scratchpad.resume, scratchpad.interrupt_counter()
        scratchpad.interrupt_counter._counter = count(self._index).__next__
        self.namespace: str = self._configurable["checkpoint_ns"]
        self.id = _interrupt_id(self.namespace, self._index)
        self.key = f"{self.id}/{self._index}"  # early releases give all of a node's calls one id
        self.is_answered = self._index < len(self._answers)
        self.is_last_answer = self._index == len(self._answers) - 1
        self.answer = self._answers[self._index] if self.is_answered else None

    def give(self, answer: Any) -> Any:
        """What the call returns for this form of its answer."""
        result = _interrupt(self.value, **self._options)
        return result if self.schema else answer

    def pause(self) -> NoReturn:
        """Asks, and forgets any answer to this call and to the node's later ones."""
        if self.is_answered:
            del self._answers[self._index :]
            self._configurable[CONFIG_KEY_SEND]([(RESUME, self._answers)])
        _interrupt(self.value, **self._options)
        raise AssertionError("interrupt() returned with no answer")


def _interrupt_id(namespace: str, index: int) -> str:
    if numbered := getattr(langgraph.types, "_interrupt_id", None):
        return str(numbered(namespace, index))
    return langgraph.types.Interrupt.from_ns(None, namespace).id


_interrupt = FunctionType(langgraph.types.interrupt.__code__, vars(langgraph.types))
_interrupt.__kwdefaults__ = langgraph.types.interrupt.__kwdefaults__


def intercept_interrupts() -> None:
    """Has `interrupt()` go through its checkpointer's `on_interrupt`, if that has one.

    Graphs have imported the function by now, so its code is replaced, and not its name.
    """

    def dispatch(value: Any, **options: Any) -> Any:
        saver = get_config()["configurable"].get(CONFIG_KEY_CHECKPOINTER)
        if handle := getattr(saver, "on_interrupt", None):
            return handle(InterruptCall(sys._getframe(2), value, options))
        return _interrupt(value, **options)

    def interrupt(value: Any, **options: Any) -> Any:
        return globals()["_sam_dispatch"](value, **options)

    vars(langgraph.types)["_sam_dispatch"] = dispatch
    langgraph.types.interrupt.__code__ = interrupt.__code__


def running_step() -> tuple[str, int]:
    """The namespace of the calling node, or "" outside one, and which of its retries this is."""
    try:
        configurable = get_config().get("configurable", {})
    except RuntimeError:
        return "", 0
    info = getattr(configurable.get(CONFIG_KEY_RUNTIME), "execution_info", None)
    return configurable.get("checkpoint_ns", ""), getattr(info, "node_attempt", 0)


class EndingStep:
    """A step of a graph or subgraph whose nodes have finished, before their writes are applied."""

    def __init__(self, loop: PregelLoop) -> None:
        self._loop = loop
        self.namespace = "|".join(loop.checkpoint_ns)
        self.channels = loop.channels

    def written(self, channel: str) -> list[Any]:
        tasks = self._loop.tasks.values()
        return [value for task in tasks for name, value in task.writes if name == channel]

    def write(self, channel: str, value: Any, *, first: bool) -> None:
        """Adds a write before or after all others, as a task, so that a replay orders it so too."""
        model = next(iter(self._loop.tasks.values()))
        task = replace(
            model,
            id=str(uuid5(UUID(self._loop.checkpoint["id"]), channel)),
            path=("!" if first else "~",),
            writes=deque([(channel, value)]),
            triggers=(),
            cache_key=None,
            config={**model.config, "tags": [TAG_HIDDEN]},
        )
        self._loop.tasks[task.id] = task
        self._loop.put_writes(task.id, task.writes)

    def overwrite(self, channel: str, value: Any) -> None:
        """For a channel with no reducer, which takes one write in a step."""
        for task in self._loop.tasks.values():
            for write in [each for each in task.writes if each[0] == channel]:
                task.writes.remove(write)
        self.write(channel, value, first=False)


ending_steps: ContextVar[Callable[[EndingStep], None] | None] = ContextVar("steps", default=None)


@cache
def intercept_steps() -> None:
    """Shows each step to the function in `ending_steps`, in a context that has one."""
    apply = PregelLoop.after_tick

    def show_and_apply(loop: PregelLoop) -> None:
        if observe := ending_steps.get():
            observe(EndingStep(loop))
        apply(loop)

    PregelLoop.after_tick = show_and_apply  # type: ignore[method-assign,assignment]


class NodeWatcher(Protocol):
    def begin(
        self, key: int, kind: Literal["node"], name: str, metadata: Mapping[str, Any]
    ) -> None: ...

    def end(self, key: int, output: Any) -> None: ...

    def fail(self, key: int, error: BaseException) -> None: ...


node_watcher: ContextVar[NodeWatcher | None] = ContextVar("node_watcher", default=None)


class _Watched:
    """Around one run of a node or a `@task`, with all its retries."""

    def __init__(self, task: Any) -> None:
        self._task, self._watcher = task, None if task.name == START else node_watcher.get()

    def __enter__(self) -> None:
        if self._watcher:
            self._watcher.begin(id(self), "node", self._task.name, self._task.config["metadata"])

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._watcher and error is not None:
            self._watcher.fail(id(self), error)
        elif self._watcher:
            self._watcher.end(id(self), self._written())

    def _written(self) -> Any:
        """Without the values of untracked keys, which the graph has asked never to store."""
        channels = self._task.config["configurable"][CONFIG_KEY_READ].args[1]
        writes = dict(self._task.writes)
        update = {
            key: "<untracked>" if isinstance(channels.get(key), UntrackedValue) else value
            for key, value in writes.items()
            if not key.startswith(INTERNAL_PREFIXES)
        }
        result = next((writes[key] for key in (RETURN, END, "__root__") if key in writes), None)
        return update or result


@cache
def intercept_nodes() -> None:
    """Shows each node's run, at any depth, to the `node_watcher` of a context that has one.

    Callbacks for chains would cost far more, and the stream is silent about a node that fails.
    """
    runner = vars(_runner)
    run, arun = runner["run_with_retry"], runner["arun_with_retry"]

    def run_watched(task: Any, *args: Any, **options: Any) -> Any:
        with _Watched(task):
            return run(task, *args, **options)

    async def arun_watched(task: Any, *args: Any, **options: Any) -> Any:
        with _Watched(task):
            return await arun(task, *args, **options)

    runner.update(run_with_retry=run_watched, arun_with_retry=arun_watched)


def make_later_ids(checkpoint_id: str) -> None:
    """Has the ids of all new checkpoints sort after this one, which another clock may have made.

    An id starts with the time, and savers take the greatest for the latest. LangGraph keeps ids
    rising within a process by remembering the last one's time, so this moves that time forward.
    """
    stored = checkpoint_ids.UUID(checkpoint_id)
    if stored.version == 6:
        ticks = stored.time  # first, so that no other thread runs between the next two lines
        if ticks > (checkpoint_ids._last_v6_timestamp or 0):
            checkpoint_ids._last_v6_timestamp = ticks  # type: ignore[assignment]


def empty_deltas(graph: Pregel[Any, Any, Any, Any], keys: Iterable[str]) -> dict[str, Any]:
    """An empty value for each of the keys that is a `DeltaChannel`."""
    kind = getattr(langgraph.channels, "DeltaChannel", ())
    found = {key: graph.channels.get(key) for key in keys}
    return {key: each.typ() for key, each in found.items() if isinstance(each, kind)}


def node_path(metadata: Mapping[str, Any]) -> tuple[str, ...]:
    """The names of a running node and its subgraphs, from a namespace like "team:id|1|node:id"."""
    levels = metadata.get("langgraph_checkpoint_ns", "").split("|")
    return tuple(level.partition(":")[0] for level in levels if ":" in level)


def break_cycles_of_runs() -> None:
    """Frees a run's state as the run ends. Its loop holds a method of its own, which is a cycle."""
    leave = AsyncPregelLoop.__aexit__

    async def leave_and_let_go(loop: AsyncPregelLoop, *error: Any) -> bool | None:
        suppressed = await leave(loop, *error)
        vars(loop).pop("_checkpointer_put_after_previous", None)
        return suppressed

    AsyncPregelLoop.__aexit__ = leave_and_let_go  # type: ignore[method-assign,assignment]


class _NothingToStore:
    """A finished future, for a sync or an async run."""

    def result(self) -> None:
        pass

    def __await__(self) -> Iterator[None]:
        return iter(())


def allow_subgraphs_without_checkpoints() -> None:
    """Adds the attribute that a subgraph with `checkpointer=False` would await and not find."""
    PregelLoop._put_checkpoint_fut = _NothingToStore()  # type: ignore[assignment]


def allow_in_checkpoints(kind: type) -> None:
    """Lets LangGraph load one of our classes with no warning, in its strict mode too."""
    if allowed := getattr(jsonplus, "_lg_msgpack", None):  # LangGraph 1.0 loads any class
        allowed.SAFE_MSGPACK_TYPES |= {(kind.__module__, kind.__name__)}


def server_runtime(user: Any, store: Any, context: Any, *, is_for_a_run: bool) -> Any:
    """A factory's `ServerRuntime`. Only an app that has langgraph-sdk 0.3.5 can ask for one."""
    from langgraph_sdk.runtime import _ExecutionRuntime, _ReadRuntime

    if not is_for_a_run:
        return _ReadRuntime(access_context="assistants.read", user=user, store=store)
    return _ExecutionRuntime(
        access_context="threads.create_run", user=user, store=store, context=context
    )


def factory_annotations() -> dict[str, Any]:
    """Names that a factory's module may import only for type checking."""
    from langgraph_sdk.runtime import ServerRuntime

    return {"ServerRuntime": ServerRuntime, "RunnableConfig": dict}


def auth_handlers_of(auth: Any) -> tuple[Any, dict[tuple[str, str], Any]]:
    """An `Auth`'s `authenticate`, and its `on` handlers by resource and action, either one "*"."""
    handlers = {("*", "*"): auth._global_handlers} | auth._handlers
    return auth._authenticate_handler, {key: each[-1] for key, each in handlers.items() if each}

"""The steps of one attempt at a turn: the fence before each, and their log for the operator."""

import threading
import time
from collections import deque
from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from itertools import takewhile
from pathlib import PurePath
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Command
from pydantic import BaseModel

from ..agent.importing import user_traceback
from ..auth.masking import mask, mask_text
from ..engine.turn import Fence, TaskStopped
from ..jsontext import dump
from ..tasks import StepKind, StepRecord, Steps, StepState, Usage
from .compat import node_path

KEPT = 100  # steps at the start of a turn, and as many at its end
MAX_EXCERPT = 200  # characters
MAX_TRACEBACK = 4000
_MASKED_LENGTH = 1000  # more is masked than is kept, since a secret's name may come after it


class StepFence(BaseCallbackHandler):
    """Once an attempt has stopped, refuses its nodes, tools and models, and a node's result."""

    run_inline = raise_error = True

    def __init__(self, fence: Fence) -> None:
        self._fence = fence

    @property
    def _is_open(self) -> bool:
        return not self._fence.stopped.done()

    def _refuse(self, *_: Any, **__: Any) -> None:
        self._fence.check_step()

    # LangChain skips a handler that ignores the event, so an open fence costs next to nothing.
    ignore_chain = ignore_agent = ignore_llm = ignore_chat_model = ignore_retriever = _is_open
    on_chain_start = on_chain_end = on_tool_start = on_retriever_start = _refuse
    on_llm_start = on_chat_model_start = _refuse


# LangChain adds the handler to every run in this context, even one with callbacks of its own.
step_fence: ContextVar[StepFence | None] = ContextVar("step_fence", default=None)
register_configure_hook(step_fence, inheritable=True)


class StepLog(BaseCallbackHandler):
    """Notes each node, model call and tool call. It is called on whichever thread the step runs.

    LangChain reports the tools, `ModelWatch` the models, and `compat.intercept_nodes` the nodes.
    """

    run_inline = ignore_chain = ignore_llm = ignore_chat_model = ignore_retriever = True

    def __init__(self) -> None:
        self._began, self._lock = time.monotonic(), threading.Lock()
        self._first: list[StepRecord] = []
        self._last: deque[StepRecord] = deque(maxlen=KEPT)
        self._running: dict[Hashable, StepRecord] = {}
        self._tool_calls: list[tuple[str, StepState, float]] = []
        self._count, self._traceback, self._is_closed = 0, "", False

    def begin(
        self, key: Hashable, kind: StepKind, name: str, metadata: Mapping[str, Any], given: str = ""
    ) -> None:
        path = node_path(metadata)
        within = "/".join(path[:-1] if kind == "node" else path)[-MAX_EXCERPT:]
        with self._lock:
            if not self._is_closed:  # a graph's background work can outlive its turn
                self._count += 1
                step = StepRecord(
                    self._count, kind, name[:MAX_EXCERPT], within, self._now(), input=given
                )
                self._running[key] = step
                (self._first if self._count <= KEPT else self._last).append(step)

    def end(
        self, key: Hashable, output: Any, state: StepState = "done", usage: Usage | None = None
    ) -> None:
        step = self._running.get(key)
        # A fan-out pushes most of its steps out of the log before they end. Skip their excerpts.
        is_dropped = step is None or KEPT < step.number <= self._count - KEPT
        text = "" if output is None or is_dropped else excerpt(output)
        with self._lock:
            if step := self._running.pop(key, None):
                step.state, step.output = state, text
                if usage:
                    step.input_tokens, step.output_tokens = usage.input_tokens, usage.output_tokens
                self._time(step)

    def fail(self, key: Hashable, error: BaseException) -> None:
        if isinstance(error, GraphBubbleUp):  # a question, or a command for the parent graph
            self.end(key, None, "paused" if isinstance(error, GraphInterrupt) else "done")
        elif isinstance(error, Exception | SystemExit) and not isinstance(error, TaskStopped):
            self.end(key, error, "failed")
        else:
            self.end(key, None, "stopped")

    def note_failure(self, error: BaseException) -> None:
        """Takes the error that ends the turn."""
        self._traceback = traceback_of(error)

    def close(self) -> Steps:
        """A step that still runs counts as stopped."""
        with self._lock:
            self._is_closed = True
            while self._running:
                self._time(self._running.popitem()[1])
        return Steps([*self._first, *self._last], self._traceback, self._tool_calls)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **call: Any) -> None:
        given = excerpt(input_str if call.get("inputs") is None else call["inputs"])
        name = call.get("name") or serialized.get("name") or "tool"
        self.begin(run_id, "tool", name, call.get("metadata") or {}, given)

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if isinstance(output, ToolMessage):
            self.end(run_id, output.text, "failed" if output.status == "error" else "done")
        else:
            self.end(run_id, output)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self.fail(run_id, error)

    def _now(self) -> float:
        return round(time.monotonic() - self._began, 3)

    def _time(self, step: StepRecord) -> None:
        step.seconds = round(self._now() - step.start, 3)
        if step.kind == "tool":
            self._tool_calls.append((step.name, step.state, step.seconds))


# LangChain adds the handler to every run in this context, even one with callbacks of its own.
step_log: ContextVar[StepLog | None] = ContextVar("step_log", default=None)
register_configure_hook(step_log, inheritable=True)


# Short, masked texts for a graph's values and errors. A large value costs no more than a small.


def excerpt(value: Any) -> str:
    try:
        masked = mask(_Sampler().sample(value), _MASKED_LENGTH)
        return mask_text(masked if isinstance(masked, str) else dump(masked), MAX_EXCERPT)
    except Exception:  # reading a value runs the user's code, and must not fail the step
        return f"<{type(value).__name__}>"


def traceback_of(error: BaseException) -> str:
    """Gives only the user's frames. A long traceback loses its middle."""
    report = user_traceback(error)
    text = "\n".join(mask_text(part.rstrip("\n"), _MASKED_LENGTH) for part in report.format())
    half = MAX_TRACEBACK // 2
    return text if len(text) <= MAX_TRACEBACK else f"{text[:half]}\n…\n{text[-half:]}"


class _Sampler:
    """Gives the start of a value as JSON. An opaque object may hold a secret, so shows its type."""

    def __init__(self) -> None:
        self._room = 3 * MAX_EXCERPT

    def sample(self, value: Any) -> Any:
        self._room -= 4
        match value:
            case str():
                self._room -= min(len(value), MAX_EXCERPT)
                return value
            case None | int() | float():
                return value
            case date() | Decimal() | Enum() | PurePath() | UUID():
                return self.sample(str(value))
            case BaseException():
                return self.sample(f"{type(value).__name__}: {value}")
            case BaseMessage():
                calls = [call["name"] for call in getattr(value, "tool_calls", ())]
                return self.sample({value.type: value.text} | ({"calls": calls} if calls else {}))
            case Mapping():
                items = takewhile(self._has_room, value.items())
                return {str(self.sample(key))[:MAX_EXCERPT]: self.sample(v) for key, v in items}
            case [_, *_, BaseMessage() | {"role": _}]:  # often the whole history, so show its end
                return [f"{len(value) - 1} more", self.sample(value[-1])]
            case list() | tuple() | set() | frozenset():
                return [self.sample(each) for each in takewhile(self._has_room, value)]
            case BaseModel():
                names = [name for name, field in type(value).model_fields.items() if field.repr]
            case Command(update=dict(update)):  # from a tool; its node shows the other keys
                return self.sample(update.get("messages"))
            # LangGraph's runtimes have a stream writer, and their context is never stored.
            case _ if is_dataclass(value) and not hasattr(value, "stream_writer"):
                names = [field.name for field in fields(value) if field.repr]
            case _:
                return f"<{type(value).__name__}>"
        return self.sample({name: v for name in names if (v := getattr(value, name)) is not None})

    def _has_room(self, _: Any) -> bool:
        return self._room > 0

"""Notes each node, model call and tool call of one attempt at a turn."""

import threading
import time
from collections import deque
from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp, GraphInterrupt

from ...engine.turn import TaskStopped
from ...tasks import StepKind, StepRecord, Steps, StepState, Usage
from ..compat import node_path
from .excerpts import MAX_EXCERPT, excerpt, traceback_of

KEPT = 100  # steps at the start of a turn, and as many at its end


class StepLog(BaseCallbackHandler):
    """Called on whichever thread a step runs.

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
        text = "" if output is None else excerpt(output)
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

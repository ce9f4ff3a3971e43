"""Reports the calls of a graph's models and tools, which SAM shows as the task's activity."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from ...auth.masking import mask, mask_text
from ...engine.channel import Event, ModelCall, ModelResult, ToolCall, ToolResult
from ...jsontext import dump, jsonable
from ..guards import StreamPolicy
from ..models.replies import text_of
from ..models.watch import model_name, reply_in, usage_of

MAX_SHOWN = 16_000  # characters of a prompt, an argument or a result
WITHHELD = "(withheld)"


class Activity(BaseCallbackHandler):
    """Called on whichever thread the model or tool runs.

    It shows only text that goes into or comes out of a model that the user may watch.
    """

    run_inline = True
    ignore_chain = True

    def __init__(
        self, emit: Callable[[Event], None], policy: StreamPolicy, said: str, show_tool_data: bool
    ) -> None:
        """`said` is the user's message."""
        self._emit, self._policy, self._said = emit, policy, said
        self._show_tool_data = show_tool_data
        self._on_loop = loop_caller()
        self._models: dict[UUID, tuple[str, bool, bool]] = {}  # name; shows text; shows arguments
        self._asked: list[Any] = []  # the tool calls whose arguments have been shown
        self._tools: dict[UUID, ToolCall] = {}
        self._unread: dict[str, ToolCall] = {}  # ended, but no model has their results yet
        self._silent: set[UUID] = set()
        self.silenced: set[str] = set()  # the replies of those calls

    def close(self) -> None:
        """Ends the steps of tools whose results reached no model."""
        for call_id in [*self._unread]:
            self._finish_tool(self._unread.pop(call_id, None), WITHHELD)

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **call: Any
    ) -> None:
        metadata, is_shown = call.get("metadata") or {}, self._policy.shows_call(call)
        model = model_name(serialized, call)
        shows_tools = is_shown and self._show_tool_data
        shows_arguments = shows_tools and not self._policy.guards_tools(metadata)
        self._models[run_id] = model, is_shown, shows_arguments
        if self._policy.silences(call):
            self._silent.add(run_id)
        for message in messages[0] if self._unread else ():
            if tool := self._unread.pop(getattr(message, "tool_call_id", ""), None):
                self._finish_tool(tool, message.content if shows_tools else WITHHELD)
        prompt = WITHHELD  # only the user's or a tool's is shown: others may quote held text
        for last in messages[0][-1:]:
            if shows_tools if last.type == "tool" else is_shown and last.text == self._said:
                prompt = mask_text(last.text, MAX_SHOWN)
        self._send(ModelCall(model, prompt))

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **call: Any) -> None:
        if run_id not in self._models or (message := reply_in(response)) is None:
            return
        model, is_shown, shows_arguments = self._models.pop(run_id)
        if run_id in self._silent:
            self.silenced.add(text_of(message))
        text = mask_text(text_of(message), MAX_SHOWN) if is_shown else ""
        self._asked += message.tool_calls if shows_arguments else ()
        calls = [self._call(c["id"] or "", c["name"], c["args"]) for c in message.tool_calls]
        self._send(ModelResult(model, text, calls, usage_of(message)))

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **call: Any) -> None:
        call_id, name = str(call.get("tool_call_id") or run_id), serialized.get("name") or "tool"
        self._tools[run_id] = self._call(call_id, name, call.get("inputs") or {})
        self._send(self._tools[run_id])

    def on_tool_end(self, output: Any, *, run_id: UUID, **call: Any) -> None:
        tool = self._tools.pop(run_id, None)
        if tool and isinstance(
            output, ToolMessage
        ):  # wait until a model reads it: a guard may change it
            self._finish_tool(self._unread.get(output.tool_call_id), WITHHELD)  # an earlier try
            self._unread[output.tool_call_id] = tool
        else:
            self._finish_tool(tool, "done" if isinstance(output, Command) else WITHHELD)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **call: Any) -> None:
        result = "paused" if isinstance(error, GraphBubbleUp) else {"error": type(error).__name__}
        self._finish_tool(self._tools.pop(run_id, None), result)

    def _finish_tool(self, tool: ToolCall | None, result: Any) -> None:
        if tool:
            self._send(ToolResult(tool.id, tool.name, _shortened(_masked(result))))

    def _call(self, call_id: str, name: str, args: dict[str, Any]) -> ToolCall:
        """With the arguments that a watched model gave, and none that the graph added."""
        asked = (each["args"] for each in reversed(self._asked) if each["name"] == name)
        shown = _masked(next((each for each in asked if each.items() <= args.items()), {}))
        return ToolCall(call_id, name, {key: _shortened(value) for key, value in shown.items()})

    def _send(self, event: Event) -> None:
        self._on_loop(self._emit, event)


def loop_caller() -> Callable[..., None]:
    """Gives a function that has the running event loop make a call: at once, if on its thread."""
    loop, thread = asyncio.get_running_loop(), threading.get_ident()

    def call(function: Callable[..., Any], *args: Any) -> None:
        if threading.get_ident() == thread:
            function(*args)
        else:
            loop.call_soon_threadsafe(function, *args)

    return call


def _masked(value: Any) -> Any:
    return mask(jsonable(value), MAX_SHOWN)


def _shortened(value: Any) -> Any:
    text = value if isinstance(value, str) else dump(value)
    return value if len(text) <= MAX_SHOWN else text[:MAX_SHOWN] + "…"

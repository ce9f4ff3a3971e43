"""Watches a graph's models and tools."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langgraph.constants import TAG_NOSTREAM
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from ..auth.masking import mask, mask_text
from ..engine.events import Event, ModelCall, ModelResult, ToolCall, ToolResult
from ..jsontext import dump, jsonable
from ..tasks import Usage

MAX_SHOWN = 16_000  # characters of a prompt, an argument or a result
WITHHELD = "(withheld)"


class Activity(BaseCallbackHandler):
    """Called on whichever thread the model or tool runs."""

    run_inline = True
    ignore_chain = True

    def __init__(self, emit: Callable[[Event], None], *, show_tool_data: bool) -> None:
        self._emit = emit
        self._show_tool_data = show_tool_data
        self._on_loop = loop_caller()
        self._models: dict[UUID, str] = {}
        self._tools: dict[UUID, ToolCall] = {}
        self._spent: list[tuple[str, Usage]] = []

    @property
    def usage(self) -> dict[str, Usage]:
        totals: dict[str, Usage] = {}
        for model, spent in self._spent:
            total = totals.get(model, Usage())
            totals[model] = Usage(
                total.input_tokens + spent.input_tokens,
                total.output_tokens + spent.output_tokens,
                total.cached_input_tokens + spent.cached_input_tokens,
            )
        return totals

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **call: Any
    ) -> None:
        model = (call.get("metadata") or {}).get("ls_model_name") or serialized.get("name")
        self._models[run_id] = str(model or "model")
        prompt = ""
        if messages[0]:
            last = messages[0][-1]
            hidden = isinstance(last, ToolMessage) and not self._show_tool_data
            prompt = WITHHELD if hidden else mask_text(last.text, MAX_SHOWN)
        self._send(ModelCall(self._models[run_id], prompt))

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **call: Any) -> None:
        model = self._models.pop(run_id, None)
        if model is None or not response.generations[0]:
            return
        message = getattr(response.generations[0][0], "message", None)
        if not isinstance(message, AIMessage):
            return
        usage = None
        if counted := message.usage_metadata:
            cached = counted.get("input_token_details", {}).get("cache_read") or 0
            usage = Usage(counted["input_tokens"], counted["output_tokens"], cached)
            self._spent.append((model, usage))
        text = "" if is_nostream(call) else mask_text(message.text, MAX_SHOWN)
        calls = [self._call(c["id"] or "", c["name"], c["args"]) for c in message.tool_calls]
        self._send(ModelResult(model, text, calls, usage))

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **call: Any) -> None:
        args = call.get("inputs")
        self._tools[run_id] = self._call(
            str(call.get("tool_call_id") or run_id),
            serialized.get("name") or "tool",
            args if isinstance(args, dict) else {"input": input_str},
        )
        self._send(self._tools[run_id])

    def on_tool_end(self, output: Any, *, run_id: UUID, **call: Any) -> None:
        if isinstance(output, Command):  # its update is the graph's own business
            output = "done"
        self._finish_tool(run_id, output.content if isinstance(output, ToolMessage) else output)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **call: Any) -> None:
        paused = isinstance(error, GraphBubbleUp)
        self._finish_tool(run_id, "paused" if paused else {"error": type(error).__name__})

    def _finish_tool(self, run_id: UUID, result: Any) -> None:
        if tool := self._tools.pop(run_id, None):
            shown = _shortened(_masked(result)) if self._show_tool_data else WITHHELD
            self._send(ToolResult(tool.id, tool.name, shown))

    def _call(self, call_id: str, name: str, args: dict[str, Any]) -> ToolCall:
        shown = _masked(args) if self._show_tool_data else {}
        return ToolCall(call_id, name, {key: _shortened(value) for key, value in shown.items()})

    def _send(self, event: Event) -> None:
        self._on_loop(self._emit, event)


def is_nostream(call: dict[str, Any]) -> bool:
    return not {TAG_NOSTREAM, "langsmith:nostream"}.isdisjoint(call.get("tags") or ())


def loop_caller() -> Callable[..., None]:
    """Gives a function that has the running event loop make a call: at once, if on its thread."""
    loop, thread = asyncio.get_running_loop(), threading.get_ident()

    def call(function: Callable[..., Any], *args: Any) -> None:
        if threading.get_ident() == thread:
            function(*args)
        else:
            loop.call_soon_threadsafe(function, *args)

    return call


def _without_iterators(value: Any) -> Any:
    """Showing one would use it up before the graph could."""
    if isinstance(value, dict):
        return {key: _without_iterators(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without_iterators(each) for each in value]
    return f"<{type(value).__name__}>" if isinstance(value, Iterator) else value


def _masked(value: Any) -> Any:
    return mask(jsonable(_without_iterators(value)), MAX_SHOWN)


def _shortened(value: Any) -> Any:
    text = value if isinstance(value, str) else dump(value)
    return value if len(text) <= MAX_SHOWN else text[:MAX_SHOWN] + "…"

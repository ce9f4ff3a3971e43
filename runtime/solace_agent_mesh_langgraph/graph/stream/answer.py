"""Passes on the text that the user may watch, and names the steps whose text is held."""

from collections.abc import Callable
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import LLMResult

from ...engine.channel import Status
from ..activity import loop_caller
from ..compat import node_path
from ..guards import StreamPolicy
from ..models.replies import Wording, text_of
from ..models.watch import model_name, reply_in
from .speech import Speech
from .text import TextStream


class AnswerStream(BaseCallbackHandler):
    """Callbacks come on any thread, and pass their work to the event loop."""

    run_inline = True
    ignore_chain = True

    def __init__(
        self,
        text: TextStream,
        policy: StreamPolicy,
        speech: Speech,
        added: Callable[[Any], list[BaseMessage]],
    ) -> None:
        """`added` gives the messages of a state that belong to this turn."""
        self._text, self._policy, self._added = text, policy, added
        self._speech, self._values = speech, None
        self._on_loop = loop_caller()
        self._live: dict[UUID, Wording] = {}  # the calls that stream
        self._tools: dict[str, str] = {}  # the latest tool of each run of a node
        self._from_models: set[str | None] = set()  # ids of messages
        self._from_nodes: set[str | None] = set()  # those that streaming nodes worded in this step
        self._step = ""
        self._has_own_status = False

    # From the graph's stream.

    def status(self, text: str) -> None:
        self._has_own_status = True
        self._text.emit(Status(text))

    def message(self, message: BaseMessage, metadata: dict[str, Any]) -> None:
        """Chunks that come from no model were pushed on purpose, as by a wrapped function."""
        if message.id in self._from_models or not self._policy.shows_node(metadata):
            return
        if isinstance(message, AIMessageChunk) and message.text:
            self._text.add(message.id, message.text)
        elif isinstance(message, AIMessage) and not message.tool_calls:
            self._from_nodes.add(message.id)

    def step_ended(self, values: Any) -> None:
        """A node's own message is shown once it is in the chat, and not under some other key."""
        self._values = values
        self._text.end_step()
        for message in self._added(values) if self._from_nodes else ():
            if message.id in self._from_nodes:
                self._text.say(text_of(message))
        self._from_nodes.clear()

    # From LangChain.

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **call: Any
    ) -> None:
        if self._policy.shows_call(call):
            self._live[run_id] = Wording(model_name(serialized, call), messages[0])
            self._on_loop(self._catch_up, node_path(call.get("metadata") or {}))
        else:
            self._on_loop(self._name_step, call.get("metadata") or {})

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **_: Any) -> None:
        if message := getattr(chunk, "message", None):
            self._from_models.add(message.id)
            if run_id in self._live and (text := self._live[run_id].add(message)):
                self._on_loop(self._text.add, run_id, text)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        message = reply_in(response) or AIMessage("", id="")
        self._from_models.add(message.id)
        if self._live.pop(run_id, None):
            self._on_loop(self._end, run_id, text_of(message))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._on_loop(self._text.break_off, run_id)

    def on_tool_start(self, serialized: Any, input_str: str, **call: Any) -> None:
        self._on_loop(self._tools.__setitem__, _task(call.get("metadata")), serialized.get("name"))

    # On the event loop.

    def _catch_up(self, path: tuple[str, ...]) -> None:
        """Shows the held messages that have to come before this node's text."""
        if self._speech.is_holding:
            for text in self._speech.said(self._added(self._values), before=path[0]):
                self._text.say(text)

    def _end(self, run_id: UUID, text: str) -> None:
        """Adds what has not streamed: the sources, or all from a model that gives no tokens."""
        self._text.complete(run_id)
        self._text.say(text)

    def _name_step(self, metadata: dict[str, Any]) -> None:
        tools = [name for task, name in self._tools.items() if _task(metadata).startswith(task)]
        path = node_path(metadata)
        # Every ready-made agent has a node of the same name, which tells nothing.
        names = tools[:1] or [name for name in path if name not in ("agent", "model")] or path
        if names and names[-1] != self._step and not self._has_own_status:
            self._step = names[-1]
            self._text.emit(Status(f"Running {self._step}…"))


def _task(metadata: dict[str, Any] | None) -> str:
    return str((metadata or {}).get("langgraph_checkpoint_ns", ""))

"""The text that the user watches.

`AnswerStream` picks it from the models and nodes, `Speech` knows which held messages are for the
user, and `TextStream` sends it. Only `TextStream.say` decides what has not been shown yet.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import LLMResult

from ...engine.channel import Delta, Event, Status
from ..compat import node_path
from ..guards import StreamPolicy
from ..messages import hands_back, messages_in
from ..models.replies import Wording, text_of
from ..models.watch import model_name, reply_in
from .activity import loop_caller

BATCH_SECONDS = 0.05
BROKEN_OFF = "…\n\n*That reply broke off. Here it is again.*"


class AnswerStream(BaseCallbackHandler):
    """Passes on the text that the user may watch, and names the steps whose text is held.

    Callbacks come on any thread, and pass their work to the event loop.
    """

    run_inline = True
    ignore_chain = True

    def __init__(
        self,
        text: "TextStream",
        policy: StreamPolicy,
        speech: "Speech",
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
        self._caught_up: set[str] = set()  # the nodes that have begun to speak in this step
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
        self._caught_up.clear()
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
        if self._speech.is_holding and path[0] not in self._caught_up:
            self._caught_up.add(path[0])
            for text in self._speech.said(self._added(self._values), before=path[0]):
                self._text.say(text)

    def _end(self, run_id: UUID, text: str) -> None:
        """Adds what has not streamed: the sources, or all from a model that gives no tokens."""
        self._text.complete(run_id)
        self._text.say(text)

    def _name_step(self, metadata: dict[str, Any]) -> None:
        around = accumulate(_task(metadata).split("|"), lambda outer, inner: f"{outer}|{inner}")
        tools = [self._tools[task] for task in ("", *around) if task in self._tools]
        path = node_path(metadata)
        # Skip "agent" and "model": every ready-made agent has such a node, so it tells nothing.
        names = tools[:1] or [name for name in path if name not in ("agent", "model")] or path
        if names and names[-1] != self._step and not self._has_own_status:
            self._step = names[-1]
            self._text.emit(Status(f"Running {self._step}…"))


def _task(metadata: dict[str, Any] | None) -> str:
    return str((metadata or {}).get("langgraph_checkpoint_ns", ""))


class Speech:
    """Sorts a turn's messages into those for the user, and drafts that a later node has replaced.

    A held message is a draft if the graph could have judged it, and has then spoken again.
    """

    def __init__(self, policy: StreamPolicy, silenced: Container[str]) -> None:
        """`silenced` has the replies of the calls that are tagged as not for the user."""
        self._policy, self._silenced = policy, silenced
        self._texts: set[str] = set()
        self._held: dict[str, str] = {}  # the held texts, each with its node
        self._judged: set[str] = set()
        self._step: list[tuple[str, Any]] = []
        self.is_holding = False

    def note(self, node: str, update: Any) -> None:
        """Takes what a node of the outermost graph has returned."""
        if not self._policy.is_harmless(node):
            self._step.append((node, update))

    def end_step(self) -> None:
        step, self._step = self._step, []
        for node in {node for node, _ in step} if self._held else ():
            if self._policy.source(node).may_judge_messages():
                self._judged.update(text for text, by in self._held.items() if by != node)
        drafts = {*self._judged}
        for node, update in step:
            if replies := [each for each in messages_in(update) if isinstance(each, AIMessage)]:
                self._texts -= drafts
                drafts = set()
                self._add(node, replies, has_other_keys=len(update) > 1)

    def said(self, added: list[BaseMessage], before: str | None = None) -> list[str]:
        """The texts for the user among the turn's messages. `before` is a node about to speak."""
        drafts = self._judged if before else set()
        if before and self._policy.source(before).may_judge_messages():
            drafts = drafts | self._held.keys()
        texts = (
            text_of(each) for each in added if isinstance(each, AIMessage) and not hands_back(each)
        )
        return [text for text in dict.fromkeys(texts) if text in self._texts and text not in drafts]

    def _add(self, node: str, replies: list[AIMessage], *, has_other_keys: bool) -> None:
        policy, is_held = self._policy, self._policy.holds(node)
        # A held subgraph returns its drafts too.
        for reply in replies[-1:] if is_held and policy.is_subgraph(node) else replies:
            if (text := text_of(reply)).strip() and text not in self._silenced:
                self._texts.add(text)
                self.is_holding |= is_held
                if is_held and not policy.source(node).words(text):
                    self._held[text] = node
                    # Another key or an edge may carry a verdict, unless the edge is to the tools.
                    if (has_other_keys or policy.routes(node)) and not reply.tool_calls:
                        self._judged.add(text)


@dataclass
class _Passage:
    """The text of one message."""

    pieces: list[str] = field(default_factory=list)
    sent: int = 0  # pieces
    complete: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class TextStream:
    """Joins passages from several sources into one line of text, one passage after another.

    The first piece goes out at once, and the rest in batches.
    """

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        # The first passage is live, and those of parallel models wait behind it.
        self._open: OrderedDict[Hashable, _Passage] = OrderedDict()
        self._shown: set[str] = set()
        self._batch: list[str] = []
        self._last = ""  # the latest passage that has gone out whole
        self._broken = ""  # what went out of a passage whose model then failed
        self._started = False
        self._timer: asyncio.TimerHandle | None = None

    def add(self, source: Hashable, text: str) -> None:
        self._open.setdefault(source, _Passage()).pieces.append(text)
        self._advance()

    def complete(self, source: Hashable) -> None:
        if passage := self._open.get(source):
            passage.complete = True
            self._shown.add(passage.text.strip())
            self._advance()

    def break_off(self, source: Hashable) -> None:
        """Notes what a failed call has shown. If a retry begins alike, the user never notices."""
        if (passage := self._open.pop(source, None)) and passage.sent:
            self._broken = passage.text
        self._advance()

    def say(self, text: str) -> None:
        """Shows what a whole message adds to the text that has been streamed."""
        said = text.strip()
        unfinished = (passage.text.strip() for passage in self._open.values())
        if not said or said in self._shown or said in unfinished:
            return
        self._shown.add(said)
        is_idle = not (self._open or self._broken)
        if is_idle and self._last and said.startswith(self._last):
            self._send(said.removeprefix(self._last))
            self._last = said
        elif not (is_idle and self._last.endswith((f"\n{said}", f">{said}"))):  # after its thoughts
            self._open[object()] = _Passage([text], complete=True)
            self._advance()

    def end_step(self) -> None:
        """Completes every passage, since no source writes between steps."""
        for source in list(self._open):
            self.complete(source)

    def emit(self, event: Event) -> None:
        """Sends another event after the text that came before it."""
        self.flush()
        self._emit(event)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._batch:
            self._emit(Delta("".join(self._batch)))
            self._batch.clear()

    def _advance(self) -> None:
        while self._open:
            source, passage = next(iter(self._open.items()))
            if passage.sent < len(passage.pieces):
                text = "".join(passage.pieces[passage.sent :])
                if not passage.sent:
                    if self._broken.startswith(text) and not passage.complete:
                        return
                    text = self._opening(text)
                self._send(text)
                passage.sent = len(passage.pieces)
            if not passage.complete:
                return
            del self._open[source]
            self._last = passage.text.strip()

    def _opening(self, text: str) -> str:
        """The start of a passage, fitted to what went before."""
        broken, self._broken = self._broken, ""
        if not broken:
            return f"\n\n{text}" if self._started else text
        return text.removeprefix(broken) if text.startswith(broken) else f"{BROKEN_OFF}\n\n{text}"

    def _send(self, text: str) -> None:
        if not text:
            return
        self._batch.append(text)
        if not self._started:
            self._started = True
            self.flush()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(BATCH_SECONDS, self.flush)

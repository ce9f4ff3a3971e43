"""Picks what the user sees out of one turn's model calls and messages."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import LLMResult

from ...compat import node_path
from ...engine.events import Status
from ...jsontext import json_or_text
from ..activity import is_nostream, loop_caller
from ..history import as_message, stored_messages, text_of, without_thoughts
from ..outputs import closing_length
from .policy import Site, StreamPolicy
from .text import TextStream
from .topology import Position

_NOT_PROSE = re.compile(r'\{|\[\s*[\[{"\]]|```(json|\s*[\[{])|<[a-z]', re.IGNORECASE)
_TOO_EARLY_TO_TELL = re.compile(r"(?is)(\[|<\w{0,8}|`{1,3}|```j(so?)?)?\s*|<think(ing)?>.*")
_MAX_ORDER = 8


@dataclass(eq=False)
class _Call:
    site: Site
    task: str  # the run of its node
    position: Position
    is_silenced: bool  # by a tag
    may_answer: bool  # false inside a tool, and for structured output
    is_live: bool = False
    opening: str | None = ""  # held until it shows what kind of text this is; then None
    text: str = ""  # once it has ended, unless it went on to call a tool


class AnswerStream(BaseCallbackHandler):
    """Callbacks come on any thread, and pass their work to the event loop."""

    run_inline = True
    ignore_chain = True

    def __init__(
        self,
        text: TextStream,
        policy: StreamPolicy,
        graph: Any,
        added: Callable[[Any], list[BaseMessage]],
    ) -> None:
        """`added` gives the messages of a state that belong to this turn."""
        self._text, self._policy, self._graph, self._added = text, policy, graph, added
        self._on_loop = loop_caller()
        self._running: dict[UUID, _Call] = {}
        self._ended: list[_Call] = []
        self._tools: dict[UUID, tuple[str, str]] = {}  # the task and name of each that is running
        self._orders: Counter[tuple[str, Site]] = Counter()
        self._model_messages: set[str | None] = set()
        self._values: Any = None
        self._step = ""
        self._has_own_status = False

    # From the graph's stream.

    def status(self, text: str) -> None:
        self._has_own_status = True
        self._text.emit(Status(text))

    def message(self, message: BaseMessage, metadata: dict[str, Any]) -> None:
        """Chunks that come from no model were pushed on purpose, as by a wrapped function."""
        if not isinstance(message, AIMessageChunk) or message.id in self._model_messages:
            return
        policy, path = self._policy, node_path(metadata)
        if (policy.is_auto or policy.shows_all or policy.nodes & {*path}) and message.text:
            self._text.add(message.id, message.text)

    def step_ended(self, values: Any) -> None:
        """A message that the graph worded by itself need not wait: it is not a model's draft."""
        self._values, has_shown = values, self._text.has_shown
        self._text.end_step()
        last = self._last_message()
        is_new = last and _is_speech(last) and not has_shown(text_of(last))
        if is_new and all(has_shown(call.text) for call in self._candidates()):
            self._catch_up()

    def finish(self, answer: str, *, is_paused: bool) -> None:
        """Shows what was said before the `answer`, and notes which calls the user was to see."""
        said = self._catch_up(answer)
        hits: dict[Site, bool] = {}
        for call in self._candidates():
            # A draft may pass at the first try. In a loop, only a question proves a turn.
            is_proven = call.position != Position.LOOPING or is_paused
            is_said = any(each.startswith(call.text) for each in (answer.lstrip(), *said))
            is_said = is_said or self._follows_a_message(call.text, answer)
            hits[call.site] = hits.get(call.site, True) and is_said and is_proven
        for site, was_answer in hits.items():
            self._policy.learn(site, was_answer=was_answer)

    # From LangChain.

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **call: Any
    ) -> None:
        self._on_loop(self._start, run_id, messages[0], call)

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **_: Any) -> None:
        if message := getattr(chunk, "message", None):
            self._model_messages.add(message.id)
            if text := message.text:
                self._on_loop(self._token, run_id, text)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        first = next((each for group in response.generations for each in group), None)
        message = getattr(first, "message", None) or AIMessage("")
        self._on_loop(self._end, run_id, text_of(message), _is_speech(message))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._on_loop(self._fail, run_id)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **call: Any) -> None:
        tool = _task(call), serialized.get("name") or "a tool"
        self._on_loop(self._tools.__setitem__, run_id, tool)

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        self._on_loop(self._tools.pop, run_id, None)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._on_loop(self._tools.pop, run_id, None)

    # On the event loop.

    def _start(self, run_id: UUID, prompt: list[BaseMessage], details: dict[str, Any]) -> None:
        policy, task = self._policy, _task(details)
        asked = {**(details.get("invocation_params") or {}), **(details.get("options") or {})}
        path = node_path(details.get("metadata") or {})
        site = Site(path, bool(asked.get("tools")), self._examines(prompt))
        self._orders[task, site] += 1
        site = site._replace(order=min(self._orders[task, site], _MAX_ORDER))
        tool = next((name for owner, name in self._tools.values() if task.startswith(owner)), None)
        is_structured = asked.get("ls_structured_output_format") or asked.get("response_format")
        place, is_silenced = policy.position(self._graph, site), is_nostream(details)
        call = _Call(site, task, place, is_silenced, not (tool or is_structured or is_silenced))
        if not policy.is_auto:
            is_named = policy.nodes & {*path} and (not tool or path[0] in policy.nodes)
            call.is_live = bool(policy.shows_all or is_named) and not is_silenced
            call.opening = None
        elif call.may_answer:
            call.is_live = policy.expects_answer(site, place, is_answered=self._is_answered())
        self._running[run_id] = call
        if not call.is_live:
            self._name_step(tool or _step_name(path))

    def _token(self, run_id: UUID, text: str) -> None:
        call = self._running.get(run_id)
        if not (call and call.is_live):
            return
        if call.opening is not None:
            call.opening += text
            text = without_thoughts(call.opening)
            if self._is_undecided(text.lstrip()):
                return
            if _NOT_PROSE.match(text.lstrip()):
                call.is_live = False
                self._name_step(_step_name(call.site.path))
                return
            call.opening = None
            if self._ended:
                self._catch_up()
        self._text.add(call, text)

    def _end(self, run_id: UUID, text: str, is_speech: bool) -> None:
        if call := self._running.pop(run_id, None):
            call.text = text.strip() if is_speech else ""
            self._ended.append(call)
            self._text.complete(call)
            if call.is_live and not self._policy.is_auto:  # a model that gives no tokens
                self._text.say(text)

    def _fail(self, run_id: UUID) -> None:
        """Its retry or fallback takes its place."""
        if call := self._running.pop(run_id, None):
            self._orders[call.task, call.site._replace(order=0)] -= 1
            self._text.break_off(call)

    def _is_undecided(self, opening: str) -> bool:
        """A supervisor's few closing words have to come after its worker's answer."""
        drafts = [call.text for call in self._ended if call.position == Position.LOOPING]
        may_be_closing = bool(drafts) and len(opening) <= closing_length(drafts[-1])
        return may_be_closing or bool(_TOO_EARLY_TO_TELL.fullmatch(opening))

    def _candidates(self) -> list[_Call]:
        """The calls so far whose text could be for the user."""
        return [call for call in self._ended if call.text and call.may_answer]

    def _follows_a_message(self, text: str, answer: str) -> bool:
        """Then it can stream in its turn. A later section of a report would be shown twice."""
        before, found, _ = answer.partition(f"\n\n{text}")
        return bool(found) and before in map(text_of, self._added(self._values))

    def _is_answered(self) -> bool:
        spoken = self._candidates()
        last = self._last_message() if spoken else None
        return any(self._text.has_shown(call.text) or _wrote(call, last) for call in spoken)

    def _examines(self, prompt: list[BaseMessage]) -> bool:
        """Whether it quotes the user, or adds to the chat, and does not simply go on from them."""
        if not prompt or prompt[-1].type == "tool":
            return False
        recent = map(as_message, reversed(stored_messages(self._values)))
        said = next((each.text.strip() for each in recent if each.type == "human"), "")
        is_reply = prompt[-1].type == "human" and prompt[-1].text.strip() == said
        return not is_reply and any(said in each.text for each in reversed(prompt))

    def _last_message(self) -> BaseMessage | None:
        stored = stored_messages(self._values) if self._policy.is_chat else []
        return as_message(stored[-1]) if stored else None

    def _catch_up(self, answer: str = "") -> list[str]:
        """Shows the conversation's new messages, and returns those that are for the user."""
        policy = self._policy
        if not policy.is_chat or not (policy.is_auto or policy.shows_all):
            return []
        said: list[str] = []
        for message in self._added(self._values):
            if message.type == "human":  # a critic's, so what came before it was a draft
                said.clear()
            elif _is_speech(message) and (policy.shows_all or not self._is_inner(message)):
                said.append(text_of(message).strip())
        for text in said:
            if text not in answer:
                self._text.say(text)
        return said

    def _is_inner(self, message: BaseMessage) -> bool:
        text = text_of(message)
        doubt = Position.INNER if len(text.split()) == 1 else Position.LOOPING  # a router's label
        return isinstance(json_or_text(text), dict | list) or any(
            _wrote(call, message) and (call.is_silenced or call.position >= doubt)
            for call in self._ended
        )

    def _name_step(self, name: str) -> None:
        if name and name != self._step and not self._has_own_status:
            self._step = name
            self._text.emit(Status(f"Running {name}…"))


def _task(details: dict[str, Any]) -> str:
    return str((details.get("metadata") or {}).get("langgraph_checkpoint_ns", ""))


def _step_name(path: tuple[str, ...]) -> str:
    """Every ready-made agent has a node of the same name, which tells nothing."""
    names = [name for name in path if name not in ("agent", "model")] or path
    return names[-1] if names else ""


def _is_speech(message: BaseMessage) -> bool:
    is_reply = isinstance(message, AIMessage) and not message.tool_calls
    return is_reply and bool(text_of(message).strip())


def _wrote(call: _Call, message: BaseMessage | None) -> bool:
    return (
        isinstance(message, AIMessage) and bool(call.text) and call.text == text_of(message).strip()
    )

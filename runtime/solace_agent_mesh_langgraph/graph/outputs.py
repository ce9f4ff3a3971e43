"""Turns what a graph produced into the content of a reply, and checks that it is an answer."""

import base64
import logging
import re
from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any
from zlib import crc32

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from ..agent.definition import Agent
from ..agent.importing import awaited
from ..auth.masking import mask_text
from ..engine.current import running_task
from ..engine.turn import active_turn
from ..jsontext import encode, json_block, jsonable
from ..protocol.media_types import type_of
from ..settings.serving import EngineSettings
from ..tasks import Content, File, Outcome
from . import keys, shape
from .guards import leaves_notes
from .messages import files_in, hands_back, has_messages, stored_messages, user_message
from .models.replies import (
    ending_of,
    failure_of,
    says_nothing,
    text_of,
    with_notes,
    without_thoughts,
)
from .models.watch import ModelWatch
from .stream.activity import MAX_SHOWN

log = logging.getLogger(__name__)

NO_ANSWER = "The agent finished without an answer."
# A key with such a name is added to the model's reply, if its text is the longer.
BESIDE_A_REPLY = re.compile(r"answer|generation|report|final_\w+")
_MAX_CLOSING_LENGTH = 120  # characters of a supervisor's reply that only closes the turn
# A Deep Agent moves what is too large for its prompt into these.
_OWN_FOLDERS = {"blobs", "conversation_history", "large_tool_results"}


async def answer(
    agent: Agent,
    values: Any,
    added: list[BaseMessage],
    results: "Results",
    settings: EngineSettings,
) -> Content:
    """The answer of a run that has ended with these `values`, and has `added` these messages."""
    if agent.output_mapper:
        return _from_value(await awaited(agent.output_mapper(values)))
    if not (has_messages(values) or (results.keys and isinstance(values, Mapping | None))):
        return _from_value(values)
    state = values if isinstance(values, Mapping) else {}
    reply = _from_messages(added, shape.direct_tools(agent.graph))
    text, data = _with_results(agent, "" if agent.output_key else reply.text, results.values(state))
    files = [*reply.files, *results.files(state)]
    if (structured := state.get("structured_response")) is not None and not agent.output_key:
        described = _from_value(structured)
        return Content(text or described.text, described.data, files)
    if not (text or files or agent.output_key):
        text = _last_words(agent, added, settings.show_tool_data)
    if not (text or agent.takes_messages):
        log.warning("The graph wrote no answer to %s. See AGENT_OUTPUT_KEY.", results.keys)
    if not agent.takes_messages and _gets_whole_output(agent):
        output = {key: value for key, value in state.items() if key != "messages"}
        data = [jsonable(output)] if output else []
    return _or_placeholder(Content(text, data, files))


def question(
    ask: Callable[[str], Outcome], values: Any, added: list[BaseMessage], results: "Results"
) -> Outcome:
    """A draft that is up for approval goes out with the question, as its preface."""
    draft = _from_messages(added)
    outcome = ask(draft.text)
    files = [*draft.files, *results.files(values)]
    return replace(outcome, content=replace(outcome.content, files=files))


def _gets_whole_output(agent: Agent) -> bool:
    """Whether all output keys go out as data: if they are declared, or a workflow calls."""
    is_declared = shape.is_functional(agent.graph) or shape.has_output_schema(agent.graph)
    return is_declared or "node" in active_turn.get().request.route


def _with_results(agent: Agent, said: str, fresh: dict[str, Any]) -> tuple[str, list[Any]]:
    """The text and the data that the task's results make of the model's reply, if there is one."""
    texts = _texts(fresh)
    if keys.answer_keys(agent):
        others = (k for k, v in fresh.items() if not (isinstance(v, str) or has_messages(v)))
        if (key := next(iter(texts or others), None)) is None:
            return said, []
        if not said:
            return texts.get(key) or _from_value(fresh[key]).text, [jsonable({key: fresh[key]})]
        # The key may be only a step on the way to the reply, unless it is the longer of the two.
        follows = BESIDE_A_REPLY.fullmatch(key) and len(texts.get(key, "")) > len(said)
        return f"{said}\n\n{texts[key]}" if follows else said, []
    if not fresh:
        return said, []
    if not said:
        return _as_text(fresh), [jsonable(fresh)]
    for key, text in texts.items():
        if text.strip() not in said:
            is_plain = keys.named([key], [key]) or "\n" in text
            said += f"\n\n{text}" if is_plain else f"\n\n**{key}:** {text}"
    return said, [jsonable(fresh)]


def _last_words(agent: Agent, added: list[BaseMessage], show_tool_data: bool) -> str:
    """For a turn in which no model spoke. A message with no name may be a note for the model."""
    if added and (last := added[-1]).type == "human":  # as a bare string is, or a worker's report
        is_users = last.text == user_message(running_task.get(), "").text
        return "" if is_users or (not last.name and leaves_notes(agent.graph)) else text_of(last)
    for message in reversed(added) if show_tool_data else ():
        if isinstance(message, ToolMessage):
            is_result = message.name and message.status == "success"
            return mask_text(message.text, MAX_SHOWN) if is_result else ""
        for call in getattr(message, "tool_calls", ()):  # a tool that is only a form to fill in
            if keys.named(call["args"], call["args"]):
                return _from_value(call["args"]).text
    return ""


def _from_value(value: Any) -> Content:
    """Data also goes out as text, since people and calling models read nothing else."""
    if isinstance(value, AIMessage):
        return _or_placeholder(_from_messages([value]))
    if value is None or isinstance(value, str):
        return Content(NO_ANSWER if value in (None, "") else str(value))
    data = jsonable(value)
    match data:
        case {"role": "assistant" | "ai", "content": str(said)} if said.strip():
            return Content(without_thoughts(said), [data])
    return Content(_as_text(data) if isinstance(data, dict) else json_block(data), [data])


def _texts(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: text for key, value in values.items() if (text := _text_of(value)).strip()}


def _as_text(values: Mapping[str, Any]) -> str:
    """JSON, after the one text that stands out, if there is such a text."""
    texts = _texts(values)
    main = keys.named(texts, texts)[:1] or [
        k for k in texts if len(values) == 1 or "\n" in texts[k]
    ]
    if len(main) != 1:
        return json_block(jsonable(values))
    rest = {key: value for key, value in values.items() if key != main[0]}
    return texts[main[0]] + (f"\n\n{json_block(jsonable(rest))}" if rest else "")


def _text_of(value: Any) -> str:
    if isinstance(value, list) and has_messages(value):  # a chat under a name of its own
        value = value[-1]
    text = value.text if isinstance(value, AIMessage) else value
    return without_thoughts(str(text)) if isinstance(text, str) else ""


def _or_placeholder(content: Content) -> Content:
    names = ", ".join(file.name for file in content.files)
    return replace(content, text=content.text or names or NO_ANSWER)


def _from_messages(added: list[BaseMessage], direct_tools: Container[str | None] = ()) -> Content:
    """The text of this turn's last model message, and the files of all of them.

    A `return_direct` tool speaks for the model.
    """
    answers = [
        each
        for each in added
        if isinstance(each, AIMessage) or (each.type == "tool" and each.name in direct_tools)
    ]
    files = [file for message in answers for file in files_in(message)]
    texts = [each for each in answers if text_of(each).strip() or hands_back(each)]
    if len(texts) > 2 and hands_back(texts[-2]) and not hands_back(texts[-1]):
        worker, _, supervisor = map(text_of, texts[-3:])
        if len(supervisor) <= _closing_length(worker):
            return Content(f"{worker}\n\n{supervisor}", [], files)
    return Content(next((text_of(m) for m in texts[::-1] if not hands_back(m)), ""), [], files)


def _closing_length(answer: str) -> int:
    """A supervisor's reply up to this long cannot have retold its worker's `answer`."""
    return min(_MAX_CLOSING_LENGTH, len(answer) // 2)


# An answer is held against the way in which the models ended.


def checked(answer: Content, added: list[BaseMessage], watch: ModelWatch) -> Content:
    """Marks an answer that broke off. Raises `ModelFailure` for one that is only a preamble."""
    watch.check_limits()
    # The turn's messages include those of an attempt that died.
    replies = [each for each in added if isinstance(each, AIMessage)]
    last = watch.last_reply or next((each for each in replies[-1:] if each.response_metadata), None)
    ending = last and ending_of(last)
    if last and ending and says_nothing(last) and _was_the_answer(last, added, answer):
        raise failure_of(last, "")
    if last and ending and not (answer.data or answer.files):
        preambles = [text_of(each) for each in (*replies, last) if _leads_on(each)]
        results = (each.text for each in added if each.type == "tool")
        if answer.text in (NO_ANSWER, *preambles, *results):
            said = answer.text if answer.text in preambles else ""
            raise failure_of(last, said)
    # With no messages, the last reply has gone into the answer in some form, such as parsed JSON.
    parsed = last if not added and answer.data else None
    return replace(answer, text=with_notes(answer.text, (*replies, *watch.broken), parsed))


def _was_the_answer(reply: AIMessage, added: list[BaseMessage], answer: Content) -> bool:
    """Whether a reply with no text was meant as the answer. A supervisor's often is not."""
    if not added:
        return not answer.files
    is_blocked = ending_of(reply) != "empty" and not _leads_on(reply)
    return is_blocked and added[-1].type == "ai" and added[-1].id == reply.id


def _leads_on(reply: AIMessage) -> bool:
    """Whether the model meant to go on after it."""
    return bool(reply.tool_calls or reply.invalid_tool_calls) or ending_of(reply) in (
        "malformed",
        "paused",
    )


class Results:
    """Tells the results that a task has left in the state from those of earlier tasks.

    `stale` has a digest of each value and file that was there before. Checkpoints carry it.
    """

    def __init__(self, agent: Agent, stale: Mapping[str, int] | None) -> None:
        graph = agent.graph
        self.stale = dict(stale or {})
        self.keys = keys.result_keys(agent)
        self._has_files = "files" in graph.channels
        self.is_needed = bool(self.keys) or self._has_files
        # Early Deep Agents keep bare text there, which in another graph could mean anything.
        self._takes_text_files = "todos" in graph.channels
        self._is_new_task = stale is None
        self._start: Mapping[str, Any] = {}

    def start(self, values: Any, given: Any, *, is_new_turn: bool) -> None:
        """Notes the state and the input as stale: files for each turn, values once for the task."""
        states = [each for each in (values, given) if isinstance(each, Mapping)]
        self._start = {key: value for each in states for key, value in each.items()}
        if self._is_new_task:
            self.stale |= {key: _digest(value) for key, value in self._values(self._start).items()}
        for state in states if is_new_turn else ():
            self.stale |= {f"/{path}": _digest(file) for path, file in self._files(state).items()}

    def note(self, written: Mapping[str, Any]) -> None:
        """Takes a node's update. A value worked out again is new; a value handed back is not."""
        if not self.stale:
            return
        # A subgraph, or a node that returns its whole state, hands back the conversation too.
        had = stored_messages(self._start)
        is_whole = bool(had) and had[0] in stored_messages(written)
        for key, value in written.items():
            is_other = value is not self._start.get(key)
            if not isinstance(value, str):  # text alone is neither copied nor shared on the way
                is_other = not is_whole and (is_other or isinstance(value, int))
            if is_other:
                self.stale.pop(key, None)

    def values(self, state: Any) -> dict[str, Any]:
        found = self._values(state).items()
        return {k: v for k, v in found if k not in self.stale or self.stale[k] != _digest(v)}

    def files(self, state: Any) -> list[File]:
        found = self._files(state)
        paths = [path for path in found if self.stale.get(f"/{path}") != _digest(found[path])]
        names = Counter(PurePosixPath(path).name for path in found)
        return [_file(path, found[path], names) for path in paths]

    def _values(self, state: Any) -> dict[str, Any]:
        values = state if isinstance(state, Mapping) else {}
        return {key: values[key] for key in self.keys if values.get(key) is not None}

    def _files(self, state: Any) -> dict[str, Mapping[str, Any]]:
        stored = state.get("files") if self._has_files and isinstance(state, Mapping) else None
        found = {}
        for path, file in stored.items() if isinstance(stored, Mapping) else ():
            entry = {"content": file} if self._takes_text_files and isinstance(file, str) else file
            is_file = isinstance(entry, Mapping) and isinstance(entry.get("content"), str | list)
            if is_file and not _OWN_FOLDERS.intersection(PurePosixPath(str(path)).parent.parts):
                found[str(path)] = entry
        return found


def _digest(value: Any) -> int:
    return crc32(
        value.encode(errors="replace") if isinstance(value, str) else encode(jsonable(value))
    )


def _file(path: str, stored: Mapping[str, Any], names: Counter[str]) -> File:
    name = PurePosixPath(path).name
    name = name if names[name] == 1 else path.strip("/").replace("/", "_")
    text = stored["content"] if isinstance(stored["content"], str) else "\n".join(stored["content"])
    is_binary = stored.get("encoding") == "base64"
    mime_type = type_of(name, File.mime_type if is_binary else "text/plain")
    content = base64.b64decode(text) if is_binary else text.encode(errors="replace")
    return File(name, mime_type, content)

"""Hands each answer to its `interrupt()`, and the answer's files to the graph's history.

LangGraph runs a paused node again from its start, and gives the answer to whichever `interrupt()`
then stands in the old one's place. So each call is first held against what the user was asked.
"""

import logging
import re
import time
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.channels import LastValue

from ...agent.definition import Graph
from ...jsontext import dump, jsonable
from ...tasks import Outcome, Pause, Question
from .. import shape
from ..compat import EndingStep, InterruptCall
from ..messages import as_declared, messages_in, open_tool_calls, stored_messages
from .kinds import UNCLEAR, InboxRequest, OpenQuestion
from .questions import approves, ask, kinds
from .reading import Reading, reading_in

log = logging.getLogger(__name__)

_CHANGED = "The agent now asks something else, so your answer was not used."
# What a node may make anew on each run: a time of day, a Unix time, or a random id.
_MINTED = re.compile(
    r"((?<!\d)\d\d:\d\d:\d\d(?:\.\d+)?|\b1\d{9}(?:\d{3}|\.\d+)?\b"
    r"|(?<![0-9a-f])(?=\d*[a-f-])[0-9a-f]{8,}(?:-[0-9a-f]{4,})*)",
    re.IGNORECASE,
)


class Handover:
    """Takes every `interrupt()` call of one run of a graph, on the thread of the calling node."""

    def __init__(
        self, graph: Graph, asked: Outcome | None, due: Collection[str], *, is_new_code: bool
    ) -> None:
        """`due` has the ids of the questions in `asked` that this run brings an answer to."""
        self._graph, self._pause = graph, asked.pause if asked else Pause()
        self._due = {q.id: q.value for q in (asked.questions if asked else ()) if q.id in due}
        self._is_repeat = self._pause.get("is_repeat", False)
        self._is_new_code = is_new_code and not self._is_repeat
        self._readings: dict[str, Reading] = {}
        self._approved: dict[str, Any] = {}
        self._has_changed = False
        self.askers: list[str] = []  # the namespaces of the nodes that have taken an answer

    def __call__(self, call: InterruptCall) -> Any:
        question = Question(call.id, jsonable(call.value), call.schema)
        reading = reading_in(call.frame, partial(shape.type_of_key, self._graph))
        self._readings[call.id] = reading
        if not call.is_answered:
            call.pause()
        answer = call.answer if call.schema else _fitted(question, reading, call.answer)
        is_yes = approves(question, answer, is_gate=reading.is_gate)
        if answer is UNCLEAR or not self._is_for(question, call, is_yes=is_yes):
            call.pause()
        if is_yes:
            self._approved[call.key] = question.value
        self.askers.append(call.namespace)
        return call.give(answer)

    @property
    def has_reached_all(self) -> bool:
        """Whether each question that has an answer was asked again."""
        return self._due.keys() <= self._readings.keys()

    def ask(self, pending: list[Question], preface: str = "") -> Outcome:
        """The outcome of a run that has paused, with what was learnt about its questions."""
        questions = [replace(q, schema=q.schema or self._schema(q)) for q in pending]
        outcome = ask(questions, _CHANGED if self._has_changed else "", preface)
        gates = [key for key, reading in self._readings.items() if reading.is_gate]
        pause = Pause(gates=gates, approved=self._approved, is_repeat=self._has_changed)
        return replace(outcome, pause=pause)

    def _schema(self, question: Question) -> dict[str, Any]:
        is_open = isinstance(kinds([question])[0], OpenQuestion)
        reading = self._readings.get(question.id)
        return reading.schema if reading and is_open else {}

    def _is_for(self, question: Question, call: InterruptCall, *, is_yes: bool) -> bool:
        """Whether the answer was given to what the node asks now.

        The wording has to match only for a yes, or after the code has changed. Otherwise a
        question that a model words anew on each run could never be answered.
        """
        if call.is_last_answer and call.id in self._due:
            asked = self._due[call.id] if is_yes or self._is_new_code else question.value
        else:  # an earlier turn's answer, which LangGraph replays
            asked = self._pause.get("approved", {}).get(call.key, question.value)
        if _is_same(asked, question.value, is_repeat=self._is_repeat):
            return True
        self._has_changed = True
        if self._is_repeat:
            log.warning(
                "A node asks something else each time it runs, so it cannot be approved. Move "
                "what changes, such as a model call, to an earlier node or into a @task."
            )
        return False


def _fitted(question: Question, reading: Reading, answer: Any) -> Any:
    """The answer in the form in which the node's code reads it."""
    match kinds([question]), answer:
        case [OpenQuestion()], _:
            return reading.fit(answer)
        # Agent Inbox always sends a list, but a node that asks one thing may not expect that.
        case [InboxRequest()], [response] if reading.keys:
            return response
    return answer


def _is_same(asked: Any, asking: Any, *, is_repeat: bool) -> bool:
    """Ignores the current time. In a question that has changed before, it ignores ids too."""
    if asked == asking:
        return True
    old, new = (_MINTED.split(dump(value)) for value in (asked, asking))
    changed = (now for before, now in zip(old[1::2], new[1::2], strict=True) if before != now)
    return old[::2] == new[::2] and (is_repeat or all(map(_is_now, changed)))


def _is_now(stamp: str) -> bool:
    now = time.time()
    if stamp[:10].isdigit():
        return abs(int(stamp[:10]) - now) < 60
    clocks = (zone(now - ago) for zone in (time.localtime, time.gmtime) for ago in (0, 60))
    return stamp.startswith(tuple(time.strftime("%H:%M:", clock) for clock in clocks))


class AnswerFiles:
    """Adds the files of an answer to a graph's history, at the first step at which they fit.

    The files stay out of what `interrupt()` returns: a node could take a word in a file for a yes,
    and not every provider takes a file in a tool's result.
    """

    def __init__(
        self,
        graph: Graph,
        messages: list[BaseMessage],
        askers: Collection[str],
        *,
        is_consent: bool,
    ) -> None:
        """`askers` fills with the namespaces of the nodes that have taken an answer."""
        self._messages = list(zip(messages, as_declared(graph, messages), strict=True))
        self._askers, self._is_consent = askers, is_consent
        self._served: set[str] = set()  # the namespaces of the graphs that have the messages

    def __call__(self, step: EndingStep) -> None:
        place, channel = step.namespace, step.channels.get("messages")
        has_asked = not place or any(each.startswith(f"{place}|") for each in self._askers)
        if channel is None or not has_asked or place in self._served:
            return
        before = stored_messages({"messages": channel.get() if channel.is_available() else []})
        written = [m for each in step.written("messages") for m in _listed(each)]
        overwrites = isinstance(channel, LastValue)
        after = (written or before) if overwrites else before + written
        history = messages_in({"messages": after})
        # After a yes or a no, wait for a step that writes a message. Until then, a node may expect
        # the last message to be the draft that the user has judged.
        if open_tool_calls(history) or (self._is_consent and not written):
            return
        self._served.add(place)
        ids = {message.id for message in history}
        new = [held for each, held in self._messages if each.id not in ids and held not in after]
        if new and overwrites:
            step.overwrite("messages", after + new)
        elif new:
            # What the step wrote stays last, but nothing may come between a call and its result.
            has_open_calls = bool(open_tool_calls(history[: len(before)]))
            step.write("messages", new, first=not has_open_calls)


def _listed(write: Any) -> list[Any]:
    """A pair such as ("user", "hello") is one message."""
    return write if isinstance(write, list) else [write]

"""Hands each answer to its `interrupt()`, if that still asks what the user was asked.

LangGraph runs a paused node again from its start, and gives the answer to whichever `interrupt()`
then stands in the old one's place.
"""

import logging
import re
import time
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from ...jsontext import dump, jsonable
from ...tasks import Outcome, Pause, Question
from .. import shape
from ..compat import InterruptCall
from .kinds import UNCLEAR, InboxRequest, OpenQuestion
from .questions import approves, ask, kinds
from .reading import Reading, reading_in

log = logging.getLogger(__name__)

CHANGED = "The agent now asks something else, so your answer was not used."
# What a node may make anew on each run: a time of day, a Unix time, or a random id.
_MINTED = re.compile(
    r"((?<!\d)\d\d:\d\d:\d\d(?:\.\d+)?|\b1\d{9}(?:\d{3}|\.\d+)?\b"
    r"|(?<![0-9a-f])(?=\d*[a-f-])[0-9a-f]{8,}(?:-[0-9a-f]{4,})*)",
    re.IGNORECASE,
)


class Handover:
    """For one run of a graph. Its calls come on the threads of the nodes."""

    def __init__(
        self, graph: Any, asked: Outcome | None, due: Collection[str], *, is_new_code: bool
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
        outcome = ask(questions, CHANGED if self._has_changed else "", preface)
        gates = [key for key, reading in self._readings.items() if reading.is_gate]
        pause = Pause(gates=gates, approved=self._approved, is_repeat=self._has_changed)
        return replace(outcome, pause=pause)

    def _schema(self, question: Question) -> dict[str, Any]:
        is_open = isinstance(kinds([question])[0], OpenQuestion)
        reading = self._readings.get(question.id)
        return reading.schema if reading and is_open else {}

    def _is_for(self, question: Question, call: InterruptCall, *, is_yes: bool) -> bool:
        """Only a yes minds a new wording from the same code, such as a model gives each time."""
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
    match kinds([question]), answer:
        case [OpenQuestion()], _:
            return reading.fit(answer)
        # Agent Inbox always sends a list, but a node that asks one thing may not expect that.
        case [InboxRequest()], [response] if reading.keys:
            return response
    return answer


def _is_same(asked: Any, asking: Any, *, is_repeat: bool) -> bool:
    """The current time may differ. So may an id, once it has been seen to differ on each run."""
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

"""Puts a paused graph's interrupts to the user, and sorts the reply out among them."""

import re
from collections.abc import Sequence
from typing import Any

from ...jsontext import json_or_text
from ...tasks import Content, Outcome, Question
from .breakpoints import BREAKPOINT
from .kinds import UNCLEAR, Breakpoint, InboxRequest, QuestionKind, ToolApproval, kinds_of


def kinds(questions: Sequence[Question]) -> list[QuestionKind]:
    return [each for question in questions for each in _kinds(question)]


def ask(questions: list[Question], preface: str = "") -> Outcome:
    numbered = [(q.id, each) for q in questions for each in _kinds(q)]
    if len(numbered) == 1:
        paragraphs = [numbered[0][1].text, numbered[0][1].hint]
    else:
        paragraphs = [
            paragraph
            for number, (question_id, each) in enumerate(numbered, 1)
            for paragraph in (f"**{number}.** (id `{question_id}`)", each.text, each.hint)
        ]
        paragraphs.append('Answer each on a line of its own, as "1: ...", or all as "all: ...".')
    text = "\n\n".join(filter(None, (preface, *paragraphs)))
    return Outcome("input-required", Content(text), questions)


def read_answers(questions: list[Question], reply: Content) -> dict[str, Any]:
    """The resume value of each interrupt that the reply answers clearly."""
    text = reply.text or ", ".join(file.name for file in reply.files)
    given = _by_question(questions, reply.data[0] if reply.data else text)
    answers = {q.id: _resume_value(q, given[q.id]) for q in questions if q.id in given}
    return {key: answer for key, answer in answers.items() if answer is not UNCLEAR}


def _by_question(questions: list[Question], reply: Any) -> dict[str, list[Any]]:
    """One raw answer for each thing asked by each question that the reply addresses."""
    counts = {question.id: len(_kinds(question)) for question in questions}
    keyed = json_or_text(reply) if isinstance(reply, str) else reply
    if isinstance(keyed, dict) and keyed and keyed.keys() <= counts.keys():
        return {key: [answer] * counts[key] for key, answer in keyed.items()}
    if sum(counts.values()) > 1 and (lines := _labelled(keyed, counts)):
        numbers = iter(range(1, sum(counts.values()) + 1))
        return {
            key: [lines.get(str(next(numbers)), lines.get(key, lines.get("all"))) for _ in range(n)]
            for key, n in counts.items()
        }
    # A bare answer must never settle two different questions.
    return {key: [reply] * n for key, n in counts.items()} if len(counts) == 1 else {}


def _labelled(reply: Any, counts: dict[str, int]) -> dict[str, Any]:
    """Answers by their label: a number, an interrupt's id, or "all"."""
    labels = {"all", *counts, *map(str, range(1, sum(counts.values()) + 1))}
    if isinstance(reply, dict):
        return reply if reply.keys() <= labels else {}
    if not isinstance(reply, str):
        return {}
    if both := re.fullmatch(r"(?i)(yes|no|approve|reject)( to)? (all|both)[.!]?", reply.strip()):
        return {"all": both[1]}
    label = "|".join(map(re.escape, labels))
    _, *pieces = re.split(rf"(?im)(?:^|[,;] )[ \t]*({label})[:.)](?!\d)", reply)
    return {key.lower(): text.strip() for key, text in zip(pieces[::2], pieces[1::2], strict=True)}


def _resume_value(question: Question, answers: list[Any]) -> Any:
    asked = _kinds(question)
    batched = isinstance(asked[0], ToolApproval) and "action_requests" in question.value
    is_inbox = isinstance(asked[0], InboxRequest)
    whole = json_or_text(answers[0]) if isinstance(answers[0], str) else answers[0]
    if batched and isinstance(whole, dict) and isinstance(whole.get("decisions"), list):
        answers = whole["decisions"]
    elif is_inbox and isinstance(whole, list):
        answers = whole
    if len(answers) != len(asked):
        return UNCLEAR
    values = [each.read(answer) for each, answer in zip(asked, answers, strict=True)]
    if any(value is UNCLEAR for value in values):
        return UNCLEAR
    return {"decisions": values} if batched else values if is_inbox else values[0]


def other_reading(question: Question, answer: Any) -> Any:
    """What to try if the node could not use the `answer`. With nothing, the answer itself."""
    if isinstance(_kinds(question)[0], InboxRequest):
        # Agent Inbox always sends a list, but a node that asks one thing may not expect that.
        return answer[0] if isinstance(answer, list) and len(answer) == 1 else answer
    value = json_or_text(answer) if isinstance(answer, str) else answer
    return value if isinstance(value, dict | list | int | float) else answer


def _kinds(question: Question) -> list[QuestionKind]:
    if question.id == BREAKPOINT:
        return [Breakpoint(question.value)]
    return kinds_of(question.value, question.schema)

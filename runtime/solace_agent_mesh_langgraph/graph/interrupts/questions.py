"""Words a paused graph's questions, sorts the reply out among them, and tells what approves."""

import re
from collections.abc import Sequence
from dataclasses import replace
from decimal import InvalidOperation
from typing import Any

from pydantic import ValidationError

from ...jsontext import json_or_text
from ...tasks import Content, Outcome, Pause, Question
from ..inputs import explain
from .consent import begins_with_no, begins_with_yes, consent, is_bare_no
from .kinds import UNCLEAR, Breakpoint, Elicitation, InboxRequest, OpenQuestion, ToolApproval
from .pending import BREAKPOINT

ONLY_FILES = "(See the attached file.)"  # the answer, if the user has written nothing
QuestionKind = OpenQuestion | ToolApproval | InboxRequest | Breakpoint | Elicitation
_ACTING = ("approve", "accept", "edit")  # the decisions on which a tool runs
# What code raises on a value of the wrong form.
_MISFITS = (TypeError, AttributeError, LookupError, AssertionError, ValueError, InvalidOperation)


def kinds(questions: Sequence[Question]) -> list[QuestionKind]:
    return [each for question in questions for each in _kinds(question)]


def _kinds(question: Question) -> list[QuestionKind]:
    """What one interrupt asks: one thing, or one for each action in a list."""
    value, schema = question.value, question.schema
    if question.id == BREAKPOINT:
        return [Breakpoint(value)]
    requests = value if isinstance(value, list) else [value]
    if requests and all(map(_is_inbox_request, requests)):
        return [InboxRequest(each) for each in requests]
    match value:
        case {"action_requests": [_, *_] as actions, "review_configs": [*configs]} if all(
            isinstance(each, dict) for each in (*actions, *configs)
        ):
            allowed = {c.get("action_name"): c.get("allowed_decisions", []) for c in configs}
            return [ToolApproval(a, allowed.get(a.get("name"), [])) for a in actions]
        case {"type": "mcp_elicitation", "requests": [{"key": _}, *_] as requests}:
            return [Elicitation(str(value.get("tool_name")), each) for each in requests]
        case {"type": "tool_approval", "name": _, "args": _} if schema:
            kinds = [schema, *schema.get("$defs", {}).values()]
            types = [kind.get("properties", {}).get("type", {}).get("const") for kind in kinds]
            return [ToolApproval(value, [each for each in types if each])]
    return [OpenQuestion(value, schema)]


def _is_inbox_request(value: Any) -> bool:
    match value:
        case {"action_request": {"action": str()}, "config": dict()}:
            return True
    return False


# Asking


def ask(questions: list[Question], *prefaces: str) -> Outcome:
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
    text = "\n\n".join(filter(None, (*prefaces, *paragraphs)))
    return Outcome("input-required", Content(text), questions)


def ask_again(asked: Outcome, preface: str) -> Outcome:
    return replace(ask(asked.questions, preface), pause=asked.pause | Pause(notice=preface))


# Reading the reply


def has_only_files(reply: Content) -> bool:
    return bool(reply.files) and not (reply.text.strip() or reply.data)


def read_answers(questions: list[Question], reply: Content) -> dict[str, Any]:
    """The resume value of each interrupt that the reply answers clearly."""
    text = ONLY_FILES if has_only_files(reply) else reply.text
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
    """What `interrupt()` is to return. A reply may also give that whole value as JSON."""
    asked = _kinds(question)
    batched = isinstance(asked[0], ToolApproval) and "action_requests" in question.value
    is_inbox = isinstance(asked[0], InboxRequest)
    keys = [each.request["key"] for each in asked if isinstance(each, Elicitation)]
    whole = json_or_text(answers[0]) if isinstance(answers[0], str) else answers[0]
    if batched and isinstance(whole, dict) and isinstance(whole.get("decisions"), list):
        answers = whole["decisions"]
    elif is_inbox and isinstance(whole, list):
        answers = whole
    elif keys and isinstance(whole, dict) and isinstance(whole.get("responses"), dict):
        answers = [whole["responses"].get(key) for key in keys]
    if len(answers) != len(asked):
        return UNCLEAR
    values = [each.read(answer) for each, answer in zip(asked, answers, strict=True)]
    if any(value is UNCLEAR for value in values):
        return UNCLEAR
    if keys:
        return {"responses": dict(zip(keys, values, strict=True))}
    return {"decisions": values} if batched else values if is_inbox else values[0]


# Approval


def approves_any(asked: Outcome, answers: dict[str, Any]) -> bool:
    gates = asked.pause.get("gates", ())
    answered = (question for question in asked.questions if question.id in answers)
    return any(approves(q, answers[q.id], is_gate=q.id in gates) for q in answered)


def approves(question: Question, answer: Any, *, is_gate: bool) -> bool:
    """Whether the answer may let the graph act.

    A *gate* is a question whose answer only lets its node act or not. There, any answer but a
    refusal approves. Elsewhere it takes a yes.
    """
    kind = _kinds(question)[0]
    # A choice with a refusal among its options is a gate too, such as "refund" or "keep".
    is_gate = is_gate or any(map(begins_with_no, kind.choices))
    match kind, answer:
        case Breakpoint(), _:
            return answer is not False
        case (ToolApproval(), {"decisions": each}) | (InboxRequest(), [*each]):
            return any(decision.get("type") in _ACTING for decision in each)
        case ToolApproval() | InboxRequest(), {"type": decision}:
            return decision in _ACTING
        case Elicitation(), {"responses": responses}:
            accepted = [each for each in responses.values() if each.get("action") == "accept"]
            values = (each.get("content") or {"": True} for each in accepted)
            return any(_lets_act(v, is_gate) for each in values for v in each.values())
    return _lets_act(answer, is_gate)


def _lets_act(answer: Any, is_gate: bool) -> bool:
    is_refusal = not answer or (isinstance(answer, str) and begins_with_no(answer))
    return _has_yes(answer) or (is_gate and not is_refusal)


def _has_yes(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_yes, value.values() if isinstance(value, dict) else value))
    return value is True or (isinstance(value, str) and begins_with_yes(value))


# A node that raises an error on its answer


def may_misfit(question: Question, answer: Any) -> bool:
    """Whether the answer can be to blame. An offered choice cannot, nor a yes with no schema."""
    is_plain_yes = isinstance(answer, str) and consent(answer) and not question.schema
    return not (is_plain_yes or _kinds(question)[0].choices)


def gives_up(answer: Any) -> bool:
    return isinstance(answer, str) and is_bare_no(answer)


def explain_misfit(error: BaseException) -> str | None:
    """Words the error for the user, or gives None if no wrong answer would raise it.

    It names only the error's type, since the error's text may hold a secret.
    """
    if isinstance(error, ValidationError):
        return f"That answer does not fit. {explain(error)}"
    if isinstance(error, _MISFITS):
        return (
            f"That answer does not fit: the step stopped partway, with {type(error).__name__}. "
            'Answer again, or reply "cancel".'
        )
    return explain_misfit(error.__cause__) if error.__cause__ else None

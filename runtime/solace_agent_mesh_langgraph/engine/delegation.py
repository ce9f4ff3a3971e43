"""Gives a delegated request its thread: a new one, or that of the paused task it answers."""

import re
from dataclasses import replace

from ..errors import TaskError
from ..tasks import Question, Request, TurnRecord

# In a message's metadata: the ids of the questions that it answers. With none, it is a new request.
ANSWERS = "answersQuestions"


def is_new(request: Request) -> bool:
    return bool(request.metadata.get(ANSWERS) == [])


def is_late(request: Request, waiting: list[Question]) -> bool:
    """Whether it answers only questions that are no longer open."""
    named = request.metadata.get(ANSWERS)
    return bool(named) and isinstance(named, list) and all(q.id not in named for q in waiting)


def place(request: Request, paused: list[TurnRecord]) -> Request:
    waiting = [turn for turn in paused if _may_answer(request, turn)]
    for turn in waiting:
        asker = turn.request
        if asker.task_id in (request.task_id, request.metadata.get("resumes_task_id")):
            return replace(request, branch=asker.branch)
    if is_new(request):
        return replace(request, branch=request.turn_id)
    if len(waiting) < 2:
        return replace(request, branch=waiting[0].request.branch if waiting else request.turn_id)
    for turn in waiting:
        text, found = re.subn(rf"{_reference(turn)}\W*", "", request.content.text)
        if found:
            content = replace(request.content, text=text)
            return replace(request, branch=turn.request.branch, content=content)
    listed = (f"{_reference(t)}: {t.outcome.content.text}" for t in waiting if t.outcome)
    raise TaskError(
        "Several tasks are waiting for an answer. Send each answer on its own, starting with its "
        "task's reference.\n\n" + "\n\n".join(listed)
    )


def _may_answer(request: Request, turn: TurnRecord) -> bool:
    asker = turn.request
    if turn.outcome is None or asker.delegator != request.delegator:
        return False
    # One that was sent for the same parent before the question is a sibling, not an answer.
    same_parent = request.parent_task_id and request.parent_task_id == asker.parent_task_id
    return not (same_parent and request.sent_at < turn.outcome.ended_at)


def _reference(turn: TurnRecord) -> str:
    return f"ref-{str(turn.request.branch)[:6]}"

"""The one rule that ties an answer to its question: it counts only for what its sender saw.

A message that names its question answers that question or none. Any other message answers the open
question of its thread, unless it was sent before the question was asked.

A message can name its question in two ways, and both are stored:

- `Question.id` says *which interrupt* asks. A node that asks again keeps the id. Callers see the
  ids, and send them back in the metadata key `ANSWERS`.
- `Outcome.asked_at` says *which asking* it was. Only `repeat` carries it over to another outcome.
  A transport that knows the task which a message continues puts it in the route, in `answer_to`.
"""

import re
from dataclasses import replace
from typing import Any

from .. import clock
from ..errors import TaskError
from ..storage.contract import TaskStorage
from ..tasks import Outcome, Pause, Request, Route, TurnRecord
from .outcomes import rejected

# In a message's metadata: the ids of the questions that it answers. With none, it is a new request.
ANSWERS = "answersQuestions"
# Set by a caller on this runtime: whether a model wrote the answer, and its user's latest message.
BY_MODEL = "answeredByModel"
USER_MESSAGE = "userMessageId"
ASK_THE_USER = (
    "Only the user can approve this, so nothing has been done. Put the question to your user, "
    "and send their answer once they have replied."
)
_TOO_EARLY = "Your message was sent before this question, so it does not count as the answer."


def is_answer(request: Request, asked: TurnRecord) -> bool:
    if asked.outcome is None or is_new(request):
        return False
    if request.route.get("unattended") and request.parent_task_id != asked.request.parent_task_id:
        return False  # the schedule's next run
    if ids := _named_ids(request):
        return any(question.id in ids for question in asked.outcome.questions)
    if "answers" in request.route:
        return request.route["answers"] == asked.outcome.asked_at
    # `sent_at` is by the sender's clock, so allow for the lag that both messages have shown.
    lag = min(each.route.get("clock_lag", 0) for each in (request, asked.request))
    return request.sent_at + lag >= asked.outcome.asked_at


def is_new(request: Request) -> bool:
    """Whether the message cannot be an answer. It then replaces its thread's open question."""
    return request.metadata.get(ANSWERS) == [] or nobody_can_answer(request)


def nobody_can_answer(request: Request) -> bool:
    """Whether the request comes straight from a scheduler, an event gateway or an evaluation."""
    return request.route.get("unattended", False) and not request.parent_task_id


def is_from_a_model(request: Request) -> bool:
    """Whether a model wrote the message. A delegated one that names no question counts as such."""
    is_delegated = bool(request.parent_task_id) and not names_its_question(request)
    return is_delegated or request.metadata.get(BY_MODEL) is True


def user_message(request: Request) -> str | None:
    """For a call from an agent: an id that changes only when that agent's user speaks again."""
    if request.route.get("unattended"):
        return None
    return str(request.metadata.get(USER_MESSAGE) or "") or request.parent_task_id


def may_approve(request: Request, asked: Outcome) -> bool:
    """A calling model's yes counts only if its user has spoken since the question was asked."""
    has_spoken = user_message(request) not in (None, asked.pause.get("user_message"))
    return has_spoken or not is_from_a_model(request)


def names_its_question(request: Request) -> bool:
    return bool(_named_ids(request)) or "answers" in request.route


def answer_to(asked: TurnRecord, route: Route, **message: Any) -> Request:
    """The next turn of a paused task, which can answer only the questions of `asked`."""
    assert asked.outcome
    route = route | Route(answers=asked.outcome.asked_at)
    return replace(asked.request, route=route, sent_at=clock.now(), **message)


def repeat(asked: Outcome) -> Outcome:
    """The reply to a message that is no answer. It keeps `asked_at`, so it is the same asking."""
    content = asked.content
    if asked.pause.get("notice") != _TOO_EARLY:
        content = replace(content, text=f"{_TOO_EARLY}\n\n{content.text}")
    return replace(asked, content=content, pause=asked.pause | Pause(notice=_TOO_EARLY), usage={})


def no_longer_open() -> Outcome:
    return rejected("That question is no longer open.")


async def open_question(storage: TaskStorage, request: Request) -> TurnRecord | None:
    """The turn that left this request's thread waiting for an answer."""
    paused = await storage.paused(request.conversation)
    return next((turn for turn in paused if turn.request.thread == request.thread), None)


async def is_open(storage: TaskStorage, asked: TurnRecord) -> bool:
    """Whether the question with which a turn ended still waits for its answer."""
    if asked.outcome is None or asked.ends_task:
        return False
    current = await open_question(storage, asked.request)
    return bool(current and current.outcome and current.outcome.asked_at == asked.outcome.asked_at)


async def is_stale(storage: TaskStorage, request: Request) -> bool:
    """Whether a peer names one question while a different question is open on its thread."""
    asked = await open_question(storage, request) if _named_ids(request) else None
    return asked is not None and not is_answer(request, asked)


async def with_branch(storage: TaskStorage, request: Request) -> Request:
    """Gives a delegated request its thread: that of the paused task it answers, or a new one."""
    if request.delegator is None or request.branch:
        return request
    paused = await storage.paused(request.conversation)
    waiting = [
        turn
        for turn in paused
        if turn.request.delegator == request.delegator and is_answer(request, turn)
    ]
    named = request.task_id, request.metadata.get("resumes_task_id")
    waiting = [turn for turn in waiting if turn.request.task_id in named][:1] or waiting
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


def _named_ids(request: Request) -> list[Any]:
    named = request.metadata.get(ANSWERS)
    return named if isinstance(named, list) else []


def _reference(turn: TurnRecord) -> str:
    return f"ref-{str(turn.request.branch)[:6]}"

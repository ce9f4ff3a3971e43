"""What the versions of A2A have in common: the shape of a task and of its updates."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from ..tasks import Content, Outcome, PushConfig, Request, TurnRecord
from .jsonrpc import Json
from .methods import Method
from .parts import Form, data_part, file_part, text_part, write_parts, write_questions

# The artifact that holds the answer's text. Each turn that streams writes it afresh.
ANSWER = "answer"


def message_id_of(request: Request) -> str:
    """As the caller wrote it."""
    return str(request.route.get("message_id", request.message_id))


class Dialect(ABC):
    version: Form
    methods: dict[str, Callable[[Json], Method]]  # each reads its params
    nothing: Json | None  # the result of a method that has none
    subscribes_ahead: bool  # whether a subscription is to what is yet to come, and so waits

    @abstractmethod
    def enum(self, prefix: str, name: str) -> str:
        """A state or a role, given by its name in 0.3."""

    @abstractmethod
    def kind(self, name: str, **more: Any) -> Json:
        """The fields by which an object says what it is."""

    @abstractmethod
    def event(self, name: str, value: Json) -> Json:
        """A task or an update, as a stream or a send gives it."""

    @abstractmethod
    def webhook(self, task_id: str, webhook: PushConfig) -> Json: ...

    @abstractmethod
    def webhooks(self, written: list[Json]) -> Any: ...

    def task(self, turns: list[TurnRecord], history_length: int | None) -> Json:
        last = turns[-1]
        task = {
            **self.kind("task"),
            "id": last.request.task_id,
            "contextId": last.request.context_id,
            "status": self._status(last),
        }
        artifacts = [artifact for turn in turns for artifact in self._attachments(turn)]
        if last.outcome and (text := _answer(last.outcome)):
            artifacts.append(_artifact(ANSWER, ANSWER, text_part(text, self.version)))
        if artifacts:
            task["artifacts"] = artifacts
        if history_length != 0:
            task["history"] = list(self._history(turns))[-(history_length or 0) :]
        return task

    def working(self, request: Request, text: str = "") -> Json:
        status: Json = {"state": self.enum("TASK_STATE", "working"), "timestamp": _timestamp(None)}
        if text:
            status["message"] = self._message(request, "agent", uuid.uuid4().hex, Content(text))
        return self._status_update(request, status, final=False)

    def chunk(self, request: Request, text: str, *, append: bool, last: bool = False) -> Json:
        artifact = _artifact(ANSWER, ANSWER, text_part(text, self.version))
        return self._artifact_update(request, artifact, append=append, last=last)

    def ending(self, turn: TurnRecord, shown: str = "") -> Iterator[Json]:
        """Brings a caller to the task as it is stored.

        The last chunk replaces the others, since Google's ADK keeps no other. SAM's proxy cannot
        replace: it has `shown` some text for good, and gets only what is missing from that.
        """
        for artifact in self._attachments(turn):
            yield self._artifact_update(turn.request, artifact, append=False, last=True)
        if turn.outcome and (text := _answer(turn.outcome)):
            yield self.chunk(turn.request, _missing(text, shown), append=bool(shown), last=True)
        yield self.final_status(turn)

    def final_status(self, turn: TurnRecord) -> Json:
        return self._status_update(turn.request, self._status(turn), final=True)

    def _status(self, turn: TurnRecord) -> Json:
        outcome = turn.outcome
        status: Json = {
            "state": self.enum("TASK_STATE", turn.state),
            "timestamp": _timestamp(outcome.ended_at if outcome else turn.request.sent_at),
        }
        if outcome and outcome.state != "completed":
            status["message"] = self._status_message(turn.request, outcome)
        return status

    def _status_message(self, request: Request, outcome: Outcome) -> Json:
        """A question, or the reason why there is no answer."""
        content = Content(outcome.content.text, write_questions(outcome.questions))
        return self._message(request, "agent", f"{request.turn_id}-reply", content)

    def _attachments(self, turn: TurnRecord) -> Iterator[Json]:
        if turn.outcome:
            content, prefix = turn.outcome.content, turn.request.turn_id
            for number, value in enumerate(content.data):
                yield _artifact(f"{prefix}-data-{number}", "data", data_part(value, self.version))
            for number, file in enumerate(content.files):
                yield _artifact(f"{prefix}-file-{number}", file.name, file_part(file, self.version))

    def _history(self, turns: list[TurnRecord]) -> Iterator[Json]:
        for turn in turns:
            request = turn.request
            if not request.withdraws:
                message = self._message(request, "user", message_id_of(request), request.content)
                yield message | ({"metadata": request.metadata} if request.metadata else {})
            if turn.outcome and turn is not turns[-1]:
                yield self._status_message(request, turn.outcome)

    def _message(self, request: Request, role: str, message_id: str, content: Content) -> Json:
        return {
            **self.kind("message"),
            "messageId": message_id,
            "taskId": request.task_id,
            "contextId": request.context_id,
            "role": self.enum("ROLE", role),
            "parts": write_parts(content, self.version),
        }

    def _status_update(self, request: Request, status: Json, *, final: bool) -> Json:
        update = {**self.kind("status-update", final=final), **_ids(request), "status": status}
        return self.event("statusUpdate", update)

    def _artifact_update(
        self, request: Request, artifact: Json, *, append: bool, last: bool
    ) -> Json:
        change = {"artifact": artifact, "append": append, "lastChunk": last}
        return self.event("artifactUpdate", self.kind("artifact-update") | _ids(request) | change)


def _answer(outcome: Outcome) -> str:
    return outcome.content.text if outcome.state == "completed" else ""


def _missing(answer: str, shown: str) -> str:
    if answer.startswith(shown):
        return answer.removeprefix(shown)
    return "" if shown.rstrip().endswith(answer.strip()) else f"\n\n{answer}"


def _artifact(artifact_id: str, name: str, part: Json) -> Json:
    return {"artifactId": artifact_id, "name": name, "parts": [part]}


def _ids(request: Request) -> Json:
    return {"taskId": request.task_id, "contextId": request.context_id}


def _timestamp(seconds: float | None) -> str:
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")

"""Writes tasks and their updates, in A2A 1.0, in A2A 0.3, or as SAM reads them.

The forms differ only in spelling, and the last methods of `TaskEncoder` hold those differences.
"""

import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ..tasks import Content, Outcome, PushConfig, Request, TurnRecord
from .jsonrpc import Json
from .parts import Form, data_part, file_part, text_part, write_parts, write_questions

# The artifact that holds the answer's text. Each turn that streams writes it afresh.
ANSWER = "answer"


@dataclass(frozen=True)
class TaskEncoder:
    form: Form

    def task(self, turns: list[TurnRecord], history_length: int | None) -> Json:
        """The task as it is stored. A `history_length` of None gives every message."""
        last = turns[-1]
        task = self.bare_task(last.request, self._status_of(last))
        artifacts = [artifact for turn in turns for artifact in self._attachments(turn)]
        if text := _answer(last):
            artifacts.append(_artifact(ANSWER, ANSWER, text_part(text, self.form)))
        if artifacts:
            task["artifacts"] = artifacts
        if history_length != 0:
            task["history"] = list(self._history(turns))[-(history_length or 0) :]
        return task

    def task_event(self, turns: list[TurnRecord], history_length: int = 0) -> Json:
        """The task as the result of a send, the first event of a stream, or a notification."""
        return self._event("task", self.task(turns, history_length))

    def working(self, request: Request, text: str = "") -> Json:
        message = None
        if text:
            message = self.message(request, uuid.uuid4().hex, [text_part(text, self.form)])
        return self.status_update(request, self.status("working", time.time(), message))

    def chunk(self, request: Request, text: str, *, append: bool, last: bool = False) -> Json:
        artifact = _artifact(ANSWER, ANSWER, text_part(text, self.form))
        return self._artifact_update(request, artifact, append=append, last=last)

    def ending(self, turn: TurnRecord, shown: str = "") -> Iterator[Json]:
        """The updates that bring a caller to the task as it is stored.

        The last chunk is the whole answer, since Google's ADK keeps no other chunk. SAM's proxy
        cannot replace the text that it has `shown`, so it gets only the rest.
        """
        for artifact in self._attachments(turn):
            yield self._artifact_update(turn.request, artifact, append=False, last=True)
        if text := _answer(turn):
            yield self.chunk(turn.request, _unshown(text, shown), append=bool(shown), last=True)
        yield self.final_status(turn)

    def final_status(self, turn: TurnRecord) -> Json:
        return self.status_update(turn.request, self._status_of(turn), final=True)

    def _status_of(self, turn: TurnRecord) -> Json:
        request, outcome = turn.request, turn.outcome
        if not outcome:
            return self.status(turn.state, request.sent_at)
        message = None if outcome.state == "completed" else self._reply(request, outcome)
        return self.status(outcome.state, outcome.ended_at, message)

    def _reply(self, request: Request, outcome: Outcome) -> Json:
        """A question, or the reason why there is no answer."""
        content = Content(outcome.content.text, write_questions(outcome.questions))
        return self.message(request, f"{request.turn_id}-reply", write_parts(content, self.form))

    def _attachments(self, turn: TurnRecord) -> Iterator[Json]:
        if turn.outcome:
            content, prefix = turn.outcome.content, turn.request.turn_id
            for number, value in enumerate(content.data):
                yield _artifact(f"{prefix}-data-{number}", "data", data_part(value, self.form))
            for number, file in enumerate(content.files):
                yield _artifact(f"{prefix}-file-{number}", file.name, file_part(file, self.form))

    def _history(self, turns: list[TurnRecord]) -> Iterator[Json]:
        for turn in turns:
            request = turn.request
            if not request.withdraws:
                parts = write_parts(request.content, self.form)
                message = self.message(request, message_id_of(request), parts, "user")
                yield message | ({"metadata": request.metadata} if request.metadata else {})
            if turn.outcome and turn is not turns[-1]:
                yield self._reply(request, turn.outcome)

    # A2A's objects. SAM's replies are put together from these too, in mesh/outbound.py.

    def bare_task(self, request: Request, status: Json) -> Json:
        ids = {"id": request.task_id, "contextId": request.context_id}
        return {**self._kind("task"), **ids, "status": status}

    def status(self, state: str, at: float | None, message: Json | None = None) -> Json:
        status: Json = {"state": self.enum("TASK_STATE", state)}
        if at is not None:
            status["timestamp"] = self._timestamp(at)
        if message:
            status["message"] = message
        return status

    def message(
        self, request: Request, message_id: str, parts: list[Json], role: str = "agent"
    ) -> Json:
        return {
            **self._kind("message"),
            "messageId": message_id,
            **_ids(request),
            "role": self.enum("ROLE", role),
            "parts": parts,
        }

    def status_update(self, request: Request, status: Json, *, final: bool = False) -> Json:
        update = {**self._kind("status-update", final=final), **_ids(request), "status": status}
        return self._event("statusUpdate", update)

    def _artifact_update(
        self, request: Request, artifact: Json, *, append: bool, last: bool
    ) -> Json:
        change = {"artifact": artifact, "append": append, "lastChunk": last}
        return self._event("artifactUpdate", self._kind("artifact-update") | _ids(request) | change)

    # Where the forms differ.

    def push_config(self, task_id: str, config: PushConfig) -> Json:
        """Without its credentials, which are never given back."""
        written: Json = {"id": config.id, "url": config.url}
        if config.token:
            written["token"] = config.token
        if config.scheme:
            written["authentication"] = (
                {"scheme": config.scheme} if self.form == "1.0" else {"schemes": [config.scheme]}
            )
        inner = written if self.form == "1.0" else {"pushNotificationConfig": written}
        return {"taskId": task_id, **inner}

    def push_configs(self, task_id: str, configs: list[PushConfig]) -> Any:
        written = [self.push_config(task_id, each) for each in configs]
        return {"configs": written, "nextPageToken": ""} if self.form == "1.0" else written

    def no_result(self) -> Json | None:
        return {} if self.form == "1.0" else None

    def enum(self, prefix: str, name: str) -> str:
        """Spells a state or a role, which is given by its name in 0.3."""
        return f"{prefix}_{name.upper().replace('-', '_')}" if self.form == "1.0" else name

    def _kind(self, name: str, **more: Any) -> Json:
        """In 0.3 an object says what it is in a field of its own."""
        return {} if self.form == "1.0" else {"kind": name, **more}

    def _event(self, name: str, value: Json) -> Json:
        """In 1.0 an event says what it is by the key that it stands under."""
        return {name: value} if self.form == "1.0" else value

    def _timestamp(self, seconds: float) -> str:
        moment = datetime.fromtimestamp(seconds, UTC)
        if self.form == "sam":
            return moment.isoformat()
        return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


# The versions that the agent speaks over HTTP, the preferred version first.
ENCODERS = {"1.0": TaskEncoder("1.0"), "0.3": TaskEncoder("0.3")}


def message_id_of(request: Request) -> str:
    """The id as the caller wrote it. The stored id differs if the caller used an id twice."""
    return str(request.route.get("message_id", request.message_id))


def _answer(turn: TurnRecord) -> str:
    return turn.outcome.content.text if turn.outcome and turn.state == "completed" else ""


def _unshown(answer: str, shown: str) -> str:
    """The text to append to `shown`, so that it ends with the answer."""
    if answer.startswith(shown):
        return answer.removeprefix(shown)
    return "" if shown.rstrip().endswith(answer.strip()) else f"\n\n{answer}"


def _artifact(artifact_id: str, name: str, part: Json) -> Json:
    return {"artifactId": artifact_id, "name": name, "parts": [part]}


def _ids(request: Request) -> Json:
    return {"taskId": request.task_id, "contextId": request.context_id}

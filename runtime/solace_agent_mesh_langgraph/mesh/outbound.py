"""The Tasks and status updates that SAM expects."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ..errors import TaskError
from ..files import is_stored, version_of
from ..protocol.jsonrpc import Json
from ..protocol.parts import data_part, file_part, text_part, write_questions
from ..tasks import File, Outcome, Request, TurnRecord
from . import inbound
from .display import defuse, token_usage


@dataclass(frozen=True)
class SamEncoder:
    agent_name: str
    request: Request

    def update(
        self,
        parts: list[Json],
        message_id: str,
        state: str = "working",
        metadata: Json | None = None,
    ) -> Json:
        """With no parts it is only a keep-alive, which puts nothing in the chat."""
        status: Json = {"state": state, "timestamp": datetime.now(UTC).isoformat()}
        if parts:
            status["message"] = self._message(parts, message_id)
        if metadata:
            status["message"]["metadata"] = metadata
        return {
            "kind": "status-update",
            "taskId": self.request.task_id,
            "contextId": self.request.context_id,
            "final": False,
            "status": status,
            "metadata": {"agent_name": self.agent_name},
        }

    def task(self, outcome: Outcome, *, with_files: bool = True) -> Json:
        """Depends on the outcome alone, so that a repeated reply is the same to the byte."""
        content = outcome.content
        text, data = [text_part(defuse(content.text))], [*map(data_part, content.data)]
        parts = data + text if "node" in self.request.route else text + data
        parts += map(data_part, write_questions(outcome.questions))
        files, artifacts = [*map(file_part, content.files)] if with_files else [], {}
        if files and self._goes_to_event_gateway:  # which publishes only the files of `artifacts`
            artifacts = {"artifacts": [{"artifactId": self.request.turn_id, "parts": files}]}
        else:
            parts += files
        status = {
            "state": outcome.state,
            "timestamp": datetime.fromtimestamp(outcome.ended_at, UTC).isoformat(),
            "message": self._message(parts, f"{self.request.turn_id}-reply"),
        }
        metadata: Json = {}
        if outcome.usage:
            metadata["token_usage"] = token_usage(outcome.usage)
        if produced := list(_produced(content.files)):
            metadata["produced_artifacts"] = produced
        return self._task(status, metadata) | artifacts

    @property
    def _goes_to_event_gateway(self) -> bool:
        request = self.request
        return request.context_id.startswith(inbound.CONTEXT_PREFIX) and request.delegator is None

    def refusal(self, text: str) -> Json:
        """A failed Task for a request that was never taken in."""
        message = self._message([text_part(text)], f"{self.request.turn_id}-refusal")
        return self._task({"state": "failed", "message": message}, {})

    def snapshot(self, turn: TurnRecord) -> Json:
        if turn.outcome:
            return self.task(turn.outcome)
        return self._task({"state": turn.state}, {})

    def _task(self, status: Json, metadata: Json) -> Json:
        return {
            "kind": "task",
            "id": self.request.task_id,
            "contextId": self.request.context_id,
            "status": status,
            "metadata": {"agent_name": self.agent_name, **metadata},
        }

    def _message(self, parts: list[Any], message_id: str) -> Json:
        return {
            "kind": "message",
            "role": "agent",
            "messageId": message_id,
            "taskId": self.request.task_id,
            "contextId": self.request.context_id,
            "parts": parts,
        }


def _produced(files: list[File]) -> Iterator[Json]:
    """A link that the graph wrote itself may name no version. It then goes only as a part."""
    for file in filter(is_stored, files):
        with suppress(TaskError):
            yield {"filename": file.name, "version": version_of(str(file.uri))}

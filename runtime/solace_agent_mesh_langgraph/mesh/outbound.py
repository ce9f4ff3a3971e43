"""The Tasks and status updates that SAM expects.

SAM differs from standard A2A in three ways. The whole answer is the status's message, and not an
artifact. The metadata names the agent, its token usage and its files. A Task has no history.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from ..errors import TaskError
from ..files import is_stored, version_of
from ..protocol.encoder import TaskEncoder
from ..protocol.jsonrpc import Json
from ..protocol.parts import data_part, file_part, text_part, write_questions
from ..tasks import File, Outcome, Request, TurnRecord
from . import inbound
from .display import defuse, token_usage

_A2A = TaskEncoder("sam")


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
        message = _A2A.message(self.request, message_id, parts) if parts else None
        if message and metadata:
            message["metadata"] = metadata
        update = _A2A.status_update(self.request, _A2A.status(state, time.time(), message))
        return update | {"metadata": {"agent_name": self.agent_name}}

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
        message = _A2A.message(self.request, f"{self.request.turn_id}-reply", parts)
        status = _A2A.status(outcome.state, outcome.ended_at, message)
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
        message = _A2A.message(self.request, f"{self.request.turn_id}-refusal", [text_part(text)])
        return self._task(_A2A.status("failed", None, message), {})

    def snapshot(self, turn: TurnRecord) -> Json:
        if turn.outcome:
            return self.task(turn.outcome)
        return self._task(_A2A.status(turn.state, None), {})

    def _task(self, status: Json, metadata: Json) -> Json:
        task = _A2A.bare_task(self.request, status)
        return task | {"metadata": {"agent_name": self.agent_name, **metadata}}


def _produced(files: list[File]) -> Iterator[Json]:
    """A link that the graph wrote itself may name no version. It then goes only as a part."""
    for file in filter(is_stored, files):
        with suppress(TaskError):
            yield {"filename": file.name, "version": version_of(str(file.uri))}

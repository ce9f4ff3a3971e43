"""Between our types and the A2A SDK's."""

from collections.abc import Iterable

from a2a import types as a2a
from google.protobuf.json_format import MessageToDict, ParseDict

from ..protocol.parts import read_parts, write_parts
from ..tasks import Content
from .call import PeerCall, Reply

_SETTLED = {
    a2a.TaskState.TASK_STATE_COMPLETED: "completed",
    a2a.TaskState.TASK_STATE_FAILED: "failed",
    a2a.TaskState.TASK_STATE_CANCELED: "canceled",
    a2a.TaskState.TASK_STATE_REJECTED: "rejected",
    a2a.TaskState.TASK_STATE_INPUT_REQUIRED: "input-required",
    a2a.TaskState.TASK_STATE_AUTH_REQUIRED: "auth-required",
}


def message_of(call: PeerCall) -> a2a.Message:
    message = a2a.Message(
        role=a2a.Role.ROLE_USER,
        message_id=call.message_id,
        context_id=call.context_id,
        task_id=call.answering.task_id if call.answering else None,
        metadata={"callDepth": call.depth, **call.intent, **call.budget},
    )
    for part in write_parts(call.content, "1.0"):
        ParseDict(part, message.parts.add())
    return message


class RemoteTask:
    """The other agent's task, as far as it has told us."""

    def __init__(self) -> None:
        self._task = a2a.Task()
        self._last_said = Content()
        self._pause = 0.02

    @property
    def id(self) -> str:
        return self._task.id

    @property
    def settled(self) -> bool:
        return self._task.status.state in _SETTLED

    @property
    def progress(self) -> str:
        return _content(self._task.status.message.parts).text

    def next_pause(self) -> float:
        self._pause = min(self._pause * 1.5, 2)
        return self._pause

    def replace(self, task: a2a.Task) -> None:
        self._task = task

    def update(self, event: a2a.StreamResponse) -> None:
        task = self._task
        match event.WhichOneof("payload"):
            case "task":
                self.replace(event.task)
            case "message":
                task.context_id = event.message.context_id
                task.status.state = a2a.TaskState.TASK_STATE_COMPLETED
                task.status.message.CopyFrom(event.message)
            case "status_update":
                change = event.status_update
                task.id, task.context_id = change.task_id, change.context_id
                if task.status.HasField("message") and not self.settled:
                    self._last_said = _content(task.status.message.parts)
                task.status.CopyFrom(change.status)
            case "artifact_update":
                task.id = event.artifact_update.task_id
                self._add(event.artifact_update.artifact, event.artifact_update.append)

    def reply(self, agent: str) -> Reply:
        task, state = self._task, _SETTLED[self._task.status.state]
        said = _content(task.status.message.parts, "\n")
        # An artifact's parts are pieces of a stream.
        made = [_content(artifact.parts) for artifact in task.artifacts]
        result = "\n\n".join(filter(None, (each.text for each in made)))
        text = (result or said.text or self._last_said.text) if state == "completed" else said.text
        data = [value for each in made for value in each.data]
        files = [file for each in made for file in each.files]
        data += [value for value in said.data if value not in data]
        files += [file for file in said.files if file not in files]
        return Reply(agent, state, text, data, files, task.id or None, task.context_id or None)

    def _add(self, piece: a2a.Artifact, append: bool) -> None:
        for artifact in self._task.artifacts:
            if artifact.artifact_id == piece.artifact_id:
                if append:
                    artifact.parts.extend(piece.parts)
                else:
                    artifact.CopyFrom(piece)
                return
        self._task.artifacts.append(piece)


def _content(parts: Iterable[a2a.Part], between: str = "") -> Content:
    return read_parts(
        [MessageToDict(part) for part in parts if part.WhichOneof("content")], between
    )

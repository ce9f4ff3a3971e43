"""One call to an agent on the mesh, and what that agent sends back."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, get_args

from .. import jsontext
from ..engine.channel import Delta, Event, SignIn, Status, ToolCall, ToolResult
from ..errors import TaskError
from ..files.names import format_uri, parse_version
from ..protocol.media_types import type_of
from ..protocol.parts import read_parts, read_questions
from ..tasks import Content, File, Outcome, State


def new_id() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class OutgoingCall:
    """One message to one agent. Sent twice, it is a repeat and not a second message."""

    agent: str
    content: Content
    context_id: str
    user_id: str
    task_id: str = field(default_factory=new_id)
    message_id: str = field(default_factory=new_id)
    paused_task_id: str | None = None  # the task whose question this answers
    streams: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    properties: dict[str, Any] = field(default_factory=dict, repr=False)


class PendingCall:
    def __init__(self, outgoing: OutgoingCall, on_event: Callable[[Event], None]) -> None:
        self.heard = asyncio.Event()
        self.outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._outgoing, self._on_event = outgoing, on_event
        self._files: list[File] = []

    def receive(self, payload: bytes, *, final: bool) -> None:
        self.heard.set()
        if self.outcome.done():  # after a crash, a reply can come twice
            return
        try:
            body = jsontext.parse(payload)
            if final:
                self.outcome.set_result(self._ending(body))
            else:
                self._update(body)
        except ValueError as error:
            if final:
                self.outcome.set_result(_failed(f"The agent's reply is not valid A2A: {error}."))
        except Exception as error:  # the listener's, and so the caller's to see
            self.outcome.set_exception(error)

    def _update(self, body: Any) -> None:
        match body:
            case {"result": {"status": {"message": {"parts": parts}}}}:
                content = read_parts(parts)
                self._files += content.files
                if content.text:
                    self._on_event(Delta(content.text))
                for event in filter(None, map(_event, content.data)):
                    self._on_event(event)

    def _ending(self, body: Any) -> Outcome:
        match body:
            case {"error": {"message": reason}}:
                return _failed(f"The agent answered with an error: {reason}")
            case {"result": {"kind": "message", "parts": parts}}:
                return Outcome("completed", read_parts(parts))
            case {"result": {"status": {"state": str(state)} as status} as task}:
                content = self._content(task, status.get("message"))
                if state not in get_args(State):
                    return _failed(f"The agent ended the task as {state!r}. {content.text}")
                data = [value for value in content.data if not read_questions(value)]
                questions = [each for value in content.data for each in read_questions(value)]
                ending: Any = state
                return Outcome(ending, Content(content.text, data, content.files), questions)
        raise ValueError("it is neither a task nor an error")

    def _content(self, task: dict[str, Any], message: Any) -> Content:
        said, *made = (
            read_parts(holder.get("parts") or [] if isinstance(holder, dict) else [])
            for holder in (message, *_listed(task, "artifacts"))
        )
        text = said.text or "\n\n".join(filter(None, (each.text for each in made)))
        data = [value for each in (said, *made) for value in each.data]
        sent = [*self._files, *(file for each in (said, *made) for file in each.files)]
        names = {file.name for file in sent}
        stored = [file for file in self._produced(task) if file.name not in names]
        return Content(text, data, list(dict.fromkeys(sent + stored)))

    def _produced(self, task: dict[str, Any]) -> list[File]:
        """A native agent names its files only in metadata."""
        outgoing, files = self._outgoing, []
        for each in _listed(task.get("metadata"), "produced_artifacts"):
            match each:
                case {"filename": str(name)}:
                    with contextlib.suppress(TaskError):
                        version = parse_version(each.get("version"))
                        place = outgoing.agent, outgoing.user_id, outgoing.context_id, name
                        uri = format_uri(*place, version or 0)
                        uri = uri.rpartition("?")[0] if version is None else uri
                        files.append(File(name, type_of(name), uri=uri))
        return files


def _listed(holder: Any, key: str) -> list[Any]:
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if isinstance(value, list) else []


def _event(signal: Any) -> Event | None:
    match signal:
        case {"type": "agent_progress_update", "status_text": str(text)}:
            return Status(text)
        case {"type": "authentication_required"}:
            return SignIn(signal)
        case {"type": "tool_invocation_start", "tool_name": str(name)}:
            call_id, args = str(signal.get("function_call_id")), signal.get("tool_args")
            return ToolCall(call_id, name, args if isinstance(args, dict) else {})
        case {"type": "tool_result", "tool_name": str(name)}:
            return ToolResult(str(signal.get("function_call_id")), name, signal.get("result_data"))
    return None


def _failed(text: str) -> Outcome:
    return Outcome("failed", Content(text.strip()))

"""One user's chat with an agent under test, and all that this user sees of each reply."""

import asyncio
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from ..engine.channel import (
    Delta,
    Event,
    ModelCall,
    ModelResult,
    ReplyChannel,
    Status,
    ToolCall,
    ToolResult,
)
from ..errors import TaskError
from ..jsontext import jsonable
from ..protocol.media_types import type_of
from ..tasks import Content, File, Outcome, Request, State

ORIGIN = "test"


@dataclass
class Step:
    """A call of a model or a tool, as SAM's Activity view shows it."""

    kind: Literal["model", "tool"]
    name: str
    input: Any  # a prompt's last message, or a tool's arguments
    output: Any = None


@dataclass
class Response:
    state: State | Literal["working"] = "working"
    text: str = ""
    streamed: str = ""  # all the text that the user has watched
    data: list[Any] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    questions: list[Any] = field(default_factory=list)  # the value of each open `interrupt()`
    statuses: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)


class Recorder(ReplyChannel):
    """Fills in the response to one message."""

    streams = resumable = True

    def __init__(self) -> None:
        self.response = Response()
        self.ended: Future[None] = Future()
        self.error: BaseException | None = None
        self._tools: dict[str, Step] = {}

    def emit(self, event: Event) -> None:
        response = self.response
        match event:
            case Delta(text):
                response.streamed += text
            case Status(text):
                response.statuses.append(text)
            case ModelCall(model, prompt):
                response.steps.append(Step("model", model, prompt))
            case ModelResult(model, text):
                waiting = (s for s in response.steps if (s.name, s.output) == (model, None))
                next(waiting, Step("model", model, "")).output = text
            case ToolCall(call_id, name, args):
                self._tools[call_id] = Step("tool", name, args)
                response.steps.append(self._tools[call_id])
            case ToolResult(call_id, _, result) if call_id in self._tools:
                self._tools[call_id].output = result

    def note_error(self, error: BaseException) -> None:
        self.error = None if isinstance(error, TaskError) else error

    async def deliver(self, outcome: Outcome, *, repeated: bool) -> None:
        response, content = self.response, outcome.content
        response.state, response.text = outcome.state, content.text
        response.data, response.files = content.data, content.files
        response.questions = [question.value for question in outcome.questions]
        self.ended.set_result(None)


class Host(Protocol):
    """What a conversation needs of its `AgentClient`."""

    raise_errors: bool
    timeout: float

    def submit(self, request: Request, recorder: Recorder) -> None: ...

    def cancel(self, request: Request) -> Outcome | None: ...


class Conversation:
    def __init__(self, host: Host, user: str) -> None:
        self.user, self.id, self._host = user, uuid.uuid4().hex, host
        self._last: tuple[Request, Recorder] | None = None

    def send(self, text: str = "", **message: Any) -> Response:
        """Sends a message, as `start` does, and waits for the reply."""
        self.start(text, **message)
        return self.wait()

    async def asend(self, text: str = "", **message: Any) -> Response:
        """Like `send`, but lets the test's own event loop run meanwhile."""
        self.start(text, **message)
        return await asyncio.to_thread(self._result, self._latest()[1])

    def start(
        self,
        text: str = "",
        *,
        data: Any = None,
        files: Sequence[File | Path | str] = (),
        metadata: dict[str, Any] | None = None,
    ) -> Response:
        """Sends a message and does not wait. The response fills as the agent works."""
        content = Content(text, [] if data is None else [jsonable(data)], [*map(_upload, files)])
        task_id = uuid.uuid4().hex
        request = Request(task_id, self.id, task_id, self.user, content, ORIGIN, metadata or {})
        self._last = request, Recorder()
        self._host.submit(*self._last)
        return self._last[1].response

    def wait(self) -> Response:
        """The reply to the latest message. Raises what the graph has raised."""
        return self._result(self._latest()[1])

    def cancel(self) -> Response:
        """Cancels the latest task, whether it runs or waits for an answer."""
        request, recorder = self._latest()
        was_running = not recorder.ended.done()
        if (outcome := self._host.cancel(request)) is None:
            raise RuntimeError("The task has ended, so there is nothing to cancel.")
        return self.wait() if was_running else Response(outcome.state, outcome.content.text)

    def _latest(self) -> tuple[Request, Recorder]:
        if self._last is None:
            raise RuntimeError("Send a message first.")
        return self._last

    def _result(self, recorder: Recorder) -> Response:
        __tracebackhide__ = True
        try:
            recorder.ended.result(self._host.timeout)
        except TimeoutError:
            raise TimeoutError(
                f"The agent has not replied within {self._host.timeout:g} seconds. "
                "If it needs longer, give AgentClient a timeout."
            ) from None
        if recorder.error and self._host.raise_errors:
            raise recorder.error
        return recorder.response


def _upload(file: File | Path | str) -> File:
    if isinstance(file, File):
        return file
    return File(Path(file).name, type_of(Path(file).name), Path(file).read_bytes())

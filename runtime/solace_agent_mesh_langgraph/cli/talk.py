"""Sends one message to an agent and shows the reply, for `send` and `dev`."""

import asyncio
import base64
import contextlib
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..engine.channel import Delta, Event
from ..errors import TaskError
from ..files import Artifacts, is_stored
from ..mesh.client import MeshClient, UnknownAgent
from ..mesh.pending_call import OutgoingCall
from ..mesh.solace import PublishError
from ..tasks import Content, File, Outcome
from . import attachments
from .background import Background, result_of
from .mesh import NOBODY
from .screen import Screen, one_line

CANCEL_SECONDS = 3
EXIT_CODES = {"completed": 0, "failed": 1, "rejected": 1, "input-required": 3, "canceled": 4}
UNKNOWN_AGENT, TIMED_OUT, INTERRUPTED = 5, 124, 130


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    exit_code: int


@dataclass
class Talk:
    background: Background
    client: MeshClient
    screen: Screen
    artifacts: Artifacts | None = None
    folder: Path | None = None  # for the agent's files
    shows_answer: bool = True
    timeout: float | None = None
    wait: float | None = None

    def ask(self, outgoing: OutgoingCall, process_ended: Future[None] | None = None) -> Ending:
        """Ctrl-C cancels the task, and a second one stops waiting for it."""
        self.screen.status(f"Waiting for {outgoing.agent}…")
        call = self.background.start(self._call(outgoing))
        if process_ended:
            process_ended.add_done_callback(lambda _: call.cancel())
        try:
            ending = result_of(call)
        except CancelledError:
            ending = _failure("The agent's process has ended. Your next message starts it again.")
        except KeyboardInterrupt:
            self.background.loop.call_soon_threadsafe(self.client.cancel, outgoing)
            outcome = Outcome("canceled", Content("Asked the agent to cancel the task."))
            with contextlib.suppress(KeyboardInterrupt, TimeoutError, CancelledError):
                outcome = call.result(CANCEL_SECONDS).outcome
            call.cancel()
            ending = Ending(outcome, INTERRUPTED)
        if self.shows_answer:
            self.screen.finish(ending.outcome)
        self.screen.settle()
        return ending

    def keep_files(self, files: list[File], user_id: str) -> tuple[list[dict[str, Any]], bool]:
        """Describes each file, and says whether all that were to be saved are."""
        described, whole = [], True
        for file in files:
            facts: dict[str, Any] = {"name": file.name, "mime_type": file.mime_type}
            facts |= {"uri": file.uri} if file.uri else {}
            try:
                if self.folder and (file.content is not None or is_stored(file)):
                    content = self._content_of(file, user_id)
                    facts["path"] = str(attachments.save(file.name, content, self.folder))
                    self.screen.note(f"Saved {facts['path']}", fg="green")
                else:
                    linked = file.content is None and not is_stored(file)
                    where = one_line(file.uri, 2000) if linked else "--save DIR keeps it"
                    self.screen.note(f"File {one_line(file.name)} ({where})")
            except TaskError as error:
                self.screen.error(str(error))
                whole = False
            if file.content is not None and "path" not in facts:
                facts["base64"] = base64.b64encode(file.content).decode()
            described.append(facts)
        return described, whole

    def _content_of(self, file: File, user_id: str) -> bytes:
        if file.content is None:
            if self.artifacts is None:
                raise TaskError(
                    f"{one_line(file.name)} is in SAM's artifact store. "
                    "To save it, set SAM_ARTIFACT_DIR or SAM_ARTIFACT_BUCKET."
                )
            file = result_of(self.background.start(self.artifacts.read(str(file.uri), user_id)))
        return file.content or b""

    async def _call(self, outgoing: OutgoingCall) -> Ending:
        try:
            async with asyncio.timeout(self.timeout):
                outcome = await self.client.call(
                    replace(outgoing, streams=True), self._show, self.wait
                )
            return Ending(outcome, EXIT_CODES[outcome.state])
        except TimeoutError:
            self.client.cancel(outgoing)
            late = f"{outgoing.agent} did not answer within {self.timeout:g} seconds (--timeout)."
            return _failure(f"{late} It was asked to cancel the task.", TIMED_OUT)
        except UnknownAgent as error:
            others = ", ".join(map(one_line, error.known))
            hint = f"There are: {others}." if others else NOBODY
            return _failure(f"{error} {hint}", UNKNOWN_AGENT)
        except PublishError as error:
            return _failure(f"The broker refused the message: {error}")
        except TaskError as error:
            return _failure(str(error))

    def _show(self, event: Event) -> None:
        if self.shows_answer or not isinstance(event, Delta):
            self.screen.update(event)


def as_json(
    outgoing: OutgoingCall, outcome: Outcome, files: list[dict[str, Any]]
) -> dict[str, Any]:
    return {
        "agent": outgoing.agent,
        "state": outcome.state,
        "text": outcome.content.text,
        "data": outcome.content.data,
        "files": files,
        "questions": [{"id": each.id, "value": each.value} for each in outcome.questions],
        "context_id": outgoing.context_id,
        "task_id": outgoing.task_id,
    }


def _failure(text: str, exit_code: int = 1) -> Ending:
    return Ending(Outcome("failed", Content(text)), exit_code)

"""The `send` and `agents` commands, which join the mesh as a caller, as `dev` does too."""

import asyncio
import base64
import contextlib
import json
import logging
import shlex
import sys
import time
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError, Future
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import click

from ..agent.project import load_environment
from ..concurrency import LoopThread, result_of
from ..engine.channel import Delta, Event
from ..errors import TaskError
from ..files import Artifacts, is_stored, make_artifacts
from ..files.names import safe_name
from ..jsontext import parse
from ..mesh.client import MeshClient, OutgoingCall, UnknownAgent
from ..mesh.solace import Connection, PublishError
from ..protocol.media_types import type_of
from ..settings.config import Config
from ..settings.http import HttpSettings
from ..settings.serving import AuthSettings, EngineSettings, ProcessSettings
from ..settings.storage import StorageSettings
from ..tasks import Content, File, Outcome
from . import options
from .screen import Screen, one_line

NAME = "sam-langgraph"
NOBODY = "No agent has announced itself. Check SOLACE_BROKER_URL and SAM_NAMESPACE."
CANCEL_SECONDS = 3
MAX_FILE_BYTES = 7_000_000  # as base64, the most that fits SAM's 10 MB message
EXIT_CODES = {"completed": 0, "failed": 1, "rejected": 1, "input-required": 3, "canceled": 4}
UNKNOWN_AGENT, TIMED_OUT, INTERRUPTED = 5, 124, 130


@click.command()
@click.argument("agent")
@click.argument("text", default="")
@click.option("--context", metavar="ID", help="Go on with this conversation. [default: a new one]")
@click.option(
    "--file",
    "paths",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Attach a file. Repeatable.",
)
@click.option("--data", multiple=True, metavar="JSON", help="Add a JSON object. Repeatable.")
@click.option("--save", type=options.FOLDER, metavar="DIR", help="Save the agent's files here.")
@click.option("--json", "wants_json", is_flag=True, help="Print the reply as one JSON object.")
@click.option(
    "--timeout", type=options.Seconds(), default=600, show_default=True, help="Cancel after this."
)
@click.option(
    "--wait", type=options.Seconds(), help="How long to wait for the agent's card. [default: 12]"
)
@options.user
@options.settings_directory
def send(
    agent: str,
    text: str,
    context: str | None,
    paths: tuple[Path, ...],
    data: tuple[str, ...],
    save: Path | None,
    wants_json: bool,
    timeout: float,
    wait: float | None,
    user: str,
    directory: Path | None,
) -> None:
    """Send TEXT to any agent on the mesh.

    The answer streams to stdout, and progress goes to stderr. A TEXT of - is read from stdin.

    \b
    Exit codes:
      0 completed   1 failed          2 bad usage   3 the agent asks a question
      4 canceled    5 no such agent   124 timeout   130 Ctrl-C
    """

    if text == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig", "replace").rstrip("\r\n")
    if not (text.strip() or data or paths):
        raise click.UsageError("There is nothing to send. Give TEXT, --data or --file.")
    try:
        content = Content(text, [*map(_object, data)], [*map(read_file, paths)])
    except TaskError as error:
        raise click.BadParameter(str(error), param_hint="--file") from None
    config, screen = read_config(directory), Screen()
    namespace = config.mesh.namespace
    artifacts = make_artifacts(config.files, namespace) if save else None
    outgoing = OutgoingCall(agent, content, context or uuid.uuid4().hex, user)
    with LoopThread() as loop, loop.entered(joined(config.broker, namespace)) as client:
        talk = Talk(loop, client, screen, artifacts, save, not wants_json, timeout, wait)
        ending = talk.ask(outgoing)
        files, saved = talk.keep_files(ending.outcome.content.files, user)
    if wants_json:
        click.echo(json.dumps(_as_json(outgoing, ending.outcome, files), indent=2))
    elif ending.outcome.state == "input-required":
        screen.note(f"To answer, send again with --context {shlex.quote(outgoing.context_id)}")
    sys.exit(ending.exit_code or int(not saved))


def _as_json(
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


def _object(text: str) -> Any:
    try:
        value = parse(text)
    except ValueError as error:
        raise click.BadParameter(f"not JSON: {error}", param_hint="--data") from None
    if not isinstance(value, dict):
        raise click.BadParameter('give an object, such as {"city": "Lyon"}', param_hint="--data")
    return value


@click.command()
@click.option(
    "--wait",
    type=options.Seconds(),
    default=11,
    show_default=True,
    help="How long to listen. SAM 1.28 announces an agent every 10 s, and SAM 2 every 60.",
)
@click.option("--json", "wants_json", is_flag=True, help="Print the whole cards as a JSON list.")
@options.settings_directory
def agents(wait: float, wants_json: bool, directory: Path | None) -> None:
    """List the agents on the mesh, as they announce themselves.

    Exits 1 if there are none.
    """
    config, screen = read_config(directory), Screen()
    shown: set[str] = set()
    with LoopThread() as loop, loop.entered(joined(config.broker, config.mesh.namespace)) as client:

        async def heard() -> list[dict[str, object]]:
            return client.directory.cards()

        while True:
            left = wait - client.directory.age
            cards = loop.run(heard())
            for card in [] if wants_json else cards:
                if (name := one_line(card["name"])) not in shown:
                    shown.add(name)
                    screen.settle()
                    click.echo(f"{name:24}  {one_line(card.get('description', ''))}".rstrip())
            if left <= 0:
                break
            screen.status(f"Listening for {left:.0f} s more…")
            time.sleep(min(left, 0.25))
    screen.settle()
    if wants_json:
        click.echo(json.dumps(cards, indent=2))
    if not (cards or shown):
        raise click.ClickException(NOBODY)


def read_config(directory: Path | None) -> Config:
    """Reads only a caller's settings, so that a mistake in an agent's does not stop it."""
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    load_environment(directory)
    return Config.from_env(
        process=ProcessSettings.model_construct(),
        engine=EngineSettings.model_construct(),
        http=HttpSettings.model_construct(),
        auth=AuthSettings.model_construct(),
        storage=StorageSettings.model_construct(),
    )


@asynccontextmanager
async def joined(broker: dict[str, Any], namespace: str) -> AsyncIterator[MeshClient]:
    connection = Connection(broker)
    await connection.open()
    try:
        yield await MeshClient(connection, namespace, NAME).started()
    finally:
        await connection.close(2)


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    exit_code: int


@dataclass
class Talk:
    """Sends messages and shows the replies. The main thread keeps the keyboard, and so Ctrl-C."""

    loop: LoopThread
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
        call = self.loop.start(self._call(outgoing))
        if process_ended:
            process_ended.add_done_callback(lambda _: call.cancel())
        try:
            ending = result_of(call)
        except CancelledError:
            ending = _failure("The agent's process has ended. Your next message starts it again.")
        except KeyboardInterrupt:
            self.loop.call(self.client.cancel, outgoing)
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
        """Saves the files if there is a folder. Gives their facts, and whether none failed."""
        described, whole = [], True
        for file in files:
            facts: dict[str, Any] = {"name": file.name, "mime_type": file.mime_type}
            facts |= {"uri": file.uri} if file.uri else {}
            try:
                if self.folder and (file.content is not None or is_stored(file)):
                    content = self._content_of(file, user_id)
                    facts["path"] = str(save_file(file.name, content, self.folder))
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
            file = self.loop.run(self.artifacts.read(str(file.uri), user_id))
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


def _failure(text: str, exit_code: int = 1) -> Ending:
    return Ending(Outcome("failed", Content(text)), exit_code)


def read_file(path: Path) -> File:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise TaskError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise TaskError(
            f"{path} is larger than {MAX_FILE_BYTES:,} bytes, which one message can carry."
        )
    return File(path.name, type_of(path.name), content)


def save_file(name: str, content: bytes, folder: Path) -> Path:
    """Never writes outside `folder`, a hidden file or over a file: the agent chose the name."""
    wanted = folder / safe_name(name).lstrip("-.").rjust(1, "_")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            path = wanted if number == 1 else wanted.with_stem(f"{wanted.stem}-{number}")
            if not (path.exists() or path.is_symlink()):
                break
        with path.open("xb") as file:
            file.write(content)
    except OSError as error:
        raise TaskError(f"Cannot save {wanted}: {error.strerror}.") from None
    return path

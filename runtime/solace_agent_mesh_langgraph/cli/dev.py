"""The `dev` command: a broker and a chat in this process, and the agent in a child process.

`reloading.py` is this end of the pipe to the child, and `sandbox.py` is the other.
"""

import contextlib
import logging
import os
import re
import sys
import tempfile
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path

import click

from ..agent.project import read_project
from ..concurrency import LoopThread
from ..devbroker import DevBroker
from ..errors import SetupError, TaskError
from ..mesh.client import MeshClient, OutgoingCall
from ..settings.broker import BrokerSettings
from ..settings.environment import env_str, read_environment
from ..settings.serving import MeshSettings
from ..tasks import Content, File
from . import options
from .calling import EXIT_CODES, INTERRUPTED, Talk, joined, read_file
from .reloading import AgentProcess, ReloadingAgent, temporary_state
from .screen import Screen, step_lines
from .workspace import NOTHING_STORED, Setup

HELP = """\
/attach PATH  send a file with the next message
/new          start a new conversation
/state        show the conversation's state
/steps        show what the graph did in the last turn
/help         show this
/quit         leave, as Ctrl-D does
Ctrl-C cancels the running task. A line that ends in \\ goes on in the next."""

_ASKED = EXIT_CODES["input-required"]


@click.command()
@options.directory
@click.option(
    "--save",
    type=options.FOLDER,
    metavar="DIR",
    help="Save the agent's files here. [default: a temporary folder]",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    help="The broker's port, so that other agents can join. [default: a free one]",
)
@options.user
@click.option("-v", "--verbose", is_flag=True, help="Show the agent's log, not only its warnings.")
def dev(directory: Path | None, save: Path | None, port: int, user: str, verbose: bool) -> None:
    """Chat with the agent in DIR, over a broker of its own.

    A saved edit takes effect with your next message, and the chat goes on.

    It reads DIR/.env, but leaves aside its broker, queue, database, file store and HTTP settings.
    If AGENT_GRAPH names several graphs, all of them run, and the chat is with the first.

    Piped input is one message a line, and only the answers go to stdout. The exit code is then 1
    if a task failed, 3 if a question is left open, and 4 if a task was canceled.
    """

    directory = directory or Path(env_str("AGENT_DIR", "."))
    if not directory.is_dir():
        raise SetupError(f"{directory} is not a folder. Name the agent's folder, or set AGENT_DIR.")
    # Keep .env out of this process's environment, so that each child reads it anew.
    variables = read_environment(directory, read_project(directory).env)
    namespace = MeshSettings.from_env(variables).namespace
    screen = Screen()

    @asynccontextmanager
    async def own_mesh() -> AsyncIterator[tuple[str, MeshClient]]:
        async with DevBroker(port=port) as broker:
            login = BrokerSettings.model_validate({"url": broker.url}).properties()
            async with joined(login, namespace) as client:
                yield broker.url, client

    try:
        with (
            temporary_state() as folder,
            LoopThread() as loop,
            loop.entered(own_mesh()) as (url, client),
        ):
            level = logging.INFO if verbose else logging.WARNING
            agent = ReloadingAgent(Setup(directory, folder, url, namespace, level), screen)
            try:
                exit_code = Chat(Talk(loop, client, screen, folder=save), agent, user).run()
            finally:
                agent.stop()
    except KeyboardInterrupt:
        exit_code = INTERRUPTED
    finally:
        screen.settle()
    sys.exit(exit_code)


class Chat:
    def __init__(self, talk: Talk, agent: ReloadingAgent, user: str) -> None:
        self._talk, self._screen = talk, talk.screen
        self._agent, self._user = agent, user
        self._interactive = sys.stdin.isatty()
        self._context = uuid.uuid4().hex
        self._attached: list[File] = []
        self._asked = False
        self._last_task: str | None = None
        self._first_failure = 0

    def run(self) -> int:
        """Gives the exit code."""
        self._first_failure = int(not self._process())
        if self._interactive:
            url = self._agent.setup.broker_url
            self._screen.note(f"On a development broker at {url}. /help lists the commands.\n")
        for entry in self._typed() if self._interactive else _piped():
            # Any other line that starts with a slash, such as a path, is a message.
            command = re.fullmatch(r"/([a-z]+)(?:\s+(.*))?", entry.strip())
            if command and command[1] in ("quit", "exit"):
                break
            if not (entry.strip() or (self._interactive and self._attached)):
                continue
            try:
                exit_code = (
                    self._obey(command[1], command[2] or "") if command else self._send(entry)
                )
            except KeyboardInterrupt:
                # End the process, or its late answer would be taken for the next question's.
                self._agent.stop()
                exit_code = INTERRUPTED
            # End a script at a bad command, since its later lines count on that command.
            if not self._interactive and (exit_code == INTERRUPTED or (command and exit_code)):
                return exit_code
            self._first_failure = self._first_failure or exit_code
        return 0 if self._interactive else self._first_failure or (_ASKED if self._asked else 0)

    def _process(self) -> AgentProcess | None:
        try:
            return self._agent.current()
        except SetupError as error:
            for problem in error.problems:
                self._screen.error(f"Error: {problem}")
            return None

    def _send(self, text: str) -> int:
        if not (process := self._process()):
            self._screen.error("Your message was not sent. Save a fix, and send it again.")
            return 1
        content, self._attached = Content(text, files=self._attached), []
        outgoing = OutgoingCall(str(self._agent.setup.name), content, self._context, self._user)
        self._last_task = outgoing.task_id
        ending = self._talk.ask(outgoing, process.ended)
        self._asked = ending.exit_code == _ASKED
        saved = self._save(ending.outcome.content.files)
        if self._interactive:
            self._screen.note("")
        return (0 if self._asked else ending.exit_code) or int(not saved)

    def _save(self, files: list[File]) -> bool:
        if files and not self._talk.folder:
            try:
                self._talk.folder = Path(tempfile.mkdtemp(prefix="sam-langgraph-"))
            except OSError:
                self._screen.error("There is no temporary folder to save files in.")
        return self._talk.keep_files(files, self._user)[1]

    def _obey(self, command: str, argument: str) -> int:
        match command:
            case "help":
                self._screen.note(HELP)
            case "new":
                self._context, self._attached, self._asked = uuid.uuid4().hex, [], False
                self._last_task = None
                self._screen.note("New conversation.")
            case "state" | "steps":
                return self._show(command)
            case "attach" if argument:
                try:
                    self._attached.append(read_file(_path(argument)))
                except TaskError as error:
                    self._screen.error(str(error))
                    return 1
                self._screen.note(f"{self._attached[-1].name} goes with your next message.")
            case _:
                self._screen.error(f"The commands are:\n{HELP}")
                return 1
        return 0

    def _show(self, what: str) -> int:
        if not self._last_task:
            self._screen.note("This conversation has no message yet.")
            return 0
        try:
            if what == "steps":
                text = self._talk.loop.run(_stored_steps(self._agent.setup, self._last_task))
            elif process := self._process():
                text = process.ask("state", self._last_task)
            else:
                return 1
        except SetupError as error:
            self._screen.error(str(error))
            return 1
        self._screen.note(text, dim=False)
        return 0

    def _typed(self) -> Iterator[str]:
        with contextlib.suppress(ImportError):
            import readline  # gives input() editing and history

            if "libedit" not in str(readline.__doc__):
                readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
        while True:
            try:
                entry = input("answer> " if self._asked else "you> ")
                while entry.endswith("\\"):
                    entry = entry[:-1] + "\n" + input("...> ")
            except KeyboardInterrupt:
                self._screen.note("\nCtrl-D leaves.")
            except EOFError:
                self._screen.note("")
                return
            else:
                yield entry


async def _stored_steps(setup: Setup, task_id: str) -> str:
    """Reads the database itself, so that the steps show even while the project cannot load."""
    from ..storage import make_administration  # which loads parts of LangGraph

    admin = make_administration(setup.storage, setup.namespace, setup.state_folder)
    async with admin.connected(writes=False):
        turns = await admin.storage(str(setup.name)).turns(task_id)
    return "\n".join(step_lines(turns[-1].steps)) if turns else NOTHING_STORED


def _piped() -> Iterator[str]:
    entry = ""
    with open(sys.stdin.fileno(), encoding="utf-8-sig", errors="replace", closefd=False) as lines:
        for line in lines:
            entry += line.removesuffix("\n")
            if entry.endswith("\\"):
                entry = entry[:-1] + "\n"
            else:
                yield entry
                entry = ""
    yield entry


def _path(text: str) -> Path:
    """As typed, or as a terminal writes a file that is dropped on it."""
    plain = text[1:-1] if text[0] == text[-1] in "'\"" else text.replace("\\ ", " ")
    return Path(os.path.expanduser(plain))  # noqa: PTH111 (Path raises on an unknown user)

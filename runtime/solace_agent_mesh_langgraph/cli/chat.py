"""The chat of the `dev` command."""

import contextlib
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from ..errors import SetupError, TaskError
from ..mesh.pending_call import OutgoingCall
from ..tasks import Content, File
from . import attachments
from .reloading import AgentProcess, ReloadingAgent
from .talk import EXIT_CODES, INTERRUPTED, Talk

HELP = """\
/attach PATH  send a file with the next message
/new          start a new conversation
/state        show the conversation's state
/steps        show what the graph did in the last turn
/help         show this
/quit         leave, as Ctrl-D does
Ctrl-C cancels the running task. A line that ends in \\ goes on in the next."""

_ASKED = EXIT_CODES["input-required"]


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
                self._agent.stop()  # its late answer would be taken for that of the next question
                exit_code = INTERRUPTED
            # What follows a bad command was written for a conversation that is not this one.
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
                    self._attached.append(attachments.read(_path(argument)))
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
        if process := self._process():
            try:
                self._screen.note(process.ask(what, self._last_task), dim=False)
                return 0
            except SetupError as error:
                self._screen.error(str(error))
        return 1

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

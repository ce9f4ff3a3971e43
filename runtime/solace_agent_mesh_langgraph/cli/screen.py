"""Shows a turn in the terminal. Answers go to stdout, and everything else to stderr."""

import re
import shutil
import sys
from typing import Any, TextIO

import click

from ..engine.channel import Delta, Event, Status, ToolCall, ToolResult
from ..jsontext import dump
from ..tasks import Outcome

# What could steer a terminal, reorder a line, or not be encoded.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CLEAR_LINE = "\r\x1b[K"


def harmless(text: str) -> str:
    return _UNSAFE.sub(lambda found: "" if found[0] == "\r" else "\ufffd", text)


def one_line(value: Any, width: int = 200) -> str:
    text = " ".join(harmless(value if isinstance(value, str) else dump(value)).split())
    return text if len(text) <= width else text[: width - 1] + "…"


class Screen:
    def __init__(self) -> None:
        self._out, self._err = sys.stdout, sys.stderr
        self._streamed: list[str] = []
        self._mid_line = False
        self._status_shown = False

    def update(self, event: Event) -> None:
        match event:
            case Delta(text):
                self._streamed.append(text)
                self._say(text)
            case Status(text) if self._err.isatty():
                self.status(text)
            case Status(text):
                self.note(f"· {one_line(text)}")
            case ToolCall(_, name, args):
                self.note(f"→ {one_line(name)} {one_line(args) if args else ''}".rstrip())
            case ToolResult(_, name, result):
                self.note(f"← {one_line(name)} {one_line(result)}")

    def finish(self, outcome: Outcome) -> None:
        """The outcome repeats the streamed answer, so only what is new in it is shown."""
        text, streamed = outcome.content.text, "".join(self._streamed)
        self._streamed.clear()
        if outcome.state not in ("completed", "input-required"):
            self.error(text or f"The task ended as {outcome.state}.")
        elif not (text or streamed):
            self._say("\n".join(dump(value, indent=2) for value in outcome.content.data))
        elif streamed and text.startswith(streamed):
            self._say(text.removeprefix(streamed))
        elif "".join(text.split()) not in "".join(streamed.split()):
            self.settle()
            self._say(text)
        self.settle()

    def status(self, text: str) -> None:
        """A line that the next output replaces. Only a terminal gets it."""
        if self._err.isatty():
            self._make_room()
            # Wide characters take two columns, and a line that wraps cannot be cleared.
            columns = (shutil.get_terminal_size().columns - 1) // (1 if text.isascii() else 2)
            self._write(self._err, click.style(one_line(text, columns), dim=True))
            self._status_shown = True

    def note(self, text: str, **style: Any) -> None:
        self._make_room()
        self._write(self._err, click.style(harmless(text), **style or {"dim": True}) + "\n")

    def error(self, text: str) -> None:
        self.note(text, fg="red")

    def settle(self) -> None:
        """Leaves the cursor at the start of an empty line."""
        self._clear_status()
        if self._mid_line:
            self._say("\n")

    def _make_room(self) -> None:
        """A redirected answer keeps its own line breaks, and no others."""
        self._clear_status()
        if self._out.isatty():
            self.settle()

    def _say(self, text: str) -> None:
        if text := harmless(text):
            self._clear_status()
            self._write(self._out, text)
            self._mid_line = not text.endswith("\n")

    def _clear_status(self) -> None:
        if self._status_shown:
            self._status_shown = False
            self._write(self._err, _CLEAR_LINE)

    def _write(self, stream: TextIO, text: str) -> None:
        click.echo(text, stream, nl=False)

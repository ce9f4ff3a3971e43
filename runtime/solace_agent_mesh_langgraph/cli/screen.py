"""Shows a turn in the terminal: as it happens, or later as a list of its steps.

Answers go to stdout, and everything else to stderr. An agent's text is made harmless first.
"""

import re
import shutil
import sys
from collections.abc import Iterator
from typing import Any

import click

from ..engine.channel import Delta, Event, Status, ToolCall, ToolResult
from ..jsontext import dump
from ..tasks import Outcome, StepRecord, Steps

# Characters that could steer a terminal, reorder a line, or fail to be encoded.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CLEAR_LINE = "\r\x1b[K"
_HEADING = f"{'START':>8} {'TOOK':>8}  STEP"
_INDENT = " " * 26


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
        """Shows what is new in the outcome, whose text repeats the streamed answer."""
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
            click.echo(click.style(one_line(text, columns), dim=True), self._err, nl=False)
            self._status_shown = True

    def note(self, text: str, **style: Any) -> None:
        self._make_room()
        click.echo(
            click.style(harmless(text), **style or {"dim": True}) + "\n", self._err, nl=False
        )

    def error(self, text: str) -> None:
        self.note(text, fg="red")

    def settle(self) -> None:
        """Leaves the cursor at the start of an empty line."""
        self._clear_status()
        if self._mid_line:
            self._say("\n")

    def _make_room(self) -> None:
        """Starts a new line for a note, but adds no line break to a redirected answer."""
        self._clear_status()
        if self._out.isatty():
            self.settle()

    def _say(self, text: str) -> None:
        if text := harmless(text):
            self._clear_status()
            click.echo(text, self._out, nl=False)
            self._mid_line = not text.endswith("\n")

    def _clear_status(self) -> None:
        if self._status_shown:
            self._status_shown = False
            click.echo(_CLEAR_LINE, self._err, nl=False)


def step_lines(steps: Steps) -> Iterator[str]:
    """A stored turn's steps as a table, in lines that are safe to print."""
    yield _HEADING if steps.kept else "No steps are stored."
    number = 0
    for step in steps.kept:
        if left_out := step.number - number - 1:
            yield f"{_INDENT}… {left_out:,} steps are left out"
        number = step.number
        yield f"{step.start:7.3f}s {step.seconds:7.3f}s  {step.kind:7}{_title(step)}"
        for mark, text in (("←", step.input), ("→", step.output)):
            if text:
                yield f"{_INDENT}{mark} {one_line(text, 300)}"
    yield from harmless(steps.traceback).splitlines()


def _title(step: StepRecord) -> str:
    facts = [one_line(f"{step.within}/{step.name}" if step.within else step.name, 500)]
    if step.input_tokens or step.output_tokens:
        facts.append(f"{step.input_tokens:,} tokens in, {step.output_tokens:,} out")
    if step.state != "done":
        facts.append(step.state.upper())
    return "  ".join(facts)

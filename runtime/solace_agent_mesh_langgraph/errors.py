"""Errors whose text is written for the person who has to act on it."""

import re


class SetupError(RuntimeError):
    """The agent cannot start or go on. Each problem names its cause and its fix."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class Unreachable(SetupError):
    """A server is away, and has refused nothing. The same attempt may succeed later."""


class TaskError(Exception):
    """A task cannot be done. The text is safe to show to the caller."""


class Unavailable(Exception):
    """The same request may succeed in a moment, here or on another replica."""


class Busy(Unavailable):
    """This replica has all the work that it may take."""


def without_numbers(error: Exception) -> str:
    """The error's text without ports or session ids, to tell a repeated failure from a new one."""
    return re.sub(r"\d+", "", str(error))


def install_command(extra: str) -> str:
    """The pip command for an extra. It names the extra's packages, since no index has ours."""
    from importlib.metadata import requires

    listed = (line.partition(";") for line in requires("solace-agent-mesh-langgraph") or ())
    packages = [f'"{name.strip()}"' for name, _, marker in listed if f"'{extra}'" in marker]
    return " ".join(["pip install", *packages])

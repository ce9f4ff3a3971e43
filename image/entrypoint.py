#!/opt/venv/bin/python
"""Runs a `sam-langgraph` command in this process, or becomes any other command."""

import os
import signal
import sys

REPAIR = (
    "An installer removed or changed a package that the runtime needs. In the Dockerfile, give "
    "`uv sync` the flag --inexact, and add `RUN fit-runtime` after the last install."
)

try:
    import click

    from solace_agent_mesh_langgraph.cli import main
    from solace_agent_mesh_langgraph.errors import SetupError
    from solace_agent_mesh_langgraph.settings.environment import prepare_environment
except ImportError as error:
    sys.exit(f"{error}. {REPAIR}")


def become(command: list[str]) -> None:
    try:
        prepare_environment(None)
    except SetupError as error:
        sys.exit(str(error))
    # Python ignores these two, and the command would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"Cannot run {command[0]!r}: {error.strerror}. Try --help.", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def dispatch(arguments: list[str]) -> None:
    context = click.Context(main, **main.context_settings)
    own_flags = [flag for option in main.get_params(context) for flag in option.opts]
    match arguments:
        case ["sam-langgraph", *rest]:
            main(rest, "sam-langgraph")
        case [first, *_] if first in (*main.list_commands(context), *own_flags):
            main(arguments, "sam-langgraph")
        case [first, *_] if not first.startswith("-"):
            become(arguments)
        case _:
            main(["run", *arguments], "sam-langgraph")


if __name__ == "__main__":
    try:
        dispatch(sys.argv[1:])
    except ImportError as error:  # the agent's own imports are reported as a SetupError
        error.add_note(REPAIR)
        raise

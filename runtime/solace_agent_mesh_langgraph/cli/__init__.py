"""The `sam-langgraph` command. Each subcommand loads only when it is used."""

import io
import sys
from importlib import import_module
from typing import Any

import click

from ..errors import SetupError

_COMMANDS = (
    "init",
    "dev",
    "check",
    "run",
    "send",
    "agents",
    "tasks",
    "erase",
    "queue",
    "backup",
    "broker",
    "health",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f".{cmd_name}", __name__), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # whose code page may lack a character
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except SetupError as error:
            for problem in error.problems:
                click.echo(f"Error: {problem}", err=True)
            ctx.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="solace-agent-mesh-langgraph", prog_name="sam-langgraph")
def main() -> None:
    """Run a LangGraph graph as an A2A agent on Solace Agent Mesh.

    \b
    To try it, with no broker and no key:
      sam-langgraph init my_agent
      sam-langgraph dev my_agent
    """

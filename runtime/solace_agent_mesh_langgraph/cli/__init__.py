"""The `sam-langgraph` command. A subcommand's module is imported only when it is used."""

import io
import sys
from importlib import import_module
from typing import Any

import click

from ..errors import SetupError

# Each command's module, and its line in `--help`, which thus has to import none of them.
_COMMANDS = {
    "init": (".init", "Add what DIR lacks to be an agent with an image of its own."),
    "dev": (".dev", "Chat with the agent in DIR, over a broker of its own."),
    "check": (".check", "Report every problem in the graph, card and settings."),
    "run": (".container", "Serve the agent in DIR until SIGTERM or Ctrl-C."),
    "send": (".calling", "Send TEXT to any agent on the mesh."),
    "agents": (".calling", "List the agents on the mesh, as they announce themselves."),
    "tasks": (".database", "List, show and cancel the tasks that agents have stored."),
    "erase": (".erase", "Remove what the agents have stored about a user."),
    "queue": (".queue", "Manage an agent's queue on the broker."),
    "backup": (".database", "Copy the embedded databases, while their agents run."),
    "broker": (".broker", "Run a local broker for development."),
    "health": (".container", "Exit 0 if the agent on this machine is alive."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, _ = _COMMANDS[cmd_name]
        command: click.Command = getattr(import_module(module, __name__), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        # Escape a character that the terminal's code page lacks, in place of failing on it.
        if isinstance(sys.stdout, io.TextIOWrapper):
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

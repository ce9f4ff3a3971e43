"""The `run` command."""

from pathlib import Path

import click

from . import options


@click.command()
@options.directory
def run(directory: Path | None) -> None:
    """Serve the agent in DIR until SIGTERM or Ctrl-C.

    DIR defaults to AGENT_DIR, or else the current folder. Settings come from the environment,
    then from DIR/.env.
    """
    from ..process import run_directory

    run_directory(directory)

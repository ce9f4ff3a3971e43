"""The `run` command."""

import gc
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
    gc.disable()  # importing makes little garbage, and looking for it takes a tenth of the start
    from ..telemetry.logs import start_logs

    start_logs()  # first, because some releases of LangGraph warn as they are imported
    from ..app.process import run_directory

    gc.freeze()
    gc.enable()
    run_directory(directory)

"""The commands that a container runs: `run`, and `health` beside it.

`health` runs every few seconds, so the top of this module imports very little.
"""

import gc
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import click

from ..agent.project import load_environment
from ..errors import SetupError
from ..settings.environment import env_str
from . import options

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@click.command()
@options.directory
def run(directory: Path | None) -> None:
    """Serve the agent in DIR until SIGTERM or Ctrl-C.

    DIR defaults to AGENT_DIR, or else the current folder. Settings come from the environment,
    then from DIR/.env.
    """
    # Import with the collector off: there is little garbage, and it takes a tenth of the start.
    gc.disable()
    from ..telemetry.logs import start_logs

    start_logs()  # first, because some releases of LangGraph warn as they are imported
    from ..app.process import run_directory

    gc.freeze()
    gc.enable()
    run_directory(directory)


@click.command()
def health() -> None:
    """Exit 0 if the agent on this machine is alive.

    Asks /healthz on SAM_HTTP_PORT (default 10000), and never through a proxy.
    """
    load_environment(None)
    host, port = env_str("SAM_HTTP_HOST", "127.0.0.1"), env_str("SAM_HTTP_PORT", "10000").strip()
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise SetupError(f"SAM_HTTP_PORT={port!r}: give the port that the agent listens on.")
    try:
        connection = HTTPConnection(_LOOPBACK.get(host, host), int(port), timeout=5)
        connection.request("GET", "/healthz")
        status = connection.getresponse().status
    except (OSError, HTTPException) as error:
        raise click.ClickException(f"No answer from /healthz on port {port}: {error}") from None
    if status != 200:
        raise click.ClickException(f"/healthz on port {port} answered {status}.")
    click.echo("ok")

"""The `health` command. It runs every few seconds in a container, so it imports little."""

from http.client import HTTPConnection, HTTPException

import click

from ..agent.project import load_environment
from ..errors import SetupError
from ..settings.environment import env_str

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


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

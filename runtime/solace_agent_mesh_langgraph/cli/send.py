"""The `send` command."""

import json
import shlex
import sys
import uuid
from pathlib import Path
from typing import Any

import click

from ..errors import TaskError
from . import options


@click.command()
@click.argument("agent")
@click.argument("text", default="")
@click.option("--context", metavar="ID", help="Go on with this conversation. [default: a new one]")
@click.option(
    "--file",
    "paths",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Attach a file. Repeatable.",
)
@click.option("--data", multiple=True, metavar="JSON", help="Add a JSON object. Repeatable.")
@click.option("--save", type=options.FOLDER, metavar="DIR", help="Save the agent's files here.")
@click.option("--json", "wants_json", is_flag=True, help="Print the reply as one JSON object.")
@click.option(
    "--timeout", type=options.Seconds(), default=600, show_default=True, help="Cancel after this."
)
@click.option(
    "--wait", type=options.Seconds(), help="How long to wait for the agent's card. [default: 12]"
)
@options.user
@options.settings_directory
def send(
    agent: str,
    text: str,
    context: str | None,
    paths: tuple[Path, ...],
    data: tuple[str, ...],
    save: Path | None,
    wants_json: bool,
    timeout: float,
    wait: float | None,
    user: str,
    directory: Path | None,
) -> None:
    """Send TEXT to any agent on the mesh.

    The answer streams to stdout, and progress goes to stderr. A TEXT of - is read from stdin.

    \b
    Exit codes:
      0 completed   1 failed          2 bad usage   3 the agent asks a question
      4 canceled    5 no such agent   124 timeout   130 Ctrl-C
    """
    from ..files import make_artifacts
    from ..mesh.pending_call import OutgoingCall
    from ..tasks import Content
    from . import attachments, mesh
    from .background import Background
    from .screen import Screen
    from .talk import Talk, as_json

    if text == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig", "replace").rstrip("\r\n")
    if not (text.strip() or data or paths):
        raise click.UsageError("There is nothing to send. Give TEXT, --data or --file.")
    try:
        content = Content(text, [*map(_object, data)], [*map(attachments.read, paths)])
    except TaskError as error:
        raise click.BadParameter(str(error), param_hint="--file") from None
    config, screen, background = mesh.read_config(directory), Screen(), Background()
    namespace = config.mesh.namespace
    artifacts = make_artifacts(config.files, namespace) if save else None
    outgoing = OutgoingCall(agent, content, context or uuid.uuid4().hex, user)
    with background.entered(mesh.joined(config.broker, namespace)) as client:
        talk = Talk(background, client, screen, artifacts, save, not wants_json, timeout, wait)
        ending = talk.ask(outgoing)
        files, saved = talk.keep_files(ending.outcome.content.files, user)
    if wants_json:
        click.echo(json.dumps(as_json(outgoing, ending.outcome, files), indent=2))
    elif ending.outcome.state == "input-required":
        screen.note(f"To answer, send again with --context {shlex.quote(outgoing.context_id)}")
    sys.exit(ending.exit_code or int(not saved))


def _object(text: str) -> Any:
    from ..jsontext import parse

    try:
        value = parse(text)
    except ValueError as error:
        raise click.BadParameter(f"not JSON: {error}", param_hint="--data") from None
    if not isinstance(value, dict):
        raise click.BadParameter('give an object, such as {"city": "Lyon"}', param_hint="--data")
    return value

"""The `backup` command."""

from pathlib import Path

import click

from ..errors import SetupError
from . import options
from .database import read_settings


@click.command()
@click.argument("target", metavar="FOLDER", type=options.FOLDER)
@options.settings_directory
def backup(target: Path, directory: Path | None) -> None:
    """Copy the embedded databases in AGENT_STATE_DIR to FOLDER, while their agents run.

    To restore them, put the copies in an empty AGENT_STATE_DIR.
    """
    from ..storage.sqlite import files

    settings, folder = read_settings(directory)
    if settings.database_url:
        raise SetupError(
            "With SAM_DATABASE_URL the agent's data is in Postgres. Back it up with: "
            'pg_dump --format=custom --file=agents.dump "$SAM_DATABASE_URL"'
        )
    for path in files.agents_in(folder).values():
        files.back_up(path, target / path.name)
        click.echo(target / path.name)

"""Connects an operator's command to the agents' database. It imports no graph."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from ..concurrency import new_event_loop
from ..settings.environment import env_str

if TYPE_CHECKING:
    from ..settings.storage import StorageSettings
    from ..storage.administration import Administration

T = TypeVar("T")


def some_text(text: str) -> str:
    """An empty one is more likely an unset variable than a wish."""
    if not text or text != text.encode(errors="replace").decode():
        raise click.BadParameter("It is empty, or is not valid text.")
    return text


agent_option = click.option(
    "--agent", type=some_text, metavar="NAME", help="Only this agent, not all of the namespace."
)
json_option = click.option("--json", "wants_json", is_flag=True, help="Print the result as JSON.")


def read_settings(directory: Path | None) -> tuple["StorageSettings", Path]:
    """Gives the folder of the embedded databases too."""
    from ..agent.project import load_environment
    from ..settings.storage import StorageSettings

    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    load_environment(directory)
    settings = StorageSettings.from_env()
    return settings, settings.folder(directory or Path(env_str("AGENT_DIR", ".")))


def administer(
    directory: Path | None, work: Callable[["Administration"], Awaitable[T]], *, writes: bool
) -> T:
    from ..settings.serving import MeshSettings
    from ..storage import make_administration

    settings, folder = read_settings(directory)
    namespace = MeshSettings.from_env().namespace

    async def connected() -> T:
        administration = make_administration(settings, namespace, folder)
        async with administration.connected(writes=writes):
            return await work(administration)

    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(connected())


def echo_json(value: object) -> None:
    """In ASCII, so that no stored text can steer a terminal."""
    click.echo(json.dumps(value, indent=2))

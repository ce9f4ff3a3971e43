"""The `dev` command."""

import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..agent.project import read_project
from ..errors import SetupError
from ..settings.environment import env_str, read_environment
from . import options

if TYPE_CHECKING:
    from ..mesh.client import MeshClient


@click.command()
@options.directory
@click.option(
    "--save",
    type=options.FOLDER,
    metavar="DIR",
    help="Save the agent's files here. [default: a temporary folder]",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    help="The broker's port, so that other agents can join. [default: a free one]",
)
@options.user
@click.option("-v", "--verbose", is_flag=True, help="Show the agent's log, not only its warnings.")
def dev(directory: Path | None, save: Path | None, port: int, user: str, verbose: bool) -> None:
    """Chat with the agent in DIR, over a broker of its own.

    A saved edit takes effect with your next message, and the chat goes on.

    It reads DIR/.env, but leaves aside its broker, queue, database, file store and HTTP settings.
    If AGENT_GRAPH names several graphs, all of them run, and the chat is with the first.

    Piped input is one message a line, and only the answers go to stdout. The exit code is then 1
    if a task failed, 3 if a question is left open, and 4 if a task was canceled.
    """
    from ..devbroker import DevBroker
    from ..settings.broker import BrokerSettings
    from ..settings.serving import MeshSettings
    from .background import Background
    from .chat import Chat
    from .dev_setup import Setup
    from .mesh import joined
    from .reloading import ReloadingAgent, temporary_state
    from .screen import Screen
    from .talk import INTERRUPTED, Talk

    directory = directory or Path(env_str("AGENT_DIR", "."))
    if not directory.is_dir():
        raise SetupError(f"{directory} is not a folder. Name the agent's folder, or set AGENT_DIR.")
    # Each of the agent's processes reads .env anew, so it stays out of this one's environment.
    variables = read_environment(directory, read_project(directory).env)
    namespace = MeshSettings.from_env(variables).namespace
    screen, background = Screen(), Background()

    @asynccontextmanager
    async def own_mesh() -> AsyncIterator[tuple[str, "MeshClient"]]:
        async with DevBroker(port=port) as broker:
            login = BrokerSettings.model_validate({"url": broker.url}).properties()
            async with joined(login, namespace) as client:
                yield broker.url, client

    try:
        with temporary_state() as folder, background.entered(own_mesh()) as (url, client):
            level = logging.INFO if verbose else logging.WARNING
            agent = ReloadingAgent(Setup(directory, folder, url, namespace, level), screen)
            try:
                exit_code = Chat(Talk(background, client, screen, folder=save), agent, user).run()
            finally:
                agent.stop()
    except KeyboardInterrupt:
        exit_code = INTERRUPTED
    finally:
        screen.settle()
    sys.exit(exit_code)

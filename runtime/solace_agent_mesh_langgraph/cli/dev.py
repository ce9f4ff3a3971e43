"""The `dev` command."""

import logging
import os
import sys
from pathlib import Path

import click

from ..agent.project import load_environment
from . import options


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

    It reads DIR/.env, but leaves aside its broker, queue, database, file store and HTTP settings.
    If AGENT_GRAPH names several graphs, all of them run, and the chat is with the first.

    Piped input is one message a line, and only the answers go to stdout. The exit code is then 1
    if a task failed, 3 if a question is left open, and 4 if a task was canceled.
    """
    from .background import Background
    from .chat import Chat
    from .sandbox import ScreenLog, sandbox
    from .screen import Screen, one_line
    from .talk import INTERRUPTED, Talk

    load_environment(directory)
    screen, background = Screen(), Background()
    level = logging.INFO if verbose else logging.WARNING
    logging.basicConfig(level=level, handlers=[ScreenLog(screen)])
    logging.captureWarnings(True)
    if not sys.stdin.isatty():
        sys.stdout = sys.stderr  # what the agent prints is no part of its answers
    try:
        screen.status("Starting…")
        with background.entered(sandbox(directory, port)) as (agent, client, url):
            if sys.stdin.isatty():
                screen.note(f"{agent.name}: {one_line(agent.card['description'])}", bold=True)
                screen.note(f"On a development broker at {url}. /help lists the commands.\n")
            talk = Talk(background, client, screen, folder=save)
            exit_code = Chat(talk, agent.name, user).run()
    except KeyboardInterrupt:
        exit_code = INTERRUPTED
    finally:
        screen.settle()
    sys.stdout.flush()
    os._exit(exit_code)  # a normal exit would wait for a canceled sync node

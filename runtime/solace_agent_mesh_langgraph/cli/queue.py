"""The `queue remove` command, which clears a retired agent off the broker."""

import asyncio
import contextlib
import sys
from collections import Counter
from pathlib import Path

import click

from ..agent.card import mesh_name
from ..errors import SetupError
from ..mesh.client import Directory
from ..mesh.common import Topics
from ..mesh.lock import AgentLock
from ..mesh.solace import Connection, Message, QueueMissing, QueueSpec
from ..settings.serving import MeshSettings
from . import options
from .calling import read_config

MOST_COUNTED = 1000


@click.group()
def queue() -> None:
    """Manage an agent's queue on the broker."""


@queue.command()
@options.directory
@click.option("--agent", metavar="NAME", help="The agent's name, so that no graph is imported.")
@click.option("--force", is_flag=True, help="Discard the messages that wait on the queue.")
def remove(directory: Path | None, agent: str | None, force: bool) -> None:
    """Remove the durable queue and the locks of the agent in DIR.

    Exits 1 and removes nothing if the agent is running, or if messages wait for it.
    """
    asyncio.run(_remove_all(directory, agent, force=force))


async def _remove_all(directory: Path | None, agent: str | None, *, force: bool) -> None:

    config = read_config(directory)
    agents = [mesh_name(agent)] if agent is not None else await _agents_in(directory)
    connection = Connection(config.broker)
    await connection.open()
    try:
        async with contextlib.AsyncExitStack() as locks:
            for name in agents:
                await _lock(connection, config.mesh, name, locks)
                await _check_unused(connection, config.mesh, name, force=force)
            for name in agents:
                await _remove(connection, config.mesh, name)
    finally:
        await connection.close(0)


async def _agents_in(directory: Path | None) -> list[str]:
    from ..app.process import load  # which imports LangGraph

    with contextlib.redirect_stdout(sys.stderr):
        agents, _ = await load(directory, for_callers=False)
        for agent in agents:
            await agent.resources.aclose()
    return [agent.name for agent in agents]


async def _lock(
    connection: Connection, settings: MeshSettings, agent: str, held: contextlib.AsyncExitStack
) -> None:

    lock = AgentLock(connection, settings.queues_for(agent), is_replica=False, create=False)
    held.push_async_callback(lock.release)
    if await lock.try_acquire():
        raise _running(agent)


async def _check_unused(
    connection: Connection, settings: MeshSettings, agent: str, *, force: bool
) -> None:
    """Fails if the agent announces itself, or if messages wait for it.

    It takes the messages and gives them back, since a client cannot ask how much a queue holds.
    """

    topics, name = Topics(settings.namespace), settings.queues_for(agent).durable
    waiting, cards = Counter[str](), Directory()

    def count(message: Message) -> None:
        is_event = message.topic.startswith(topics.session_events)
        waiting["events" if is_event else "requests"] += 1

    spec = QueueSpec(name, shared=True, create=False)
    try:
        consumer = await connection.consume(spec, [], count, MOST_COUNTED)
    except QueueMissing:
        return
    # Listen for the card, since SAM's own agents run without holding a lock.
    await connection.subscribe(
        [topics.cards], lambda card: cards.hear(card.payload, card.properties)
    )
    await asyncio.sleep(settings.discovery_interval + 1)
    await consumer.close()
    if cards.get(agent):
        raise _running(agent)
    if waiting and not force:
        raise SetupError(
            f"Messages wait on the queue {name!r}: at least {waiting['requests']} requests, and "
            f"{waiting['events']} events such as the deletion of a chat. Start the agent to have "
            "them handled, or add --force to discard them."
        )


async def _remove(connection: Connection, settings: MeshSettings, agent: str) -> None:

    names = settings.queues_for(agent)
    for name in (names.durable, names.replicas, names.lock):
        try:
            await connection.delete_queue(name)
            click.echo(f"Removed the queue {name!r}.")
        except QueueMissing as missing:
            if name == names.durable:
                click.echo(missing)


def _running(agent: str) -> SetupError:
    return SetupError(f"{agent} is running. Stop every copy of it, and run the command again.")

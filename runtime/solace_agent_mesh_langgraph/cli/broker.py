"""The `broker` command."""

import asyncio
import logging
from typing import Any

import click

from ..app import signals
from ..devbroker import DevBroker
from ..devbroker.router import Options
from ..errors import SetupError

PEM_FILE = click.Path(exists=True, dir_okay=False)
WIRE_NUMBER = click.IntRange(1, 2**31 - 1)


@click.command(context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", help="Address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=55555, help="Port; 0 takes a free one."
)
@click.option("--tls-cert", type=PEM_FILE, help="Serve tcps:// and wss:// with this certificate.")
@click.option("--tls-key", type=PEM_FILE, help="The certificate's key, if in a file of its own.")
@click.option("--tls-client-ca", type=PEM_FILE, help="Admit client certificates from this CA.")
@click.option("--user", help="Admit this user name.")
@click.option("--password", help="Admit this password.")
@click.option("--token", "tokens", multiple=True, help="Admit this OAuth2 token. Repeatable.")
@click.option(
    "--queue",
    "queues",
    type=(str, str),
    multiple=True,
    metavar="NAME TOPIC",
    help="Provision a durable, non-exclusive queue with a subscription. Repeatable.",
)
@click.option("--exclusive-queues", is_flag=True, help="Provision those queues as exclusive.")
@click.option(
    "--forbid-queues",
    type=click.Choice(["durable", "all"]),
    help="Forbid clients to create such queues, and to change provisioned ones.",
)
@click.option(
    "--refuse-publish",
    multiple=True,
    metavar="TOPIC",
    help="Reject messages to this topic or wildcard. Repeatable.",
)
@click.option(
    "--refuse-count", type=click.IntRange(0), metavar="N", help="Reject only the first N of them."
)
@click.option(
    "--refuse-subscribe",
    multiple=True,
    metavar="TOPIC",
    help="Reject subscriptions that match this topic or wildcard. Repeatable.",
)
@click.option(
    "--refuse-unmatched", is_flag=True, help="Reject guaranteed messages that match no queue."
)
@click.option(
    "--max-message-size",
    type=WIRE_NUMBER,
    default=Options.max_message_size,
    metavar="BYTES",
    help="Largest message.",
)
@click.option(
    "--queue-quota",
    type=click.IntRange(1),
    default=Options.queue_quota,
    metavar="BYTES",
    help="The most that one queue may hold.",
)
@click.option(
    "--total-quota",
    type=click.IntRange(1),
    default=Options.total_quota,
    metavar="BYTES",
    help="What all queues may hold together.",
)
@click.option(
    "--max-unacked",
    type=WIRE_NUMBER,
    default=Options.max_unacked,
    metavar="N",
    help="Unacknowledged messages for each consumer.",
)
@click.option(
    "--missed-keepalives",
    type=click.IntRange(0),
    default=Options.missed_keepalives,
    metavar="N",
    help="Drop a client that is silent for N of its keep-alive intervals; 0 never does.",
)
@click.option(
    "--linger",
    type=click.FloatRange(0),
    default=Options.linger,
    metavar="SECONDS",
    help="How long a temporary queue outlives a lost connection.",
)
@click.option("--respect-ttl", is_flag=True, help="Expire messages on every queue.")
def broker(queues: tuple[tuple[str, str], ...], **options: Any) -> None:
    """Run a local broker for development.

    It serves the real Solace client over tcp:// and ws:// on one port, and keeps everything in
    memory. It is not for production.

    Any login is accepted, unless you give --user, --password, --token or --tls-client-ca.
    """
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    subscriptions: dict[str, list[str]] = {}
    for name, topic in queues:
        subscriptions.setdefault(name, []).append(topic)
    try:
        asyncio.run(_serve(DevBroker(queues=subscriptions, **options)))
    except SetupError as error:
        raise click.ClickException(str(error)) from None


async def _serve(server: DevBroker) -> None:
    with signals.exiting_at_once(), signals.draining(stop := asyncio.Event()):
        async with server:
            websocket_url = server.url.replace("tcp", "ws", 1)
            click.echo(f"Development broker listening on {server.url} and {websocket_url}")
            await stop.wait()

"""The `agents` command."""

import json
import time
from pathlib import Path

import click

from . import options


@click.command()
@click.option(
    "--wait",
    type=options.Seconds(),
    default=11,
    show_default=True,
    help="How long to listen. SAM 1.28 announces an agent every 10 s, and SAM 2 every 60.",
)
@click.option("--json", "wants_json", is_flag=True, help="Print the whole cards as a JSON list.")
@options.settings_directory
def agents(wait: float, wants_json: bool, directory: Path | None) -> None:
    """List the agents on the mesh, as they announce themselves.

    Exits 1 if there are none.
    """
    from . import mesh
    from .background import Background
    from .screen import Screen, one_line

    config, screen, background = mesh.read_config(directory), Screen(), Background()
    shown: set[str] = set()
    with background.entered(mesh.joined(config.broker, config.mesh.namespace)) as client:

        async def heard() -> list[dict[str, object]]:
            return client.directory.cards()

        while True:
            left = wait - client.directory.age
            cards = background.start(heard()).result()
            for card in [] if wants_json else cards:
                if (name := one_line(card["name"])) not in shown:
                    shown.add(name)
                    screen.settle()
                    click.echo(f"{name:24}  {one_line(card.get('description', ''))}".rstrip())
            if left <= 0:
                break
            screen.status(f"Listening for {left:.0f} s more…")
            time.sleep(min(left, 0.25))
    screen.settle()
    if wants_json:
        click.echo(json.dumps(cards, indent=2))
    if not (cards or shown):
        raise click.ClickException(mesh.NOBODY)

"""Parameters that several commands share."""

import math
from pathlib import Path
from typing import Any

import click

FOLDER = click.Path(file_okay=False, path_type=Path)


class Seconds(click.FloatRange):
    name = "seconds"

    def __init__(self) -> None:
        super().__init__(0, min_open=True)

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        seconds: float = super().convert(value, param, ctx)
        if not math.isfinite(seconds):
            self.fail(f"{value!r} is not a number of seconds.", param, ctx)
        return seconds


def some_text(text: str) -> str:
    """Refuses an empty text, which most likely comes from an unset shell variable."""
    if not text or text != text.encode(errors="replace").decode():
        raise click.BadParameter("It is empty, or is not valid text.")
    return text


directory = click.argument("directory", metavar="[DIR]", type=FOLDER, required=False)
settings_directory = click.option(
    "--dir", "directory", type=FOLDER, metavar="DIR", help="Read DIR/.env instead of ./.env."
)
user = click.option(
    "--user", default="sam_dev_user", show_default=True, help="The user to speak as."
)
only_agent = click.option(
    "--agent", type=some_text, metavar="NAME", help="Only this agent, not all of the namespace."
)
json_result = click.option("--json", "wants_json", is_flag=True, help="Print the result as JSON.")

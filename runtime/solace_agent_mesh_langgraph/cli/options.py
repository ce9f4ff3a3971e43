"""Parameters that several commands share."""

import math
from pathlib import Path
from typing import Any

import click

FOLDER = click.Path(file_okay=False, path_type=Path)

directory = click.argument("directory", metavar="[DIR]", type=FOLDER, required=False)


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


settings_directory = click.option(
    "--dir", "directory", type=FOLDER, metavar="DIR", help="Read DIR/.env instead of ./.env."
)
user = click.option(
    "--user", default="sam_dev_user", show_default=True, help="The user to speak as."
)

"""Brings an agent's embedded database into Postgres."""

from pathlib import Path

from .database import Database


class Move:
    is_waiting = False

    def __init__(self, path: Path | None, agent: str) -> None: ...

    async def run(self, database: Database) -> None: ...

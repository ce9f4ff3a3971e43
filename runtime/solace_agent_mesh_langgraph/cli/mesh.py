"""Connects a command to the mesh, as a caller."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from ..agent.project import load_environment
from ..mesh.client import MeshClient
from ..mesh.solace import Connection
from ..settings.config import Config
from ..settings.http import HttpSettings
from ..settings.serving import AuthSettings, EngineSettings, ProcessSettings
from ..settings.storage import StorageSettings

NAME = "sam-langgraph"
NOBODY = "No agent has announced itself. Check SOLACE_BROKER_URL and SAM_NAMESPACE."


def read_config(directory: Path | None) -> Config:
    """Reads only a caller's settings, so that a mistake in an agent's does not stop it."""
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    load_environment(directory)
    return Config.from_env(
        process=ProcessSettings.model_construct(),
        engine=EngineSettings.model_construct(),
        http=HttpSettings.model_construct(),
        auth=AuthSettings.model_construct(),
        storage=StorageSettings.model_construct(),
    )


@asynccontextmanager
async def joined(broker: dict[str, Any], namespace: str) -> AsyncIterator[MeshClient]:
    connection = Connection(broker)
    await connection.open()
    try:
        yield await MeshClient(connection, namespace, NAME).started()
    finally:
        await connection.close(2)

"""An agent and a broker of its own, in this process, cut off from the real deployment."""

import logging
import os
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..agent import Agent
from ..devbroker import DevBroker
from ..mesh.client import MeshClient
from ..process import load
from ..runtime import Runtime
from ..settings.auth import AuthSettings
from ..settings.broker import BrokerSettings
from ..settings.files import FileSettings
from ..settings.storage import StorageSettings
from .mesh import joined
from .screen import Screen

_LEFT_ASIDE = ("SAM_QUEUE_", "SAM_HTTP_", "SAM_PUBLIC_URL")
_FORCED = {
    "SAM_TRANSPORTS": "solace",
    "SAM_QUEUE_TYPE": "temporary",
    "SAM_SHOW_ERROR_DETAILS": "true",
    "SAM_SHUTDOWN_GRACE_SECONDS": "0",
    "SAM_DISCOVERY_INTERVAL_SECONDS": "1",
}


@asynccontextmanager
async def sandbox(
    directory: Path | None, port: int
) -> AsyncIterator[tuple[Agent, MeshClient, str]]:
    """Gives the first agent, a client on its mesh, and the broker's URL."""
    for name in [name for name in os.environ if name.startswith(_LEFT_ASIDE)]:
        del os.environ[name]
    os.environ.update(_FORCED)
    async with DevBroker(port=port) as broker:
        login = BrokerSettings.model_validate({"url": broker.url}).properties()
        agents, config = await load(
            directory,
            for_callers=False,
            broker=login,
            storage=StorageSettings.model_construct(),
            files=FileSettings.model_construct(),
            auth=AuthSettings.model_construct(),  # no gateway signs for this chat
        )
        # Whoever runs the agent on their own machine has every scope.
        agents = [replace(agent, required_scopes=()) for agent in agents]
        # The client joins first, so that it hears the agent's first card.
        async with joined(login, config.mesh.namespace) as client:
            runtime = Runtime(agents, config, durable=False)
            await runtime.start()
            try:
                yield agents[0], client, broker.url
            finally:
                await runtime.stop()


class ScreenLog(logging.Handler):
    """Puts the log between the lines of the chat, with only the user's part of a traceback."""

    def __init__(self, screen: Screen) -> None:
        super().__init__()
        self._screen = screen
        self.setFormatter(_OwnFrames("%(levelname)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        self._screen.note(self.format(record))


class _OwnFrames(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        report = traceback.TracebackException(*ei)
        libraries = (Path(__file__).parents[1], Path(os.__file__).parent)
        report.stack[:] = [
            frame
            for frame in report.stack
            if "site-packages" not in frame.filename
            and not any(map(Path(frame.filename).is_relative_to, libraries))
        ] or report.stack
        return "".join(report.format()).rstrip()

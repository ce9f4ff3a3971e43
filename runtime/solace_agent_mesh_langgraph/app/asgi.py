"""The agent as an ASGI app, for a server or an app that the user runs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Unpack

from starlette.responses import PlainTextResponse
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from ..agent.definition import Agent
from ..errors import SetupError
from ..settings.config import Config
from ..settings.environment import read_environment
from ..settings.http import HttpSettings
from ..settings.serving import ProcessSettings
from . import signals
from .embedding import Card, GraphOptions, agent_builder
from .runtime import Runtime

log = logging.getLogger(__name__)

START_SECONDS = 30  # that a request waits for the agent to start


def create_app(graph: object, card: Card = None, **options: Unpack[GraphOptions]) -> "AgentApp":
    """An ASGI app that speaks A2A, with the settings of the environment and `.env`.

    It changes nothing in its host: no variable, signal handler or executor.
    """
    environ = read_environment(Path())
    process = ProcessSettings.from_env(environ, transports="http")
    http = HttpSettings.from_env(environ, host=None, port=None)  # the host's server has the address
    config = Config.from_env(environ, process=process, http=http)
    return AgentApp(agent_builder(graph, card, options), config)


class AgentApp:
    """Starts with the server or, where a mount hides that event, at its first request."""

    def __init__(self, build: Callable[[Config], Awaitable[Agent]], config: Config) -> None:
        self._build, self._config = build, config
        self._serving: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await Router(lifespan=self.lifespan)(scope, receive, send)
            return
        try:
            async with asyncio.timeout(START_SECONDS):
                app = await self._started()
        except TimeoutError:  # as when another worker has the embedded database
            app = PlainTextResponse("The agent has not started yet; its log says why.\n", 503)
        except SetupError as error:
            log.error("%s", error)
            app = PlainTextResponse("The agent cannot start; its log has the details.\n", 503)
        await app(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For the app that mounts this one: `FastAPI(lifespan=agent.lifespan)`."""
        await self._started()
        try:
            yield
        finally:
            self._stop.set()
            if self._serving:
                await self._serving
            self._serving = None

    async def _started(self) -> ASGIApp:
        if self._serving is None:
            self._app: asyncio.Future[ASGIApp] = asyncio.get_running_loop().create_future()
            self._stop = asyncio.Event()
            self._serving = asyncio.create_task(self._serve())
        return self._app.result() if self._app.done() else await asyncio.shield(self._app)

    async def _serve(self) -> None:
        try:
            runtime = Runtime([await self._build(self._config)], self._config, hosted=True)
            await runtime.start()
        except Exception as error:
            self._serving = None  # the next request tries again
            self._app.set_exception(error)
            return
        self._app.set_result(runtime.app)
        try:
            await signals.wait_as_guest(self._stop)
        finally:
            await runtime.stop()
            if not self._stop.is_set():  # the loop ended, as a test client's does: start anew
                self._serving = None

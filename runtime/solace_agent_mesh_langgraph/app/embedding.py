"""Serving a graph from the user's own program: `serve`, and the interface of Solace's wrapper."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, TypedDict, Unpack

from ..agent.definition import Agent
from ..agent.loading import build_agent
from ..concurrency import new_event_loop
from ..errors import SetupError
from ..settings.config import Config
from ..settings.environment import prepare_environment
from ..settings.http import HttpSettings
from ..settings.serving import MeshSettings, ProcessSettings
from ..telemetry.logs import start_logs
from . import signals
from .process import exit_if_a_node_lingers, run_to_end, serve_until_signalled
from .runtime import Runtime

Card = Mapping[str, Any] | str | Path | None


class GraphOptions(TypedDict, total=False):
    """The keywords of `serve` and `create_app` that say how messages go in and answers come out."""

    input_key: str | None
    output_key: str | None
    keep_state: bool
    input_mapper: Callable[[Any], Any] | None
    output_mapper: Callable[[Any], Any] | None


def agent_builder(
    graph: object, card: Card, options: GraphOptions
) -> Callable[[Config], Awaitable[Agent]]:
    """Refuses a mistyped keyword at once, though the agent is built only when it starts."""
    if unknown := options.keys() - GraphOptions.__optional_keys__:
        raise TypeError(f"Got an unexpected keyword argument {min(unknown)!r}.")
    return lambda config: build_agent(graph, card, config.mesh.namespace, config.context, **options)


def serve(
    graph: object,
    card: Card = None,
    *,
    transports: str | None = None,
    host: str | None = None,
    port: int | None = None,
    **options: Unpack[GraphOptions],
) -> None:
    """Serves the graph until SIGTERM or SIGINT, with the settings of the environment and `.env`."""
    build = agent_builder(graph, card, options)

    async def load() -> tuple[list[Agent], Config]:
        process = ProcessSettings.from_env(**_given(transports=transports))
        http = HttpSettings.from_env(**_given(host=host, port=port))
        if "http" in process.transports:
            http.check_exposure()
        config = Config.from_env(process=process, http=http)
        return [await build(config)], config

    if asyncio._get_running_loop() or threading.current_thread() is not threading.main_thread():
        raise RuntimeError(
            "serve() takes over the main thread. Inside an event loop or another thread, use "
            "create_app() for HTTP, or `await A2ALangchainServer(...).start()`."
        )
    try:
        prepare_environment(Path())
        start_logs()
        with closing(new_event_loop()) as loop:
            run_to_end(loop, serve_until_signalled(load))
    except SetupError as error:
        raise SystemExit(str(error)) from None
    exit_if_a_node_lingers()


def _given(**keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}


class A2ALangchainServer:
    """The interface of Solace's LangGraph wrapper. The program keeps its own logs and signals."""

    def __init__(
        self, langgraph_app: object, broker_properties: dict[str, Any], agent_card: dict[str, Any]
    ) -> None:
        if langgraph_app is None:
            raise ValueError("langgraph_app is required: pass the compiled graph.")
        if not broker_properties:
            raise ValueError("broker_properties is required: pass broker_properties_from_env().")
        if not agent_card or not agent_card.get("name"):
            raise ValueError("agent_card needs a name.")
        self.langgraph_app = langgraph_app
        self.broker_properties = broker_properties
        self.agent_card = agent_card
        self.agent_name: str = agent_card["name"]
        prepare_environment(None)
        self.namespace = MeshSettings.from_env().namespace
        self._stop = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Runs until `stop`. Raises `RuntimeError` if the agent cannot start or go on."""
        self._stop.clear()
        self._serving = asyncio.create_task(self._serve())
        try:
            with signals.draining(self._stop, signals.unclaimed()):
                await asyncio.shield(self._serving)
        except asyncio.CancelledError:
            await self.stop()
            raise

    async def stop(self) -> None:
        """Returns once the running tasks have finished or their callers have been told."""
        self._stop.set()
        if self._serving:
            await asyncio.wait([self._serving])

    async def _serve(self) -> None:
        mesh = MeshSettings.from_env(namespace=self.namespace)
        config = Config.from_env(broker=self.broker_properties, mesh=mesh)
        agent = await build_agent(
            self.langgraph_app, self.agent_card, self.namespace, config.context
        )
        await Runtime([agent], config).serve(self._stop)

"""Builds the parts of a running agent, and owns their start-up and shutdown."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from .agent.definition import Agent
from .engine.service import TaskService
from .errors import SetupError
from .files import make_artifacts
from .graph.runner import GraphRunner
from .logs import log_turn
from .node_threads import NodeThreads
from .services import Services
from .settings.config import Config
from .storage import make_storage
from .telemetry.tracing import tracing_observers

if TYPE_CHECKING:
    from .http.app import A2AApp
    from .http.probes import Probes

log = logging.getLogger(__name__)


class Transport(Protocol):
    @property
    def ready(self) -> bool: ...

    async def start(self) -> None: ...

    async def stop_taking(self) -> None: ...

    async def close(self) -> None: ...


class Runtime:
    """Make it on the loop that will run it. If `hosted`, another server listens for its `app`."""

    def __init__(self, agent: Agent, config: Config, *, hosted: bool = False) -> None:
        self.agent, self.config, self._hosted = agent, config, hosted
        if config.storage.database_url and not agent.is_named:
            raise SetupError(
                "With SAM_DATABASE_URL the agent needs a name, or it would share conversations "
                "with other unnamed agents. Give it a card, or use compile(name=...)."
            )
        namespace = config.mesh.namespace
        self._storage = make_storage(config.storage, agent.name, namespace)
        runner = GraphRunner(agent, self._storage, config.engine, namespace)
        self.service = TaskService(self._storage, runner, config.engine)
        artifacts = make_artifacts(config.files, namespace)
        self._services = Services(
            agent.name, self.service, config.peers, artifacts, config.auth.trust
        )
        tracing = tracing_observers(agent.name, hosted=hosted)
        for observer in (log_turn, *tracing, self._services.provide):
            self.service.add_observer(observer)
        self._threads = NodeThreads(config.engine.max_concurrent)
        self._transports: list[Transport] = []
        self._opened = AsyncExitStack()
        self._opened.push_async_callback(agent.resources.aclose)
        self._essential_tasks: list[asyncio.Task[Any]] = []
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._started = False

    @property
    def ready(self) -> bool:
        healthy = self._started and not self._failure.done()  # a hosted agent cannot exit
        serving = healthy and not self.service.draining and self._storage.ready
        return serving and all(transport.ready for transport in self._transports)

    @cached_property
    def app(self) -> "A2AApp":
        from .http.app import A2AApp
        from .http.transport import HttpTransport

        transport = HttpTransport(self.agent, self.service, self.config.http)
        return A2AApp(self.agent, transport, self._probes())

    async def serve(self, stop: asyncio.Event) -> None:
        """Runs until `stop` is set. Raises `SetupError` if it cannot start or go on."""
        stopping = asyncio.create_task(stop.wait())
        starting = asyncio.create_task(self.start())
        try:
            await asyncio.wait([stopping, starting], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                starting.result()
                endings: list[asyncio.Future[Any]] = [stopping, self._failure]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            stopping.cancel()
            starting.cancel()
            await asyncio.wait([starting])
            await self.stop()
        if self._failure.done():
            self._failure.result()

    async def start(self) -> None:
        self._warn_of_risky_settings()
        if not self._hosted:  # a guest's sync nodes share its host's threads
            self._make_room_for_sync_nodes()
        try:
            url = await self._listen()  # first in and last out, so that /healthz always answers
            await self._storage.open()
            self._opened.push_async_callback(self._storage.close)
            if "solace" in self.config.process.transports:
                await self._join_mesh()
            if "http" in self.config.process.transports:
                await self._add(self.app.transport)
                log.info("%s speaks A2A at %s", self.agent.name, url)
        except BaseException:
            await self.stop()
            raise
        if self._storage.durable:
            self._keep_running(self.service.take_up_abandoned())
        self._started = True

    async def stop(self) -> None:
        """Stops taking work, finishes what runs or leaves it to others, then closes its parts."""
        transports, self._transports = self._transports, []
        self.service.stop_accepting()
        if self._started:
            log.info("Stopping, with %d tasks in hand", self.service.task_count)
            self._started = False
        for transport in transports:
            await transport.stop_taking()
        await self.service.drain(self.config.process.shutdown_grace)
        for task in self._essential_tasks:
            task.cancel()
        await self._opened.aclose()

    def _make_room_for_sync_nodes(self) -> None:
        asyncio.get_running_loop().set_default_executor(self._threads)
        self.service.add_observer(self._threads.observe)
        self._keep_running(self._threads.failed())

    async def _listen(self) -> str | None:
        """Gives the listener's URL. Probes alone need no web server, and load none."""
        if self._hosted:
            return "the address of the server that runs it"
        if "http" in self.config.process.transports:
            from .http.server import AppListener

            listener = AppListener(self.app, self.service.memory.limit)
            listening = listener.listening(*self.config.http.address)
        elif self.config.http.asked_for:
            listening = self._probes().listening(*self.config.http.address)
        else:
            return None
        return await self._opened.enter_async_context(listening)

    def _probes(self) -> "Probes":
        from .http.probes import Probes
        from .telemetry.metrics import Metrics

        metrics = Metrics(lambda: self.service.task_count, lambda: self._threads.stuck)
        self.service.add_observer(metrics.observe)
        return Probes(lambda: self.ready, lambda: self._threads.healthy, metrics.render)

    async def _join_mesh(self) -> None:
        from .mesh.client import MeshClient
        from .mesh.context import MeshContext
        from .mesh.server import MeshServer
        from .mesh.solace import Connection
        from .mesh.topics import Topics

        connection = Connection(self.config.broker)
        await connection.open()
        self._opened.push_async_callback(connection.close)
        self._keep_running(connection.failed())
        settings, services = self.config.mesh, self._services
        client = services.mesh = MeshClient(connection, settings.namespace, self.agent.name)
        if services.peers_in_use:  # so that it knows the cards by its first call
            with suppress(SetupError):  # which that call reports; one by URL needs no queue
                await client.started()
        topics, auth = Topics(settings.namespace), self.config.auth
        mesh = MeshContext(
            self.agent, self.service, connection, settings, topics, services.artifacts, auth
        )
        await self._add(MeshServer(mesh))

    async def _add(self, transport: Transport) -> None:
        self._transports.append(transport)
        self._opened.push_async_callback(transport.close)
        await transport.start()

    def _keep_running(self, work: Coroutine[Any, Any, Any]) -> None:
        """If this work fails the agent exits, rather than live on without it."""

        def report(task: asyncio.Task[Any]) -> None:
            if not task.cancelled() and (error := task.exception()) and not self._failure.done():
                self._failure.set_exception(error)

        self._essential_tasks.append(asyncio.create_task(work))
        self._essential_tasks[-1].add_done_callback(report)

    def _warn_of_risky_settings(self) -> None:
        http, transports = self.config.http, self.config.process.transports
        is_proved = {"solace": self.config.auth.trust, "http": http.issuer or self.agent.auth}
        if self.agent.required_scopes and (unproved := [t for t in transports if not is_proved[t]]):
            log.warning(
                "The card's required scopes are not enforced on %s, where nothing proves a user's "
                "scopes. Set TRUST_MANAGER_ENABLED or, for HTTP, SAM_HTTP_OIDC_ISSUER.",
                " and ".join(sorted(unproved)),
            )
        durable = self._storage.durable
        if self.config.mesh.queue_type == "shared" and not durable:
            log.warning(
                "SAM_QUEUE_TYPE=shared without SAM_DATABASE_URL: replicas do not share "
                "conversations, and a redelivered request starts again from the beginning."
            )
        if durable and self.agent.graph.checkpointer not in (None, True, False):
            log.warning(
                "The graph has its own checkpointer, so only task records go to SAM_DATABASE_URL. "
                "Unless all replicas share that checkpointer, compile the graph without it."
            )

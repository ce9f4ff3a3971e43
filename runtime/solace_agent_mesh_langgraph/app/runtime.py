"""Builds the parts of a process's agents, and owns their start-up and shutdown."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol

from langgraph.store.memory import InMemoryStore

from ..agent.definition import Agent
from ..agent.loading import check_protections
from ..engine.admission import MemoryBudget
from ..engine.lifecycle import Engine
from ..engine.scheduler import Observer
from ..errors import SetupError
from ..files import make_artifacts
from ..graph.executor import GraphExecutor
from ..graph.stores import KeptStore
from ..graph.thread import own_checkpointer
from ..peers.calling_agent import CallingAgent
from ..settings.config import Config
from ..storage import make_storages
from ..storage.contract import TaskStorage
from ..telemetry.logs import log_turn
from ..telemetry.tracing import tracing_observers
from .node_threads import NodeThreads

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from ..http.app import A2AApp
    from ..http.probes import Probes
    from ..http.server import AppListener
    from ..mesh.solace import Connection

log = logging.getLogger(__name__)

READY_WHILE_WAITING_SECONDS = 60


class Transport(Protocol):
    @property
    def ready(self) -> bool: ...

    async def start(self) -> None: ...

    async def stop_taking(self) -> None: ...

    async def close(self) -> None: ...


class ServedAgent:
    """The parts that each agent of a process has to itself."""

    def __init__(
        self,
        agent: Agent,
        storage: TaskStorage,
        memory: MemoryBudget,
        config: Config,
        *,
        hosted: bool,
    ) -> None:
        if storage.shared:
            agent.require_name()
        if config.storage.database_url and own_checkpointer(agent.graph):
            log.warning(
                "The graph has its own checkpointer, so only task records go to SAM_DATABASE_URL. "
                "Unless all replicas share that checkpointer, compile the graph without it."
            )
        self.agent, self.storage, namespace = agent, storage, config.mesh.namespace
        own = agent.graph.store
        self._kept_store = KeptStore(own, storage) if type(own) is InMemoryStore else None
        artifacts = make_artifacts(config.files, namespace)
        executor = GraphExecutor(agent, storage, config.engine, namespace, artifacts)
        self.engine = Engine(storage, executor, config.engine, memory)
        self.calling_agent = CallingAgent(
            agent.name, self.engine, storage, config.peers, artifacts, config.auth.trust
        )
        tracing = tracing_observers(agent.name, hosted=hosted) if config.process.transports else []
        logged: Observer = partial(log_turn, agent.name)
        for observer in (logged, *tracing, self.calling_agent.provide):
            self.engine.add_observer(observer)

    async def open(self, opened: AsyncExitStack, wait: float | None) -> None:
        await self.storage.open(wait)
        opened.push_async_callback(self.storage.close)
        if self._kept_store:
            await opened.enter_async_context(self._kept_store.in_place())

    @property
    def ready(self) -> bool:
        if self.agent.upkeep and not self.agent.upkeep.ready:
            return False
        return not self.engine.draining and self.storage.ready and not self.storage.is_full


class Runtime:
    """Builds the parts when it is made, which has to be on the loop that will run it.

    If it is `hosted`, another server listens for its `app`.
    """

    def __init__(self, agents: Sequence[Agent], config: Config, *, hosted: bool = False) -> None:
        for agent in agents:
            check_protections(agent, config)
        self.config, self._hosted = config, hosted
        self._uses_mesh = "solace" in config.process.transports
        self._uses_http = "http" in config.process.transports
        names = [agent.name for agent in agents]
        folder = config.storage.folder(agents[0].project.directory)
        storages = make_storages(config.storage, names, config.mesh.namespace, folder)
        memory = MemoryBudget(config.engine)
        self.served = [
            ServedAgent(agent, storage, memory, config, hosted=hosted)
            for agent, storage in zip(agents, storages, strict=True)
        ]
        self._threads = NodeThreads(config.engine.max_concurrent * len(agents))
        self._transports: list[Transport] = []
        self._connection: Connection | None = None
        self._opened = AsyncExitStack()
        for agent in agents:
            self._opened.push_async_callback(agent.resources.aclose)
        self._essential_tasks: list[asyncio.Task[Any]] = []
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._started = self._is_working = False
        self._waiting_since: float | None = None
        self._listener: AppListener | None = None
        self._url = "the address of the server that runs it"  # until `_listen` has its own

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
        """Opens each part in turn. `stop` closes them in the opposite order."""
        wait, began = self.config.process.startup_wait, time.monotonic()

        def wait_left() -> float | None:
            return wait and began + wait - time.monotonic()

        try:
            if not self._hosted:  # a guest's sync nodes share its host's threads
                self._make_room_for_sync_nodes()
            await self._listen()  # first in and last out, so that /healthz always answers
            for served in self.served:
                await served.open(self._opened, wait_left())
            if self._uses_mesh:  # before any work, since the mesh tells of another copy
                await self._join_mesh(wait_left() or 0)
            await self._start_work()
        except BaseException:
            await self.stop()
            raise
        self._started = True

    async def stop(self) -> None:
        """Stops taking work, finishes what runs or leaves it to others, then closes its parts."""
        transports, self._transports = self._transports, []
        for served in self.served:
            served.engine.stop_accepting()
        if self._started:
            log.info("Stopping, with %d tasks in hand", self._task_count())
            self._started = False
        if listener := self._listener:
            listener.stop_keeping_alive()
        for transport in transports:
            await transport.stop_taking()

        def is_busy() -> bool:
            expects_requests = listener is not None and listener.expects_requests
            return expects_requests or any(served.engine.is_busy for served in self.served)

        grace = self.config.process.shutdown_grace
        await asyncio.gather(*(served.engine.drain(grace, is_busy) for served in self.served))
        for task in self._essential_tasks:
            task.cancel()
        await self._opened.aclose()

    @property
    def ready(self) -> bool:
        if self._is_waiting:
            # Report ready while waiting, since only then does a rolling update stop the other copy.
            # With HTTP, give that up after a while: a standby refuses the load balancer's requests.
            self._waiting_since = self._waiting_since or time.monotonic()
            is_recent = time.monotonic() - self._waiting_since < READY_WHILE_WAITING_SECONDS
            return is_recent or not self._uses_http
        self._waiting_since = None
        healthy = self._started and not self._failure.done()  # a failed guest cannot exit
        serving = healthy and all(served.ready for served in self.served)
        if self._uses_http:  # HTTP has to go on while the broker is away
            return serving
        return serving and all(transport.ready for transport in self._transports)

    @property
    def _is_waiting(self) -> bool:
        """Whether another copy has this one's state folder, or the lock of each of its agents."""
        has_no_folder = any(served.storage.is_waiting for served in self.served)
        on_standby = self._started and all(served.engine.standby for served in self.served)
        return has_no_folder or on_standby

    def add_observer(self, observer: Observer) -> None:
        for served in self.served:
            served.engine.add_observer(observer)

    def _task_count(self) -> int:
        return sum(served.engine.admission.task_count for served in self.served)

    # The steps of `start`.

    def _make_room_for_sync_nodes(self) -> None:
        asyncio.get_running_loop().set_default_executor(self._threads)
        self.add_observer(self._threads.observe)
        self._keep_running(self._threads.failed())

    async def _listen(self) -> None:
        """Opens the HTTP port. Probes alone need no web server, and load none."""
        if self._hosted:
            return
        if self._uses_http:
            from ..http.server import AppListener

            self._listener = AppListener(self.app, self.served[0].engine.admission.buffer_bytes)
            listening = self._listener.listening(*self.config.http.address)
        elif self.config.http.asked_for:
            listening = self._probes.listening(*self.config.http.address)
        else:
            return
        self._url = await self._opened.enter_async_context(listening)

    async def _join_mesh(self, wait: float) -> None:
        from ..mesh.client import MeshClient
        from ..mesh.common import MeshContext, Topics
        from ..mesh.server import MeshServer
        from ..mesh.solace import Connection

        connection = self._connection = Connection(self.config.broker)
        settings = self.config.mesh
        for served in self.served:  # first, since a task that came by HTTP may call a peer
            served.calling_agent.mesh = MeshClient(
                connection, settings.namespace, served.agent.name
            )
        # While the broker is away, an agent that has HTTP too starts work without it.
        await connection.open(wait, self._start_work if self._uses_http else None)
        self._opened.push_async_callback(connection.close)
        self._keep_running(connection.failed())
        for served in self.served:
            calling = served.calling_agent
            if calling.mesh and calling.peers_in_use:
                # Listen for cards before the first call. That call reports a failure, if it needs
                # the mesh at all.
                with suppress(SetupError):
                    await calling.mesh.started()
            topics, auth = Topics(settings.namespace), self.config.auth
            mesh = MeshContext(
                served.agent, served.engine, connection, settings, topics, calling.artifacts, auth
            )
            await self._add(MeshServer(mesh, self._keep_running))

    async def _start_work(self) -> None:
        """Starts the engines' routines and the HTTP transport, unless that has been done."""
        if self._is_working:
            return
        self._is_working = True
        for served in self.served:
            for routine in served.engine.routines():
                self._keep_running(routine)
        for name, app in self._apps.items() if self._uses_http else ():
            await self._add(app.transport)
            path = self._path_of(name)
            log.info(
                "%s speaks A2A at %s", name, self._url.rstrip("/") + path if path else self._url
            )

    async def _add(self, transport: Transport) -> None:
        self._transports.append(transport)
        self._opened.push_async_callback(transport.close)
        await transport.start()

    def _keep_running(self, work: Coroutine[Any, Any, Any]) -> None:
        """Runs work that the agent cannot do without. If it fails, `serve` ends with its error."""

        def report(task: asyncio.Task[Any]) -> None:
            if not task.cancelled() and (error := task.exception()) and not self._failure.done():
                self._failure.set_exception(error)

        self._essential_tasks.append(asyncio.create_task(work))
        self._essential_tasks[-1].add_done_callback(report)

    # The parts for HTTP, each built and imported only when it is first needed.

    @cached_property
    def app(self) -> "ASGIApp":
        from ..http.app import AgentPaths

        apps = self._apps
        return AgentPaths(apps, self._probes) if len(apps) > 1 else next(iter(apps.values()))

    @cached_property
    def _apps(self) -> dict[str, "A2AApp"]:
        from ..http.app import A2AApp
        from ..http.transport import HttpTransport

        apps = {}
        for served in self.served:
            agent, settings = served.agent, self.config.http
            if settings.public_url and (path := self._path_of(agent.name)):
                url = settings.public_url.rstrip("/") + path
                settings = settings.model_copy(update={"public_url": url})
            transport = HttpTransport(agent, served.engine, settings)
            apps[agent.name] = A2AApp(agent, transport, self._probes)
        return apps

    @cached_property
    def _probes(self) -> "Probes":
        from ..http.probes import Probes
        from ..telemetry.metrics import Metrics

        metrics = Metrics(self._task_count, lambda: self._threads.stuck)
        self.add_observer(metrics.observe)
        self._opened.callback(metrics.close)
        for served in self.served:
            metrics.watch_agent(served.agent.name, served.engine, served.storage)
        if self._uses_mesh:
            metrics.watch_broker(lambda: bool(self._connection and self._connection.connected))
        if self.served[0].storage.shared:
            metrics.watch_database(self.served[0].storage)
        return Probes(lambda: self.ready, lambda: self._threads.healthy, metrics.scrape)

    def _path_of(self, name: str) -> str:
        return f"/{name}/" if self.served[1:] else ""

"""The engine's `Executor`: gives each turn its execution."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore

from ..agent.definition import Agent, Graph
from ..agent.upkeep import Upkeep
from ..engine.current import ChatFiles
from ..engine.turn import ActiveTurn, check_write
from ..engine.worker import Execution
from ..files import Artifacts
from ..settings.serving import EngineSettings
from ..storage.contract import Lease, TaskStorage
from ..storage.store import AgentStore
from ..tasks import Outcome, agent_key
from .compat import (
    allow_subgraphs_without_checkpoints,
    intercept_interrupts,
    intercept_nodes,
    intercept_steps,
)
from .execute import GraphExecution
from .fencing import FencedStore
from .guards import StreamPolicy
from .outbox import Outbox
from .preparation import PreparedExecution
from .stream.view import CallerView
from .thread import GraphThread, Threads
from .user import GuardedStore

log = logging.getLogger(__name__)


class GraphExecutor:
    def __init__(
        self,
        agent: Agent,
        storage: TaskStorage,
        settings: EngineSettings,
        namespace: str,
        artifacts: Artifacts | None = None,
    ) -> None:
        allow_subgraphs_without_checkpoints()
        intercept_interrupts()
        intercept_nodes()
        intercept_steps()
        self._settings, self._artifacts = settings, artifacts
        self._storage, self._key = storage, agent_key(namespace, agent.name)
        self._store = agent.graph.store
        if self._store is None:
            self._store = cast(AgentStore, storage.make_store(agent.store_config))
            self._store.before_write = check_write
        self._agent = agent
        self._use(agent.graph)
        StreamPolicy(self._agent, settings.stream).warn_of_unknown_nodes()

    def execution(self, turn: ActiveTurn, lease: Lease) -> Execution:
        if not (upkeep := self._agent.upkeep):
            return self._execution(turn, lease)
        prepare = partial(self._execution, turn, lease)
        return cast(Execution, _KeptUp(upkeep, prepare, builds_its_own=bool(self._agent.factory)))

    def _use(self, graph: Graph) -> None:
        self._graph, own = graph, graph.store
        if isinstance(own, InMemoryStore) and self._store is not None and own is not self._store:
            _pass_on(own, self._store)
        store: Any = self._store if own is None else FencedStore(own)
        if (auth := self._agent.auth) and auth.guards_store:
            store = GuardedStore(store, auth)
        # On a copy, since the graph may be a host program's too.
        self._agent = replace(self._agent, graph=graph.copy({"store": store}))
        self._threads = Threads(self._agent.graph, self._storage, self._key)

    def _execution(self, turn: ActiveTurn, lease: Lease) -> PreparedExecution:
        if (upkeep := self._agent.upkeep) and upkeep.build.graph is not self._graph:
            self._use(upkeep.build.graph)
        thread = GraphThread(self._threads, turn.request, lease)
        storage, outbox = self._threads.storage, Outbox(thread.saver, turn.request.turn_id)
        files = ChatFiles(turn, storage, self._artifacts, outbox)

        def execution_for(agent: Agent) -> GraphExecution:
            view = CallerView(turn, self._settings, StreamPolicy(agent, self._settings.stream))
            return GraphExecution(agent, turn, thread, self._settings, view, files, outbox)

        return PreparedExecution(self._agent, turn, thread, storage, self._settings, execution_for)

    async def delete_thread(self, thread: str) -> None:
        try:
            await self._threads.delete(thread)
        except Exception:
            log.exception("The graph's checkpointer could not delete a thread")


class _KeptUp:
    """Stands in for an execution, and moves it to the factory's next build if this one is dead."""

    def __init__(
        self, upkeep: Upkeep, prepare: Callable[[], Execution], *, builds_its_own: bool
    ) -> None:
        self._upkeep, self._prepare, self._builds_its_own = upkeep, prepare, builds_its_own
        self._build, self._execution = upkeep.build, prepare()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._execution, name)

    async def run(self) -> Outcome:
        if (build := await self._upkeep.for_a_task()) is not self._build:
            self._execution = self._prepare()
        async with nullcontext() if self._builds_its_own else build.in_use():
            return await self._execution.run()


def _pass_on(new: InMemoryStore, first: BaseStore) -> None:
    """A later build's store passes its calls to the first, which has the agent's memories."""
    methods = {"__slots__": (), "batch": first.batch, "abatch": first.abatch}
    new.__class__ = type(type(new).__name__, (type(new),), methods)

"""The engine's `Executor`: holds what all turns of an agent share, and gives each its run."""

import logging
from dataclasses import replace
from typing import Any, cast

from langgraph.store.memory import InMemoryStore

from ..agent.definition import Agent, Graph
from ..engine.turn import ActiveTurn, check_write
from ..files import Artifacts
from ..settings.serving import EngineSettings
from ..storage.contract import Lease, TaskStorage
from ..storage.store import AgentStore
from ..tasks import agent_key
from . import compat
from .execution import GraphExecution
from .guards import StreamPolicy
from .stores import FencedStore, GuardedStore, redirect
from .thread import Threads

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
        compat.allow_subgraphs_without_checkpoints()
        compat.intercept_interrupts()
        compat.intercept_nodes()
        compat.intercept_steps()
        self._settings, self._artifacts = settings, artifacts
        self._storage, self._key = storage, agent_key(namespace, agent.name)
        self._store = agent.graph.store
        if self._store is None:
            self._store = cast(AgentStore, storage.make_store(agent.store_config))
            self._store.before_write = check_write
        self._agent = agent
        self._use(agent.graph)
        StreamPolicy(self._agent, settings.stream).warn_of_unknown_nodes()

    def execution(self, turn: ActiveTurn, lease: Lease) -> GraphExecution:
        return GraphExecution(self._current, turn, lease, self._settings, self._artifacts)

    async def delete_thread(self, thread: str) -> None:
        try:
            await self._threads.delete(thread)
        except Exception:
            log.exception("The graph's checkpointer could not delete a thread")

    def _current(self) -> tuple[Agent, Threads]:
        """Moves to the factory's latest graph, which is built anew when what it holds has died."""
        if (upkeep := self._agent.upkeep) and upkeep.build.graph is not self._graph:
            self._use(upkeep.build.graph)
        return self._agent, self._threads

    def _use(self, graph: Graph) -> None:
        self._graph, own = graph, graph.store
        if isinstance(own, InMemoryStore) and self._store is not None and own is not self._store:
            redirect(own, self._store)  # the first build's store has the agent's memories
        store: Any = self._store if own is None else FencedStore(own)
        if (auth := self._agent.auth) and auth.guards_store:
            store = GuardedStore(store, auth)
        # Set the store on a copy, since a host program may use the graph too.
        self._agent = replace(self._agent, graph=graph.copy({"store": store}))
        self._threads = Threads(self._agent.graph, self._storage, self._key)

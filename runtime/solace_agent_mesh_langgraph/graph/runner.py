"""The engine's `Executor`: gives each turn its execution."""

import logging
from dataclasses import replace
from typing import Any, cast

from ..agent.definition import Agent
from ..compat import (
    allow_subgraphs_without_checkpoints,
    intercept_interrupts,
    intercept_nodes,
    intercept_steps,
)
from ..engine.chat_files import ChatFiles
from ..engine.fence import check_write
from ..engine.turn import ActiveTurn
from ..files import Artifacts
from ..settings.service import EngineSettings
from ..storage.contract import Lease, TaskStorage
from ..storage.store import AgentStore
from ..tasks import agent_key
from .execute import GraphExecution
from .fencing import FencedStore
from .guards.policy import StreamPolicy
from .outbox import Outbox
from .preparation import PreparedExecution
from .stream.view import CallerView
from .threads import GraphThread, Threads
from .user import GuardedStore

log = logging.getLogger(__name__)


class GraphRunner:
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
        store: Any = agent.graph.store
        if store is None:
            store = cast(AgentStore, storage.make_store(agent.store_config))
            store.before_write = check_write
        else:
            store = FencedStore(store)
        if agent.auth and agent.auth.guards_store:
            store = GuardedStore(store, agent.auth)
        # On a copy, since the graph may be a host program's too.
        agent = replace(agent, graph=agent.graph.copy({"store": store}))
        self._agent, self._settings, self._artifacts = agent, settings, artifacts
        StreamPolicy(agent, settings.stream).warn_of_unknown_nodes()
        self._threads = Threads(agent.graph, storage, agent_key(namespace, agent.name))

    def execution(self, turn: ActiveTurn, lease: Lease) -> PreparedExecution:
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

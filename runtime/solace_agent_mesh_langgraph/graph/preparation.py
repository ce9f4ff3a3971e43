"""What comes before a run: its context, and its graph if a factory builds one for each run."""

import copy
import logging
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any
from uuid import UUID

from ..agent.context import make_context, server_ids
from ..agent.definition import Agent
from ..engine import answers
from ..engine.turn import ActiveTurn, active_fence
from ..errors import TaskError
from ..settings.serving import EngineSettings
from ..storage.contract import TaskStorage
from ..tasks import Outcome, State, Steps, Usage
from .compat import node_watcher
from .execute import GraphExecution
from .fencing import StepFence, step_fence
from .models.replies import ModelFailure
from .models.watch import ModelWatch, model_watch
from .steps.log import StepLog, step_log
from .thread import CONTEXT_SOURCE, ENDED_AS, TURN, GraphThread
from .user import user_of, with_user

log = logging.getLogger(__name__)


class PreparedExecution:
    def __init__(
        self,
        agent: Agent,
        turn: ActiveTurn,
        thread: GraphThread,
        storage: TaskStorage,
        settings: EngineSettings,
        execution_for: Callable[[Agent], GraphExecution],
    ) -> None:
        self._log, self.steps = StepLog(), Steps()
        self._models, self._show_errors = ModelWatch(settings, self._log), settings.show_errors
        self._agent, self._turn, self._request = agent, turn, turn.request
        self._thread, self._storage = thread, storage
        self._execution_for, self._execution = execution_for, execution_for(agent)
        self._was_refused = False  # which leaves the thread as it was, an open question included

    @property
    def usage(self) -> dict[str, Usage]:
        return self._models.usage

    async def run(self) -> Outcome:
        step_fence.set(StepFence(active_fence.get()))
        model_watch.set(self._models)
        step_log.set(self._log)
        node_watcher.set(self._log)
        resources = AsyncExitStack()
        try:
            try:
                await self._prepare(resources)
            except Exception:
                self._was_refused = (await self._thread.last_marks()).get(TURN) != self._turn_id
                raise
            return await self._execution.run()
        except Exception as error:
            self._log.note_failure(error)
            if (failure := self._models.explain(error)) is None:
                raise
            raise self._reported(failure, error) from None
        finally:
            self._models.forget()
            await resources.__aexit__(*sys.exc_info())

    def stop(self) -> None:
        self._execution.stop()
        self.steps = self._log.close()

    async def abandon(self, state: State) -> None:
        if not self._was_refused:
            await self._execution.abandon(state)

    def stream_rest(self, text: str) -> None:
        self._execution.stream_rest(text)

    @property
    def _turn_id(self) -> str:
        return self._request.turn_id

    def _reported(self, failure: ModelFailure, error: Exception) -> TaskError:
        cause = None if isinstance(error, ModelFailure) else error
        log.error("The turn failed because of its model: %s", failure.kind, exc_info=cause)
        self._thread.repair = failure.repair
        details = f"\n\n{type(cause).__name__}: {str(cause)[:4000]}"
        return TaskError(f"{failure}{details if cause and self._show_errors else ''}")

    async def _prepare(self, resources: AsyncExitStack) -> None:
        agent, thread, request = self._agent, self._thread, self._request
        values = agent.context.values
        if agent.context.request_keys:
            values |= await self._requested()
        ids, run_id = server_ids(agent.graph_id or agent.name), UUID(self._turn_id)
        thread.configurable = values | ids | {"run_id": str(run_id)}
        # As text, it would make a graph that a node invokes twice ignore its second input.
        thread.metadata = ids | {"run_id": run_id}
        thread.saver.unstored = tuple(values)
        graph = agent.graph
        caller = {"user_id": request.graph_user_id, "thread_id": request.context_id}
        if agent.factory:
            assert graph.store is not None
            known = thread.configurable | caller
            config = with_user({"configurable": known, "metadata": thread.metadata}, self._turn)
            user = user_of(self._turn)
            built = await agent.factory(config, user, graph.store, values, resources)
            graph = built.copy({"store": graph.store, "checkpointer": graph.checkpointer})
        thread.context = make_context(graph.context_schema, values, caller)
        if agent.factory:
            thread.use(graph)
            self._execution = self._execution_for(replace(agent, graph=graph))

    async def _requested(self) -> dict[str, Any]:
        """The values in the request that began the run. An answer cannot change them."""
        request, marks = self._request, await self._thread.last_marks()
        source = marks.get(CONTEXT_SOURCE)
        if not (source or "context" in request.metadata):
            return {}
        goes_on = marks.get(TURN) == self._turn_id or (
            not (marks.get(ENDED_AS) or answers.is_new(request))
            and await answers.open_question(self._storage, request)
        )
        if goes_on and not source:
            return {}
        if goes_on and source:
            turns = await self._storage.turns(source[0])
            began = [turn.request for turn in turns if turn.request.turn_id == source[1]]
            if not began:
                await self._thread.abandon("failed")
                raise TaskError("The context of your request has expired. Please send it again.")
            request = began[0]
        given, allowed = request.metadata.get("context") or {}, self._agent.context.request_keys
        if not isinstance(given, dict) or given.keys() - {*allowed}:
            keys = ", ".join(allowed)
            raise TaskError(f"metadata.context must be an object with only these keys: {keys}.")
        if given:
            self._thread.context_source = [request.task_id, request.turn_id]
        return copy.deepcopy(given)

"""A turn's thread of checkpoints: where it is kept, what it holds, and how it is closed."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import END
from langgraph.errors import InvalidUpdateError
from langgraph.types import StateSnapshot
from pydantic import ValidationError

from ..agent.definition import Graph
from ..engine import answers
from ..errors import TaskError
from ..storage.contract import Lease, LeaseLost, TaskStorage
from ..tasks import Question, Request, State, TurnRecord
from . import changes, shape
from .changes import STATE_KEYS, Misfit, fingerprint, variant
from .checkpointer import ThreadSaver
from .compat import CONFIG_KEY_CHECKPOINTER
from .interrupts.pending import pending_questions

# Marks: keys in a checkpoint's metadata, by which a later attempt or turn knows what has happened.
TURN = "sam_turn"  # the turn that wrote it
BEGAN = "sam_began"  # the turn whose message started the run
LAST_EARLIER_MESSAGE = "sam_after"  # the last message that is no part of the turn's answer
ENDED_AS = "sam_ended"  # "failed" or "canceled", on the checkpoint that closes such a turn
REPAIR = "sam_repair"  # what the next turn takes out of the history, after a model has failed
FINGERPRINT = "sam_graph"  # of the deployment that wrote it
CONTEXT_SOURCE = "sam_context"  # the task and the turn whose request has the run's context
STALE = "sam_stale"  # digests of the results that earlier tasks left in the state
BEFORE_FEEDBACK = "sam_before_feedback"  # what keys held before a breakpoint's feedback


class GraphChanged(TaskError):
    """Stored work does not fit the graph."""


class Threads:
    """All threads of one agent: in storage, or in the checkpointer that its graph came with."""

    def __init__(self, graph: Graph, storage: TaskStorage, agent_key: str) -> None:
        self.graph, self.storage, self.fingerprint = graph, storage, fingerprint(graph)
        self.own = own_checkpointer(graph)
        self.state_keys = _state_keys(graph)
        self._agent_key = agent_key

    def for_graph(self, graph: Graph) -> "Threads":
        """The same threads, as seen by a graph that was built for one run."""
        view = copy.copy(self)
        view.graph, view.state_keys = graph, _state_keys(graph)
        view.fingerprint = variant(self.fingerprint, graph)
        return view

    def writer(self, thread: str, lease: Lease) -> ThreadSaver:
        return self._own_saver(thread) or self._stored(lease.checkpointer, lease.thread_id)

    def reader(self, conversation: str) -> ThreadSaver:
        return self._own_saver(conversation) or self._stored(*self.storage.reader(conversation))

    async def delete(self, thread: str) -> None:
        """Deletes it from the graph's own checkpointer. Storage deletes its threads by itself."""
        if saver := self._own_saver(thread):
            await saver.adelete_thread(thread)

    def _own_saver(self, thread: str) -> ThreadSaver | None:
        return ThreadSaver(self.own, f"{self._agent_key}/{thread}") if self.own else None

    def _stored(self, saver: BaseCheckpointSaver[Any], thread_id: str) -> ThreadSaver:
        if isinstance(replaced := self.graph.checkpointer, BaseCheckpointSaver):
            saver.serde = replaced.serde  # which may pickle, or encrypt
        return ThreadSaver(saver, thread_id)


def own_checkpointer(graph: Graph) -> BaseCheckpointSaver[Any] | None:
    """None for a `MemorySaver`, which would lose its threads at a restart: storage replaces it."""
    saver = graph.checkpointer
    is_kept = isinstance(saver, BaseCheckpointSaver) and type(saver) is not InMemorySaver
    return saver if is_kept else None  # type: ignore[return-value]


def _state_keys(graph: Graph) -> list[str]:
    graphs = shape.with_subgraphs(graph)
    return sorted({key for each in graphs for key in shape.state_keys(each)})


class GraphThread:
    """The thread of one turn. `load` reads its last checkpoint."""

    def __init__(self, threads: Threads, request: Request, lease: Lease) -> None:
        self.saver = threads.writer(request.thread, lease)
        self.in_own_checkpointer = threads.own is not None
        self.state: StateSnapshot | None = None
        self.marks: Mapping[str, Any] = {}
        self.repair: str | None = None
        self.configurable: dict[str, Any] = {}  # these two go into the run's config
        self.metadata: dict[str, Any] = {}
        self._context_source: list[str] | None = None
        self._threads, self._graph = threads, threads.graph
        self._request, self._lease = request, lease
        self._latest: CheckpointTuple | None = None
        self._misfits: list[Misfit] = []

    @property
    def config(self) -> RunnableConfig:
        # Merge in what is bound to the graph: on LangGraph 1.0, a run's config would replace it.
        bound = (self._graph.config or {}).get("configurable", {})
        ours = self._config_for(self.saver)["configurable"]
        metadata = {**(self._graph.config or {}).get("metadata", {}), **self.metadata}
        return {"configurable": bound | self.configurable | ours, "metadata": metadata}

    def use(self, graph: Graph) -> None:
        self._threads, self._graph = self._threads.for_graph(graph), graph

    async def last_marks(self) -> Mapping[str, Any]:
        latest = await self.saver.peek(self._config_for(self.saver))
        return latest.metadata if latest else {}

    @property
    def is_ours(self) -> bool:
        """Whether an earlier attempt at this very turn wrote the last checkpoint."""
        return bool(self.marks.get(TURN) == self._request.turn_id)

    @property
    def ended_as(self) -> State | None:
        """Set if the last turn was abandoned."""
        return self.marks.get(ENDED_AS)

    @property
    def may_ask_otherwise(self) -> bool:
        """Whether another deployment asked the pending question, and it has had no answer yet."""
        ours = self._threads.fingerprint
        return self.marks.get(FINGERPRINT, ours) != ours and not self._went_on(self.state)

    def _went_on(self, state: StateSnapshot | None) -> bool:
        """Whether a subgraph took an earlier attempt's answer before its parent could note it."""
        inner = (task.state for task in (state.tasks if state else ()))
        return any(
            (each.metadata or {}).get(TURN) == self._request.turn_id
            or (bool(each.tasks) and not each.next)
            or self._went_on(each)
            for each in inner
            if isinstance(each, StateSnapshot)
        )

    @property
    def _may_not_fit(self) -> bool:
        return bool(self.marks) and self.marks.get(FINGERPRINT) != self._threads.fingerprint

    async def load(self) -> None:
        """Raises `TaskError` if stored values do not fit the graph."""
        self.state, self._latest = None, await self.saver.peek(self.config)
        self.marks = self._latest.metadata if self._latest else {}
        if self._latest is None:
            return
        if self._may_not_fit:
            self._refuse(await changes.unfit_values(self._graph, self.saver, self._latest))
        try:
            self.state = await self._snapshot()
        except ValidationError as error:  # the next node's input, to which a field was added
            self._refuse([Misfit(f"the earlier fields of `{error.title}`")])
        except (TypeError, ValueError, NotImplementedError, InvalidUpdateError):
            if self._may_not_fit and self._latest.pending_writes:
                self._refuse([Misfit("reducers that accept what its last step wrote")])
            raise

    def unload(self) -> None:
        """Lets go of the state's values until the next `load`."""
        if latest := self._latest:
            keys = dict.fromkeys(latest.checkpoint["channel_values"])  # for `abandon`
            checkpoint = latest.checkpoint | {"channel_values": keys}
            self._latest = latest._replace(checkpoint=checkpoint, pending_writes=[])
            self.state = None
            self.saver.forget()

    async def check_resumable(self) -> None:
        """Raises `TaskError` if the unfinished run cannot go on in this graph."""
        if self._latest is None or self.state is None:
            self._refuse([Misfit("checkpoints that the graph's own checkpointer has lost")])
        elif self._may_not_fit:
            unfit = changes.unfit_steps(self._graph, self.saver, self._latest, self.state)
            self._refuse([misfit async for misfit in unfit])

    async def requested_context(self, allowed: Sequence[str]) -> dict[str, Any]:
        """The context values in the request that began the run. An answer cannot change them."""
        request, marks, storage = self._request, await self.last_marks(), self._threads.storage
        source = marks.get(CONTEXT_SOURCE)
        if not (source or "context" in request.metadata):
            return {}
        goes_on = marks.get(TURN) == request.turn_id or (
            not (marks.get(ENDED_AS) or answers.is_new(request))
            and await answers.open_question(storage, request)
        )
        if goes_on:
            if not source:
                return {}
            turns = await storage.turns(source[0])
            began = [turn.request for turn in turns if turn.request.turn_id == source[1]]
            if not began:
                await self.abandon("failed")
                raise TaskError("The context of your request has expired. Please send it again.")
            request = began[0]
        given = request.metadata.get("context") or {}
        if not isinstance(given, dict) or given.keys() - {*allowed}:
            keys = ", ".join(allowed)
            raise TaskError(f"metadata.context must be an object with only these keys: {keys}.")
        if given:
            self._context_source = [request.task_id, request.turn_id]
        return copy.deepcopy(given)

    async def asked(self) -> TurnRecord | None:
        """The turn whose question the user has. Storage is asked only if there can be one."""
        has_steps = self.state and self.state.tasks
        if self.ended_as or not (has_steps or self._may_not_fit or self.in_own_checkpointer):
            return None
        return await answers.open_question(self._threads.storage, self._request)

    def pending(self) -> list[Question]:
        """The questions in the loaded checkpoint, whether or not the user has seen them."""
        return (
            pending_questions(self._graph, self.state) if self.state and not self.ended_as else []
        )

    async def pending_now(self) -> list[Question]:
        return pending_questions(self._graph, await self._snapshot())

    async def last_raised(self) -> set[str]:
        """The ids of the interrupts that ended the last run, whatever a subgraph has on record."""
        tasks = (await self._snapshot()).tasks
        return {each.id for task in tasks if task.result is None for each in task.interrupts}

    async def values_before_step(self) -> Any:
        """The state without the unfinished step's writes, as a checkpoint read by id gives it."""
        assert self.state
        config = self.config
        config["configurable"]["checkpoint_id"] = self.state.config["configurable"]["checkpoint_id"]
        return (await self._graph.aget_state(config)).values

    async def conversation_values(self) -> tuple[Any, Mapping[str, Any]]:
        """The state from which a delegated task starts, and the marks of its checkpoint."""
        config = self._config_for(self._threads.reader(self._request.conversation))
        state = await self._graph.aget_state(config)
        return state.values, state.metadata or {}

    def mark(self, last_earlier_message: str | None) -> None:
        """Has every checkpoint from now on say that it is this turn's."""
        self.saver.stamp = self._stamp({LAST_EARLIER_MESSAGE: last_earlier_message or ""})

    def unasked(self) -> GraphChanged:
        """The error for a pending question that the changed graph has passed without asking."""
        nodes = "` and `".join(dict.fromkeys(self.state.next if self.state else ()))
        return GraphChanged(
            f"It has been changed, and the node `{nodes}` ran without asking, so your answer was "
            "not used. The task was stopped after that node."
        )

    def omit_lost_steps(self) -> None:
        """Drops the triggers of nodes that are gone, or a rollback would run them."""
        if self._latest and self._may_not_fit:
            self.saver.omit(changes.triggers(self._latest) - self._graph.channels.keys())

    async def abandon(self, state: State, *, as_ours: bool = True) -> None:
        """Drops the steps and questions still open, and the values that no longer fit."""
        saver = self._threads.writer(self._request.thread, self._lease)
        last_earlier = self.saver.stamp.get(LAST_EARLIER_MESSAGE, "")
        ending = {ENDED_AS: state, REPAIR: self.repair or "", LAST_EARLIER_MESSAGE: last_earlier}
        saver.stamp = self._stamp(ending | ({} if as_ours else {TURN: ""}))
        config = self._config_for(saver)
        if (latest := await saver.peek(config)) is None:
            return
        if self._misfits or latest.metadata.get(FINGERPRINT) != self._threads.fingerprint:
            unfit = await changes.unfit_values(self._graph, saver, latest)
            saver.omit(changes.triggers(latest) | {misfit.channel for misfit in unfit})
        saver.omit([misfit.channel for misfit in changes.invalid_fields(self._graph, latest)])
        try:
            await self._graph.aupdate_state(config, None, as_node=END)
        except LeaseLost:
            raise
        except Exception:  # a write that its reducer refuses would fail every later turn too
            saver.hides_writes = True
            await self._graph.aupdate_state(config, None, as_node=END)

    async def _snapshot(self) -> StateSnapshot:
        config = self._config_for(self.saver.for_snapshots())
        return await self._graph.aget_state(config, subgraphs=True)

    def _stamp(self, marks: dict[str, Any]) -> dict[str, Any]:
        graph = {FINGERPRINT: self._threads.fingerprint, STATE_KEYS: self._threads.state_keys}
        source = {CONTEXT_SOURCE: self._context_source} if self._context_source else {}
        return {TURN: self._request.turn_id, **graph, **source, **marks}

    def _refuse(self, misfits: list[Misfit]) -> None:
        if misfits:
            self._misfits = misfits
            needs = " and ".join(dict.fromkeys(misfit.what for misfit in misfits))
            raise GraphChanged(
                f"It has been changed, and what this conversation had stored needs {needs}. "
                "That part is dropped, and nothing more was done. Please send your request again."
            )

    def _config_for(self, saver: ThreadSaver) -> RunnableConfig:
        return {
            "configurable": {
                "thread_id": self._request.context_id,
                "user_id": self._request.graph_user_id,
                "checkpoint_ns": "",
                CONFIG_KEY_CHECKPOINTER: saver,
            }
        }

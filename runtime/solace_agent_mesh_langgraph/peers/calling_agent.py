"""The served agent as a caller of others: what it has for its calls, and what they inherit."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from ..concurrency import BackgroundTasks
from ..engine.lifecycle import Engine
from ..engine.turn import ActiveTurn
from ..files import Artifacts
from ..settings.serving import PeerSettings
from ..storage.contract import TaskStorage

if TYPE_CHECKING:
    from ..mesh.client import MeshClient

MAX_PAUSED_THREADS = 10_000

Withdraw = Callable[[ActiveTurn], Coroutine[Any, Any, None]]


@dataclass
class CallingAgent:
    """Code inside the graph finds this in `this_agent`."""

    peers_in_use: ClassVar[bool] = False  # set once the user's code imports a way to call them

    agent_name: str
    engine: Engine
    storage: TaskStorage
    settings: PeerSettings
    artifacts: Artifacts | None
    checks_scopes: bool  # whether a user needs SAM's scope to call a peer
    mesh: "MeshClient | None" = None
    stand_ins: Any = None  # in a test, what takes every call in the place of the peers
    # By thread, then by the peer's task: how to cancel a task whose question our user has.
    _questions: OrderedDict[str, dict[str | None, Withdraw]] = field(default_factory=OrderedDict)
    _background: BackgroundTasks = field(default_factory=BackgroundTasks)

    @contextmanager
    def provide(self, turn: ActiveTurn) -> Iterator[None]:
        """Wraps each turn. When a task ends, cancels the peers' tasks whose questions are open.

        The graph cannot do so itself, since no node runs when a paused task is canceled.
        """
        this_agent.set(self)
        yield
        if turn.attempt and turn.record.ends_task:
            for withdraw in self._questions.pop(turn.request.thread, {}).values():
                self._background.start(withdraw(turn))

    @contextmanager
    def asking_for_peer(
        self, thread: str, task_id: str | None, withdraw: Withdraw
    ) -> Iterator[None]:
        """The question stays on record if the block raises, as `interrupt()` does."""
        questions = self._questions.setdefault(thread, {})
        if len(self._questions) > MAX_PAUSED_THREADS:
            self._questions.popitem(last=False)
        questions[task_id] = withdraw
        yield
        del questions[task_id]


this_agent: ContextVar[CallingAgent] = ContextVar("this_agent")


def user_properties(turn: ActiveTurn | None) -> Mapping[str, Any]:
    """The request's user properties, if it came over the mesh."""
    if turn is None:
        return {}
    # A turn from storage has no properties until the queue delivers its message again.
    channels = turn.channel, *turn.duplicates
    return next((each for each in channels if not each.expects_redelivery), channels[0]).properties


def trace_context(turn: ActiveTurn | None) -> dict[str, str]:
    """Our own span if tracing is on, or else the caller's."""
    given = user_properties(turn)
    context = {k: given[k] for k in ("traceparent", "tracestate") if isinstance(given.get(k), str)}
    if tracing := sys.modules.get("opentelemetry.trace.propagation.tracecontext"):
        tracing.TraceContextTextMapPropagator().inject(context)
    return {key: text for key, text in context.items() if text.isascii() and text.isprintable()}

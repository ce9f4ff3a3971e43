"""Prometheus metrics. No label holds anything that a caller chose."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from .. import clock
from ..engine.lifecycle import Engine
from ..engine.outcomes import RefusalReason, RefusedOutcome
from ..engine.turn import ActiveTurn
from ..storage.contract import TaskStorage
from ..tasks import Request, State, StepState, Usage

# What `generate_latest` writes. The library's own constant names a version that old servers refuse.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
HANDED_BACK = "handed-back"
MAX_MODELS = 20  # a graph may let its callers name the model
MAX_TOOLS = 100  # a server may offer any number
COUNT_SECONDS = 1  # how long a scrape waits for the database
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)


class Metrics:
    def __init__(self, task_count: Callable[[], int], stuck_threads: Callable[[], int]) -> None:
        self._models: set[str] = set()  # the names that have a label of their own
        self._tools: set[str] = set()
        self._agents: dict[str, tuple[Engine, TaskStorage]] = {}
        self._storage: TaskStorage | None = None
        self._counting: asyncio.Task[None] | None = None
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        counter, gauge = partial(Counter, registry=registry), partial(Gauge, registry=registry)
        histogram = partial(Histogram, buckets=SECONDS, registry=registry)

        turns = counter("sam_turns", "Turns, by how they ended", ["outcome"])
        again = counter("sam_redeliveries", "Requests that came again", ["kind"])
        # Every series exists from the start, so that a rate counts its first event.
        self._turns = {state: turns.labels(state) for state in (*get_args(State), HANDED_BACK)}
        self._resumed, self._repeated = again.labels("resumed"), again.labels("repeated")
        self._duration = histogram("sam_turn_duration_seconds", "From request to reply")
        self._first_token = histogram(
            "sam_first_token_seconds", "From request to the first streamed text"
        )
        self._queue_wait = histogram(
            "sam_queue_wait_seconds",
            "From the sending of a request to the start of its graph",
            ["agent"],
        )

        self._tokens = counter("sam_tokens", "Model tokens", ["model", "kind"])
        self._problems = counter(
            "sam_model_problems", "Model calls that ended badly", ["model", "kind"]
        )
        self._tool_calls = counter(
            "sam_tool_calls", "Tool calls, by how they ended", ["tool", "outcome"]
        )
        self._tool_duration = histogram("sam_tool_duration_seconds", "Of a tool call", ["tool"])

        self._watch("sam_tasks_in_flight", "Tasks running or waiting here", task_count)
        self._watch("sam_stuck_threads", "Sync nodes that outlive their task", stuck_threads)
        self._paused = gauge("sam_tasks_paused", "Tasks that wait for an answer", ["agent"])
        self._stored = gauge("sam_stored_bytes", "What the database takes on disk", ["agent"])

    def watch_broker(self, is_connected: Callable[[], bool]) -> None:
        self._watch("sam_broker_connected", "1 while the broker is connected", is_connected)

    def watch_database(self, storage: TaskStorage) -> None:
        """The agents of a process share one pool, so any one's storage will do."""
        self._storage = storage
        self._watch("sam_database_connected", "1 while the database answers", lambda: storage.ready)

    def watch_agent(self, name: str, engine: Engine, storage: TaskStorage) -> None:
        self._agents[name], queue_wait = (engine, storage), self._queue_wait.labels(name)

        def note_wait(request: Request) -> None:
            lag = request.route.get("clock_lag", 0)
            queue_wait.observe(max(clock.now() - request.sent_at - lag, 0))

        @contextmanager
        def observe(turn: ActiveTurn) -> Iterator[None]:
            turn.on_first_run = note_wait
            yield
            if isinstance(turn.outcome, RefusedOutcome):
                engine.refusals[turn.outcome.reason] += 1

        engine.add_observer(observe)

    @contextmanager
    def observe(self, turn: ActiveTurn) -> Iterator[None]:
        try:
            yield
        finally:
            self._record(turn)

    async def scrape(self) -> tuple[bytes, str]:
        """The page. If the database is slow, paused tasks and stored bytes are as last counted."""
        if self._counting is None or self._counting.done():
            self._counting = asyncio.create_task(self._count_stored())
        await asyncio.wait([self._counting], timeout=COUNT_SECONDS)
        return self.render()

    def close(self) -> None:
        if self._counting:
            self._counting.cancel()

    def collect(self) -> Iterator[Metric]:
        """The figures that are read only for a scrape."""
        waiting = GaugeMetricFamily("sam_turns_waiting", "Turns not yet begun", labels=["agent"])
        refusals = CounterMetricFamily(
            "sam_refusals", "Requests that were not run", labels=["agent", "reason"]
        )
        for name, (engine, _) in self._agents.items():
            waiting.add_metric([name], engine.waiting_count)
            for reason in get_args(RefusalReason):
                refusals.add_metric([name, reason], engine.refusals[reason])
        yield from (waiting, refusals)
        if self._storage:
            pool = GaugeMetricFamily("sam_database_connections", "The pool", labels=["state"])
            for state, count in self._storage.connections.items():
                pool.add_metric([state], count)
            yield pool

    def render(self) -> tuple[bytes, str]:
        """The body and content type of an answer to a scrape."""
        return generate_latest(self._registry), CONTENT_TYPE

    def _watch(self, name: str, description: str, read: Callable[[], float]) -> None:
        Gauge(name, description, registry=self._registry).set_function(read)

    async def _count_stored(self) -> None:
        for name, (engine, storage) in self._agents.items():
            if engine.ready:
                count = await storage.count_paused()
                self._paused.labels(name).set(count)
                size = await storage.stored_bytes()
                self._stored.labels(name).set(size)

    def _record(self, turn: ActiveTurn) -> None:
        if turn.repeated:  # whichever delivery reached the outcome has counted it
            self._repeated.inc()
            return
        if turn.attempt > 1:
            self._resumed.inc()
        if turn.first_token_at is not None:
            self._first_token.observe(turn.first_token_at - turn.received_at)
        self._turns[turn.outcome.state if turn.outcome else HANDED_BACK].inc()
        if turn.outcome:
            self._duration.observe(time.monotonic() - turn.received_at)
            for model, usage in turn.outcome.usage.items():
                self._count_tokens(model, usage)
            for call in turn.outcome.steps.tool_calls:
                self._count_tool_call(*call)

    def _count_tool_call(self, tool: str, state: StepState, seconds: float) -> None:
        label = _label(tool, self._tools, MAX_TOOLS)
        for each in get_args(StepState):  # so that a rate counts a tool's first failure
            self._tool_calls.labels(label, each).inc(each == state)
        self._tool_duration.labels(label).observe(seconds)

    def _count_tokens(self, model: str, usage: Usage) -> None:
        label = _label(model, self._models, MAX_MODELS)
        for kind, count in usage.tokens.items():
            self._tokens.labels(label, kind.removesuffix("_tokens")).inc(max(count, 0))
        for problem in usage.problems:
            self._problems.labels(label, problem).inc()


def _label(name: str, known: set[str], limit: int) -> str:
    """The first `limit` names get labels of their own, and all later names share "other"."""
    label = name[:100].encode(errors="replace").decode()
    if len(known) < limit:
        known.add(label)
    return label if label in known else "other"

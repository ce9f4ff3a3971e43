"""Prometheus metrics. No label holds anything that a caller chose."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from ..engine.turn import ActiveTurn
from ..tasks import State, Usage

# What `generate_latest` writes. The library's own constant names a version that old servers refuse.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
HANDED_BACK = "handed-back"
MAX_MODELS = 20  # a graph may let its callers name the model
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)


class Metrics:
    def __init__(self, task_count: Callable[[], int], stuck_threads: Callable[[], int]) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        turns = Counter("sam_turns", "Turns, by how they ended", ["outcome"], registry=registry)
        again = Counter("sam_redeliveries", "Requests that came again", ["kind"], registry=registry)
        # Every series exists from the start, so that a rate counts its first event.
        self._turns = {state: turns.labels(state) for state in (*get_args(State), HANDED_BACK)}
        self._resumed, self._repeated = again.labels("resumed"), again.labels("repeated")
        self._duration = Histogram(
            "sam_turn_duration_seconds", "From request to reply", buckets=SECONDS, registry=registry
        )
        self._first_token = Histogram(
            "sam_first_token_seconds",
            "From request to the first streamed text",
            buckets=SECONDS,
            registry=registry,
        )
        self._tokens = Counter("sam_tokens", "Model tokens", ["model", "kind"], registry=registry)
        self._models: set[str] = set()
        in_flight = Gauge("sam_tasks_in_flight", "Tasks running or waiting here", registry=registry)
        in_flight.set_function(task_count)
        stuck = Gauge("sam_stuck_threads", "Sync nodes that outlive their task", registry=registry)
        stuck.set_function(stuck_threads)

    @contextmanager
    def observe(self, turn: ActiveTurn) -> Iterator[None]:
        try:
            yield
        finally:
            self._record(turn)

    def render(self) -> tuple[bytes, str]:
        """The body and content type of an answer to a scrape."""
        return generate_latest(self._registry), CONTENT_TYPE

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

    def _count_tokens(self, model: str, usage: Usage) -> None:
        label = model[:100].encode(errors="replace").decode()
        if len(self._models) < MAX_MODELS:
            self._models.add(label)
        label = label if label in self._models else "other"
        for kind, count in asdict(usage).items():
            self._tokens.labels(label, kind.removesuffix("_tokens")).inc(max(count, 0))

"""Passes a task's events to whoever watches it. A task never waits for them, or needs them."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..engine.caller import Caller
from ..engine.events import Began, Delta, Event, Status
from ..tasks import Outcome, Request, TurnRecord

News = (
    Began | Delta | Status | TurnRecord | None
)  # a turn that has ended; None when the agent closes


class Audience:
    def __init__(self) -> None:
        self._seats: dict[str, set[asyncio.Queue[News]]] = {}
        self._closed = False

    @contextmanager
    def seat(self, task_id: str) -> Iterator[asyncio.Queue[News]]:
        queue: asyncio.Queue[News] = asyncio.Queue()
        if self._closed:
            queue.put_nowait(None)
        seats = self._seats.setdefault(task_id, set())
        seats.add(queue)
        try:
            yield queue
        finally:
            seats.remove(queue)
            if not seats:
                del self._seats[task_id]

    def tell(self, task_id: str, news: News) -> None:
        for queue in self._seats.get(task_id, ()):
            queue.put_nowait(news)

    def dismiss(self) -> None:
        self._closed = True
        for task_id in self._seats:
            self.tell(task_id, None)


class Reporter(Caller):
    def __init__(
        self,
        request: Request,
        audience: Audience,
        on_outcome: Callable[[Request], None],
        *,
        durable: bool,
    ) -> None:
        self.streams, self.comes_back = request.route["streams"], durable
        self.properties = request.route.get("trace", {})  # passed on to the agents that it calls
        self._draft: list[str] = []
        self._latest: Began | Status | None = None
        self._request, self._audience, self._on_outcome = request, audience, on_outcome
        self._decided = False

    def so_far(self) -> Iterator[News]:
        if self._latest:
            yield self._latest
        if self._draft:
            yield Delta("".join(self._draft))

    def emit(self, event: Event) -> None:
        if isinstance(event, Began | Delta | Status) and not self._decided:
            if isinstance(event, Delta):
                self._draft.append(event.text)
            else:
                self._latest = event
            self._audience.tell(self._request.task_id, event)

    async def pack(self, outcome: Outcome) -> Outcome:
        """The engine goes on to stream the outcome's text, but a question is no artifact."""
        self._decided = True
        return outcome

    async def deliver(self, outcome: Outcome, *, repeated: bool) -> None:
        self._audience.tell(self._request.task_id, TurnRecord(self._request, outcome))
        self._on_outcome(self._request)  # even if repeated: a retry may have missed the first

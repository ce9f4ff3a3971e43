"""Passes a task's events to whoever watches it. A task never waits for them, or needs them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from ..tasks import Outcome, Request, TurnRecord
from .channel import ReplyChannel
from .events import Began, Delta, Event, Status

TaskEvent = Began | Delta | Status | TurnRecord  # the record is that of a turn that has ended
Subscription = asyncio.Queue[TaskEvent | None]  # None when the agent closes


class Subscriptions:
    def __init__(self) -> None:
        self._by_task: dict[str, set[Subscription]] = {}
        self._closed = False

    @contextmanager
    def subscribe(self, task_id: str) -> Iterator[Subscription]:
        subscription = Subscription()
        if self._closed:
            subscription.put_nowait(None)
        subscriptions = self._by_task.setdefault(task_id, set())
        subscriptions.add(subscription)
        try:
            yield subscription
        finally:
            subscriptions.remove(subscription)
            if not subscriptions:
                del self._by_task[task_id]

    def publish(self, task_id: str, event: TaskEvent | None) -> None:
        for subscription in self._by_task.get(task_id, ()):
            subscription.put_nowait(event)

    def close(self) -> None:
        self._closed = True
        for task_id in self._by_task:
            self.publish(task_id, None)


class SubscriberChannel(ReplyChannel):
    """For a caller who may hang up and subscribe again, and who has no topic to reply to."""

    def __init__(self, request: Request, subscriptions: Subscriptions) -> None:
        self._request, self._subscriptions = request, subscriptions
        self._text: list[str] = []
        self._status: Began | Status | None = None
        self._decided = False

    def so_far(self) -> Iterator[TaskEvent]:
        """What a subscriber who comes now has missed."""
        if self._status:
            yield self._status
        if self._text:
            yield Delta("".join(self._text))

    def emit(self, event: Event) -> None:
        if isinstance(event, Began | Delta | Status) and not self._decided:
            if isinstance(event, Delta):
                self._text.append(event.text)
            else:
                self._status = event
            self._subscriptions.publish(self._request.task_id, event)

    async def prepare(self, outcome: Outcome) -> Outcome:
        """The worker goes on to stream the outcome's text, which subscribers get in the record."""
        self._decided = True
        return outcome

    async def deliver(self, outcome: Outcome, *, repeated: bool) -> None:
        self._subscriptions.publish(self._request.task_id, TurnRecord(self._request, outcome))

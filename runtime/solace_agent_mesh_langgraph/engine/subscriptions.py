"""Passes a task's events to whoever watches it. A task never waits for them, or needs them."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from enum import Enum, auto

from ..tasks import Outcome, Request, TurnRecord
from .channel import Began, Delta, Event, ReplyChannel, Status

Update = Began | Delta | Status  # after `Began`, the text starts afresh
TaskEvent = Update | TurnRecord  # the record is that of a turn that has ended


class Notice(Enum):
    CHANGED = auto()  # the task may have changed in storage
    CLOSED = auto()  # the agent closes


Subscription = asyncio.Queue[TaskEvent | Notice]


class Subscriptions:
    def __init__(self) -> None:
        self._by_task: dict[str, set[Subscription]] = {}
        self._by_conversation: dict[str, set[Subscription]] = {}
        self._closed = False

    @property
    def task_ids(self) -> Collection[str]:
        return self._by_task.keys()

    @contextmanager
    def subscribe(self, task: Request) -> Iterator[Subscription]:
        subscription = Subscription()
        if self._closed:
            subscription.put_nowait(Notice.CLOSED)
        entries = (self._by_task, task.task_id), (self._by_conversation, task.conversation)
        for index, key in entries:
            index.setdefault(key, set()).add(subscription)
        try:
            yield subscription
        finally:
            for index, key in entries:
                index[key].remove(subscription)
                if not index[key]:
                    del index[key]

    def publish(self, task_id: str, event: TaskEvent | Notice) -> None:
        for subscription in self._by_task.get(task_id, ()):
            subscription.put_nowait(event)

    def note_change(self, conversation: str) -> None:
        for subscription in self._by_conversation.get(conversation, ()):
            subscription.put_nowait(Notice.CHANGED)

    def close(self) -> None:
        self._closed = True
        for task_id in self._by_task:
            self.publish(task_id, Notice.CLOSED)


class Progress:
    """What a subscriber who comes late to a turn has missed."""

    def __init__(self) -> None:
        self._began = False
        self._status: Status | None = None
        self._text: list[str] = []

    def add(self, update: Update) -> None:
        match update:
            case Began():
                self._began, self._status, self._text = True, None, []
            case Status():
                self._status = update
            case Delta(text):
                self._text.append(text)

    def so_far(self) -> Iterator[Update]:
        if self._began:
            yield Began()
        if self._status:
            yield self._status
        if self._text:
            yield Delta("".join(self._text))


class SubscriberChannel(ReplyChannel):
    """For a caller who may hang up and subscribe again, and who has no topic to reply to."""

    def __init__(self, request: Request, subscriptions: Subscriptions) -> None:
        self._request, self._subscriptions = request, subscriptions
        self._progress = Progress()
        self._decided = False

    def so_far(self) -> Iterator[Update]:
        return self._progress.so_far()

    def emit(self, event: Event) -> None:
        if isinstance(event, Began | Delta | Status) and not self._decided:
            self._progress.add(event)
            self._subscriptions.publish(self._request.task_id, event)

    async def prepare(self, outcome: Outcome) -> Outcome:
        """The worker goes on to stream the outcome's text, which subscribers get in the record."""
        self._decided = True
        return outcome

    async def deliver(self, outcome: Outcome, *, repeated: bool) -> None:
        self._subscriptions.publish(self._request.task_id, TurnRecord(self._request, outcome))

"""Passes a task's events to whoever watches it. A task never waits for them, or needs them."""

import asyncio
import json
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from dataclasses import dataclass, field
from enum import Enum, auto

from ..storage.contract import Mail, Mailbox, Watch
from ..tasks import Outcome, Request, TurnRecord
from .channel import Began, Delta, Event, ReplyChannel, Status
from .scheduler import Scheduler

BATCH_SECONDS = 0.05  # the least time between two sends, and between two fetches
# Without a notification, as behind PgBouncer:
BUSY_POLL_SECONDS = 0.1  # within a second of the last event
IDLE_POLL_SECONDS = 0.5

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


@dataclass
class _RemoteTask:
    version: str = ""
    turn_id: str = ""
    progress: Progress = field(default_factory=Progress)


class Relay:
    """Brings subscribers the events of tasks that other replicas run, and sends ours to theirs.

    A replica asks storage one question at a time for all its subscribers, however many they are.
    """

    def __init__(
        self, mailbox: Mailbox, subscriptions: Subscriptions, scheduler: Scheduler
    ) -> None:
        self._mailbox, self._subscriptions, self._scheduler = mailbox, subscriptions, scheduler
        self._watched: dict[str, _RemoteTask] = {}  # by task id
        self._receiving: asyncio.Task[None] | None = None
        self._sending: dict[Watch, asyncio.Task[None]] = {}
        self._closed = False
        mailbox.on_watches(self._serve)

    def close(self) -> None:
        self._closed = True
        self._serve(set())
        if self._receiving:
            self._receiving.cancel()

    # For our subscribers.

    def follow(self, task_id: str, ended_turn_id: str | None) -> Iterator[Update]:
        """Call it for each new subscriber. Gives what the subscriber has missed."""
        if self._receiving is None or self._receiving.done():
            self._receiving = asyncio.create_task(self._receive(), context=Context())
        if not self._is_elsewhere(task_id):
            return iter(())
        if not (task := self._watched.get(task_id)):
            self._mailbox.arrived.set()
        return task.progress.so_far() if task and task.turn_id != ended_turn_id else iter(())

    def _is_elsewhere(self, task_id: str) -> bool:
        """A turn that goes on waiting here may be waiting for its own run on another replica."""
        lately = time.monotonic() - IDLE_POLL_SECONDS
        turns = self._scheduler.turns_of(task_id)
        return not any(turn.is_running or turn.received_at > lately for turn in turns)

    async def _receive(self) -> None:
        busy_until = 0.0
        while (self._subscriptions.task_ids or self._watched) and not self._closed:
            pause = BUSY_POLL_SECONDS if time.monotonic() < busy_until else IDLE_POLL_SECONDS
            with suppress(TimeoutError):
                async with asyncio.timeout(pause - BATCH_SECONDS):
                    await self._mailbox.arrived.wait()
            self._mailbox.arrived.clear()
            wanted = list(filter(self._is_elsewhere, self._subscriptions.task_ids))
            if wanted or self._watched:
                known = self._watched
                self._watched = {each: known.get(each) or _RemoteTask() for each in wanted}
                if (found := await self._mailbox.receive(wanted)) is None:
                    self._watched = known | self._watched
                for task_id, mail in (found or {}).items():
                    if mail.batches or not self._watched[task_id].version:
                        busy_until = time.monotonic() + 1
                    self._deliver(task_id, mail)
            await asyncio.sleep(BATCH_SECONDS)

    def _deliver(self, task_id: str, mail: Mail) -> None:
        task = self._watched[task_id]
        for task.turn_id, batch in mail.batches:
            for update in _decode(batch):
                task.progress.add(update)
                self._subscriptions.publish(task_id, update)
        if task.version != mail.version:
            task.version = mail.version
            self._subscriptions.publish(task_id, Notice.CHANGED)

    # For the subscribers of other replicas.

    def _serve(self, watches: set[Watch]) -> None:
        for watch in self._sending.keys() - watches:
            self._sending.pop(watch).cancel()
        for watch in watches - self._sending.keys():
            self._sending[watch] = asyncio.create_task(self._send(watch))

    async def _send(self, watch: Watch) -> None:
        turn = next((t for t in self._scheduler if t.request.turn_id == watch.turn_id), None)
        if not (turn and isinstance(turn.channel, SubscriberChannel)):
            return
        with self._subscriptions.subscribe(turn.request) as subscription:
            for missed in turn.channel.so_far():
                subscription.put_nowait(missed)
            while True:
                events = [await subscription.get()]
                events += [subscription.get_nowait() for _ in range(subscription.qsize())]
                updates = [each for each in events if isinstance(each, Began | Delta | Status)]
                if not await self._mailbox.send(watch, _encode(updates)):
                    self._sending.pop(watch, None)  # the next report starts it from the beginning
                    return
                if any(isinstance(each, TurnRecord) for each in events):
                    return
                await asyncio.sleep(BATCH_SECONDS)


def _encode(updates: list[Update]) -> bytes:
    written: list[list[str]] = []
    for update in updates:
        match update, written:
            case Delta(text), [*_, ["delta", _] as last]:
                last[1] += text
            case Delta(text), _:
                written.append(["delta", text])
            case Status(text), _:
                written.append(["status", text])
            case Began(), _:
                written.append(["began"])
    return json.dumps(written).encode()


def _decode(batch: bytes) -> Iterator[Update]:
    """Passes over the kinds that only a later release knows."""
    for written in json.loads(batch):
        match written:
            case ["delta", text]:
                yield Delta(text)
            case ["status", text]:
                yield Status(text)
            case ["began"]:
                yield Began()

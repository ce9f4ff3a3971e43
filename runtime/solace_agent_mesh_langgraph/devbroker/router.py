"""The broker's options, the state that all clients share, and where a published message goes."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..errors import SetupError
from .queues import MAX_TOPIC, SHARE_PREFIX, Line, Message, Queue, Spool, Subscriptions
from .wire import GUARANTEED, MAY_CONSUME, QUEUE_PREFIX, TEMPORARY_QUEUE_PREFIX, Refused, frame

MAX_QUEUES = 1_000
MAX_DURABLE_NAME, MAX_TEMPORARY_NAME = 200, 250
QUEUE_NAME = re.compile(r"(?!#)[^/'<>*?&;]+(/[^/'<>*?&;]+)*")


@dataclass(frozen=True, kw_only=True)
class Options:
    tls_cert: str | Path | None = None
    tls_key: str | Path | None = None

    # With none of these any login is accepted; otherwise only the ones given.
    user: str | None = None
    password: str | None = None
    tokens: Sequence[str] = ()
    tls_client_ca: str | Path | None = None

    queues: Mapping[str, Sequence[str]] = field(default_factory=dict)  # name: subscriptions
    exclusive_queues: bool = False  # the provisioned ones
    forbid_queues: Literal["durable", "all"] | None = None
    refuse_publish: Sequence[str] = ()
    refuse_count: int | None = None
    refuse_subscribe: Sequence[str] = ()
    refuse_unmatched: bool = False

    max_message_size: int = 10_000_000
    queue_quota: int = 100_000_000
    total_quota: int = 500_000_000
    max_unacked: int = 10_000
    missed_keepalives: int = 3
    linger: float = 60.0
    respect_ttl: bool = False


@dataclass(eq=False)
class Client:
    name: bytes
    user: bytes
    line: Line
    subscriptions: Subscriptions = field(default_factory=Subscriptions)
    last_turn: int = 0  # when a shared subscription last chose it


@dataclass
class PublisherFlow:
    """Outlives its connection, so that a client that comes back learns where to go on."""

    id: int
    name: bytes
    last_id: int = 0


class Router:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.clients: dict[bytes, Client] = {}
        self.queues: dict[bytes, Queue] = {}
        self.publisher_flows: dict[bytes, PublisherFlow] = {}
        self.flow_ids = itertools.count(1)
        self._turns = itertools.count(1)
        self._spool = Spool()
        self._forbidden_topics = _configured(options.refuse_publish)
        self._refusals = 0
        self.forbidden_subscriptions = _configured(options.refuse_subscribe)
        for name, subscriptions in options.queues.items():
            if not _is_queue_name(name.encode(), durable=True):
                raise SetupError(
                    f"{name!r} is not a queue name. Give up to {MAX_DURABLE_NAME} characters, "
                    "with none of '<>*?&; and with no empty level or leading #."
                )
            queue = self.add_queue(name.encode(), durable=True, exclusive=options.exclusive_queues)
            queue.subscriptions = _configured(subscriptions)
            if options.forbid_queues:
                queue.permissions = MAY_CONSUME

    def queue(self, name: bytes) -> Queue:
        queue = self.queues.get(name.removeprefix(QUEUE_PREFIX))
        if queue is None:
            raise Refused(503, "Unknown Queue")
        return queue

    def add_queue(
        self,
        name: bytes,
        *,
        durable: bool,
        exclusive: bool,
        respects_ttl: bool = False,
        max_redelivery: int = 0,
    ) -> Queue:
        if not _is_queue_name(name, durable=durable):
            raise Refused(400, "Queue Name Parse Error")
        if len(self.queues) >= MAX_QUEUES:
            raise Refused(503, "No More Non-Durable Queue or Topic Endpoint")
        queue = self.queues[name] = Queue(
            name=name,
            spool=self._spool,
            durable=durable,
            exclusive=exclusive,
            respects_ttl=respects_ttl or self.options.respect_ttl,
            max_redelivery=max_redelivery,
            max_unacked=self.options.max_unacked,
            quota=self.options.queue_quota,
        )
        return queue

    def delete_queue(self, queue: Queue) -> None:
        del self.queues[queue.name]
        self._spool.size -= queue.size
        queue.waiting.clear()
        for consumer in queue.consumers:
            consumer.evict()

    def route(self, topic: bytes, message: Message) -> None:
        """Give the message to everyone who wants it. A refused one reaches no queue."""
        self._check_publish(topic, message)
        if topic.startswith((QUEUE_PREFIX, TEMPORARY_QUEUE_PREFIX)):
            queue = self.queues.get(topic.removeprefix(QUEUE_PREFIX))
            if queue is None:
                raise Refused(400, "Queue Not Found")
            self._store(message, [queue])
            return
        queues = [queue for queue in self.queues.values() if queue.subscriptions.matching(topic)]
        self._store(message, queues)
        if subscribers := self._direct_subscribers(topic):
            data = frame(message.word & ~GUARANTEED, message.params, message.body)
            for client in subscribers:
                if not client.line.congested:  # direct delivery is at most once
                    client.line.send(data)
        if self.options.refuse_unmatched and not queues:
            raise Refused(503, "No Subscription Match")  # though direct subscribers have it

    def _check_publish(self, topic: bytes, message: Message) -> None:
        if not 0 < len(topic) <= MAX_TOPIC:
            raise Refused(400, "Topic Parse Error")
        if len(message.body) > self.options.max_message_size:
            raise Refused(400, "Document Is Too Large")
        if self._forbidden_topics.matching(topic) and self._refusals != self.options.refuse_count:
            self._refusals += 1
            raise Refused(403, "Publish ACL Denied")

    def _store(self, message: Message, queues: list[Queue]) -> None:
        size = message.size
        room = self.options.total_quota - self._spool.size
        with_room = [queue for queue in queues if queue.size + size <= queue.quota]
        with_room = with_room[: room // size]
        # A direct message has no publisher to tell, so it just passes a full queue by.
        full = set(queues).difference(with_room)
        if message.word & GUARANTEED and any(queue.rejects_when_full for queue in full):
            raise Refused(503, "Spool Over Quota")
        for queue in with_room:
            queue.put(message)

    def _direct_subscribers(self, topic: bytes) -> set[Client]:
        chosen: set[Client] = set()
        groups: dict[bytes, list[Client]] = {}
        for client in self.clients.values():
            for subscription in client.subscriptions.matching(topic):
                if SHARE_PREFIX.match(subscription):
                    groups.setdefault(subscription, []).append(client)
                else:
                    chosen.add(client)
        for members in groups.values():
            member = min(members, key=lambda each: each.last_turn)
            member.last_turn = next(self._turns)
            chosen.add(member)
        return chosen


def _is_queue_name(name: bytes, *, durable: bool) -> bool:
    text = (name if durable else name.removeprefix(TEMPORARY_QUEUE_PREFIX)).decode(errors="replace")
    fits = len(text) <= MAX_DURABLE_NAME if durable else len(name) <= MAX_TEMPORARY_NAME
    return fits and QUEUE_NAME.fullmatch(text) is not None


def _configured(patterns: Iterable[str]) -> Subscriptions:
    subscriptions = Subscriptions()
    for pattern in dict.fromkeys(patterns):
        try:
            subscriptions.add(pattern.encode())
        except Refused:
            raise SetupError(
                f"{pattern!r} is not a topic pattern. "
                f"Give levels that are not empty, joined by '/', in at most {MAX_TOPIC} bytes."
            ) from None
    return subscriptions

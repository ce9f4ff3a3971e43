"""Queues, their subscriptions, and the consumers bound to them."""

from __future__ import annotations

import asyncio
import bisect
import itertools
import re
import struct
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from .wire import (
    ALL_PERMISSIONS,
    GUARANTEED,
    MUST_UNDERSTAND,
    Arg,
    Header,
    Op,
    Refused,
    flow_frame,
    frame,
    param,
    status,
)

MAX_SUBSCRIPTIONS = 10_000  # on one connection or queue
MAX_TOPIC = 250
SHARE_PREFIX = re.compile(rb"^#share/[^/]+/")
# Charged to quotas for each message, so that empty ones fill a queue too.
BOOKKEEPING_BYTES = 400
# Three header parameters in one step: the id, the previous id on this flow, and the flow.
DELIVERY = struct.Struct(">BBQBBQBBI")
ID, PREVIOUS_ID = MUST_UNDERSTAND | Header.ID, MUST_UNDERSTAND | Header.PREVIOUS_ID


class Subscriptions:
    def __init__(self) -> None:
        self._patterns: dict[bytes, re.Pattern[bytes]] = {}

    def __contains__(self, subscription: bytes) -> bool:
        return subscription in self._patterns

    def add(self, subscription: bytes) -> None:
        if subscription in self._patterns:
            raise Refused(400, "Subscription Already Exists")
        if len(self._patterns) >= MAX_SUBSCRIPTIONS:
            raise Refused(400, "Max Num Subscriptions Exceeded")
        self._patterns[subscription] = _compile(subscription)

    def remove(self, subscription: bytes) -> None:
        if self._patterns.pop(subscription, None) is None:
            raise Refused(400, "Subscription Not Found")

    def matching(self, topic: bytes) -> list[bytes]:
        return [text for text, pattern in self._patterns.items() if pattern.fullmatch(topic)]


def _compile(subscription: bytes) -> re.Pattern[bytes]:
    """A `*` that ends a level matches the rest of it; a last level `>` matches one or more."""
    levels = SHARE_PREFIX.sub(b"", subscription).split(b"/")
    if not all(levels) or len(subscription) > MAX_TOPIC:
        raise Refused(400, "Topic Parse Error")
    parts = [
        re.escape(level[:-1]) + b"[^/]*" if level.endswith(b"*") else re.escape(level)
        for level in levels
    ]
    if levels[-1] == b">":
        parts[-1] = b".+"
    spare_inboxes = b"(?!#P2P/)" if levels[0] in (b"*", b">") else b""
    return re.compile(spare_inboxes + b"/".join(parts), re.DOTALL)


class Line(Protocol):
    """The way back to one client."""

    @property
    def congested(self) -> bool: ...

    def send(self, data: bytes) -> None: ...

    def drop(self, reason: str) -> None: ...


@dataclass(slots=True)
class Message:
    word: int
    params: bytes  # the end-to-end header parameters, still encoded
    body: bytes  # payload and user properties, which a broker need not parse
    mode: bytes
    expires: float | None

    @property
    def size(self) -> int:
        return len(self.params) + len(self.body) + BOOKKEEPING_BYTES


@dataclass(slots=True)
class Entry:
    """A message's place on one queue."""

    order: int
    message: Message
    deliveries: int = 0
    delivery_id: int = 0  # of the latest delivery
    holder: bytes = b""  # the client that got it


@dataclass(eq=False)
class Consumer:
    id: int
    client_name: bytes
    line: Line
    queue: Queue
    window: int
    wants_updates: bool
    last_sent: int = 0
    in_transit: deque[int] = field(default_factory=deque)  # receipt not yet confirmed
    # In rising order. A plain dict is slow to iterate after many removals from its front.
    unsettled: OrderedDict[int, Entry] = field(default_factory=OrderedDict)

    def has_room(self) -> bool:
        return (
            len(self.in_transit) < self.window
            and len(self.unsettled) < self.queue.max_unacked
            and not self.line.congested
        )

    def deliver(self, entry: Entry, delivery_id: int) -> None:
        message = entry.message
        params = message.params + param(Header.MODE, message.mode)
        params += DELIVERY.pack(
            ID, 10, delivery_id, PREVIOUS_ID, 10, self.last_sent, Header.FLOW, 6, self.id
        )
        if entry.deliveries:
            params += param(Header.REDELIVERED)
        entry.deliveries += 1
        entry.delivery_id, entry.holder = delivery_id, self.client_name
        self.last_sent = delivery_id
        self.in_transit.append(delivery_id)
        self.unsettled[delivery_id] = entry
        self.line.send(frame(message.word | GUARANTEED, params, message.body))

    def confirm_receipt(self, last_id: int) -> None:
        while self.in_transit and self.in_transit[0] <= last_id:
            self.in_transit.popleft()

    def take(self, low: int, high: int) -> list[Entry]:
        """Remove a range of deliveries. The client repeats ranges, and starts some at zero."""
        ids: Iterable[int] = range(low, high + 1)
        if high - low >= len(self.unsettled):
            ids = list(itertools.takewhile(lambda each: each <= high, self.unsettled))
        return [self.unsettled.pop(each) for each in ids if each >= low and each in self.unsettled]

    def evict(self) -> None:
        """Its queue is gone, so there is nothing left to settle."""
        self.unsettled.clear()
        flow = param(Arg.FLOW, self.id.to_bytes(4))
        self.line.send(flow_frame(Op.UNBIND, status(503, "Unknown Queue"), flow))

    def announce_active(self) -> None:
        if self.wants_updates:
            args = param(Arg.FLOW, self.id.to_bytes(4)) + param(Arg.ACTIVE, b"\x01")
            self.line.send(flow_frame(Op.FLOW_UPDATE, b"", args))


@dataclass
class Spool:
    """The bytes held by all queues together."""

    size: int = 0


@dataclass(eq=False, kw_only=True)
class Queue:
    name: bytes
    spool: Spool
    durable: bool
    exclusive: bool
    respects_ttl: bool
    max_redelivery: int  # zero is no limit
    max_unacked: int
    quota: int
    rejects_when_full: bool = True  # or it drops the message, and tells nobody
    owner: bytes | None = None  # the user who created it
    permissions: int = ALL_PERMISSIONS  # of every other user
    size: int = 0
    subscriptions: Subscriptions = field(default_factory=Subscriptions)
    waiting: deque[Entry] = field(default_factory=deque)
    consumers: deque[Consumer] = field(default_factory=deque)
    deletion: asyncio.TimerHandle | None = None

    def __post_init__(self) -> None:
        # The client ignores an id it has seen, so ids start from the clock to outlast a restart.
        self._ids = itertools.count(time.time_ns() // 1000)

    def require(self, permission: int, user: bytes) -> None:
        if user != self.owner and not self.permissions & permission:
            raise Refused(403, "Permission Not Allowed")

    def put(self, message: Message) -> None:
        self._charge(message.size)
        self.waiting.append(Entry(next(self._ids), message))
        self.dispatch()

    def dispatch(self) -> None:
        while self.waiting and (consumer := self._next_consumer()):
            entry = self.waiting.popleft()
            expires = entry.message.expires
            if self.respects_ttl and expires and expires < time.monotonic():
                self.discard([entry])
            else:
                consumer.deliver(entry, next(self._ids))

    def discard(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._charge(-entry.message.size)

    def put_back(self, entries: Iterable[Entry]) -> None:
        for entry in sorted(entries, key=lambda each: each.order, reverse=True):
            if self.max_redelivery and entry.deliveries > self.max_redelivery:
                self.discard([entry])
            else:
                bisect.insort(self.waiting, entry, key=lambda each: each.order)

    def attach(self, consumer: Consumer, last_received: int) -> bool:
        """Bind a consumer, and tell whether it is the one, or among those, that get messages."""
        self.consumers.append(consumer)
        if not self.exclusive:
            return True
        if len(self.consumers) > 1:
            return False
        if last_received:
            self._resume(consumer, last_received)
        return True

    def detach(self, consumer: Consumer) -> None:
        was_active = self.exclusive and self.consumers[0] is consumer
        self.consumers.remove(consumer)
        self.put_back(consumer.unsettled.values())
        if was_active and self.consumers:
            self.consumers[0].announce_active()
        self.dispatch()

    def _resume(self, consumer: Consumer, last_received: int) -> None:
        """Leave with a reconnected consumer what it says it already has."""
        held = {
            entry.delivery_id: entry
            for entry in self.waiting
            if entry.holder == consumer.client_name and entry.delivery_id <= last_received
        }
        consumer.unsettled.update(sorted(held.items()))
        self.waiting = deque(entry for entry in self.waiting if entry.delivery_id not in held)

    def _next_consumer(self) -> Consumer | None:
        if self.exclusive:
            return self.consumers[0] if self.consumers and self.consumers[0].has_room() else None
        for _ in range(len(self.consumers)):
            self.consumers.rotate(-1)
            if self.consumers[-1].has_room():
                return self.consumers[-1]
        return None

    def _charge(self, size: int) -> None:
        self.size += size
        self.spool.size += size

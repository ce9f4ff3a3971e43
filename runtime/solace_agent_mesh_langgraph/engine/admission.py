"""Decides how much work a replica takes in, and which turns run: by slots, users and bytes.

Transports ask `Admission` how much to take. Each turn has a `Ticket`, through which it waits.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from pathlib import Path

from .. import jsontext
from ..errors import Busy, TaskError
from ..settings.serving import EngineSettings
from ..tasks import Request
from .quota import Quota

# How many requests beyond its capacity a replica takes in, to find those of other users.
LOOK_AHEAD = 1000
# Past this many turns waiting for their conversation or user, the backlog stays with the transport.
MAX_WAITING = 1000
# A request below this size never waits for memory: the limits on counts bound such requests.
SMALL_BYTES = 64_000
ARRIVAL_SECONDS = 10  # how long a large request waits, unread, for memory
# A running request is in memory about four times over, and as much again may wait or arrive.
# The rest of the container is for Python, the graph and its conversations.
CONTAINER_SHARE = 16
ASSUMED_CONTAINER_BYTES = 2**30
# A bystander has this many attempts among the suspects, since a new request can still kill it.
ATTEMPTS_APART = 3
HEAD_START_SECONDS = 3  # after which a suspect that runs on lets the next one start

_UNLIMITED = 2**60  # cgroup v1 writes a number near 2**63
_OUT_OF_MEMORY = "The agent is at SAM_REQUEST_BUDGET_MB. Send the request again."


class MemoryBudget:
    """Requests of `limit` bytes in all may run, and as many may wait. A process has one budget."""

    def __init__(self, settings: EngineSettings) -> None:
        container = container_limit() or ASSUMED_CONTAINER_BYTES
        self.limit = int(settings.request_budget_mb * 1e6) or container // CONTAINER_SHARE
        self.running = Quota(self.limit)
        self.room = 2 * self.limit  # for more requests; other threads may read it
        self.arriving = 0  # counted apart, so that slow senders hold up only each other
        self.changed = asyncio.Event()
        self.listeners: list[Callable[[], None]] = []
        self._held = 0

    def hold(self, size: int = 0) -> None:
        """Counts bytes that have been taken in, or with a negative size bytes that have left."""
        self._held += size
        # Take in more while a turn waits for a peer, whose call back may be far down the queue.
        reach = 5 if self._held > self.limit and self.running.waits_for_peer else 2
        self.room = reach * self.limit - self._held
        self.changed.set()
        self.changed.clear()
        for listener in self.listeners:
            listener()


class Admission:
    """For one agent."""

    def __init__(self, settings: EngineSettings, memory: MemoryBudget | None = None) -> None:
        self.on_change: Callable[[], None] = lambda: None  # of `capacity` or `room`
        self.accepting = 0  # requests that are being stored, and have no ticket yet
        self.suspects = Isolation(settings.max_attempts)
        self._settings, self._memory = settings, memory or MemoryBudget(settings)
        self._memory.listeners.append(lambda: self.on_change())
        self._slots = Quota(settings.max_concurrent)
        self._shares: dict[str, Quota] = {}  # each user's part of the slots
        self._tasks, self._users = Counter[str](), Counter[str]()  # their tickets
        self._waiting = self._lent = self._replying = 0
        self._locks: dict[str, asyncio.Lock] = {}
        self._lock_users = Counter[str]()

    # For transports.

    @property
    def capacity(self) -> int:
        """How many tasks to take in so that every slot is used; 0 for no bound."""
        slots = self._slots.limit
        return slots and slots + min(self._waiting, MAX_WAITING) + self._lent

    @property
    def task_count(self) -> int:
        """The tasks that run or wait here."""
        return len(self._tasks)

    @property
    def room(self) -> int:
        """How many more bytes of requests to take in. Any thread may read it."""
        return self._memory.room

    @property
    def buffer_bytes(self) -> int:
        """How much a transport may keep in a buffer of its own, such as of unsent replies."""
        return self._memory.limit

    @property
    def is_short_of_memory(self) -> bool:
        """Whether more bytes have been taken in than may run at once."""
        return self._memory.room < self._memory.limit

    def is_full(self, under_way: int = 0) -> bool:
        return 0 < self.capacity <= self.task_count + self.accepting + under_way

    def is_crowded_out(self, user_id: str) -> bool:
        """Whether one other user has so much of this replica that this user should get ahead."""
        most, slots = max(self._users.values(), default=0), self._slots.limit
        return most >= max(min(slots, 2), slots / 8) and self._users[user_id] < most / 2

    def hold(self, size: int) -> None:
        """Counts the bytes of a message that has no ticket. A negative size frees them."""
        self._memory.hold(size)

    @asynccontextmanager
    async def arriving(self, size: int) -> AsyncIterator[None]:
        """Surrounds the reading of a large request. Waits for memory first, or raises `Busy`."""
        memory = self._memory
        try:
            async with asyncio.timeout(ARRIVAL_SECONDS):
                while memory.room <= 0 or (
                    memory.arriving and memory.arriving + size > memory.limit
                ):
                    await memory.changed.wait()
        except TimeoutError:
            raise Busy(_OUT_OF_MEMORY) from None
        memory.arriving += size
        try:
            yield
        finally:
            memory.arriving -= size
            memory.hold()

    # For the engine.

    def reserve(self, request: Request) -> Callable[[], None]:
        """Keeps a place for a request that no queue holds, or raises `Busy`. Gives its release."""
        # Leave out the turns that only have to reply: their broker may be away for long.
        taken, capacity = self.task_count - self._replying + self.accepting, self.capacity
        gets_ahead = taken < capacity + LOOK_AHEAD and self.is_crowded_out(request.user_id)
        if 0 < capacity <= taken and not gets_ahead:
            raise Busy("The agent is at SAM_MAX_CONCURRENT_REQUESTS. Send the request again.")
        # Go past the budget for a body that began to arrive while there was room.
        if self._memory.room + self._memory.limit <= 0:
            raise Busy(_OUT_OF_MEMORY)
        self.accepting += 1
        self.hold(size := size_of(request))

        def release() -> None:
            self.accepting -= 1
            self.hold(-size)

        return release

    def room_for_abandoned(self, batch: int) -> tuple[int, int]:
        """How many stored turns to list for taking up, and how many bytes of them."""
        free = min(self.capacity - self.task_count, batch) if self._slots.limit else batch
        # The suspects that wait here are listed too, and must not hide later turns.
        count = free + self.suspects.waiting if free > 0 else 0
        return count, max(self._memory.room - self._memory.limit, 0)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Takes in one more request meanwhile, so that a busy chat or user starves no other."""
        self._waiting += 1
        self.on_change()
        try:
            yield
        finally:
            self._waiting -= 1
            self.on_change()

    @asynccontextmanager
    async def one_at_a_time(self, key: str) -> AsyncIterator[None]:
        """A lock for each key. Turns get it in the order in which they ask."""
        lock = self._locks.setdefault(key, asyncio.Lock())
        self._lock_users[key] += 1
        try:
            with self.waiting() if self._lock_users[key] > 1 else nullcontext():
                await lock.acquire()
            try:
                yield
            finally:
                lock.release()
        finally:
            if not _count_down(self._lock_users, key):
                del self._locks[key]


class Ticket:
    """One turn's share of its replica, from when it is taken in until `close`."""

    def __init__(self, admission: Admission, request: Request, call_depth: int) -> None:
        self.user_id, self.call_depth = request.user_id, call_depth
        self.is_running = False
        self._admission, self._memory, self._slots = admission, admission._memory, admission._slots
        self._task_id, self._size, self._copies = request.task_id, size_of(request), 1
        self._loaded = 0  # bytes of its history, and of files that the request only refers to
        self._peers_awaited = 0
        self._is_replying = False
        self._unload: Callable[[], None] | None = None
        admission._tasks[self._task_id] += 1
        admission._users[self.user_id] += 1
        self._memory.hold(self._size)

    @property
    def waits_for_peer(self) -> bool:
        return self._peers_awaited > 0

    # For the scheduler.

    def add_copy(self) -> None:
        """Counts the bytes of another delivery of the same message."""
        self._copies += 1
        self._memory.hold(self._size)

    async def enter(self, attempt: int = 0, *, needs_room: bool = True) -> None:
        """Waits until the turn may run. It holds nothing while it waits among the suspects."""
        while True:
            if needs_room:
                await self._take_room()
            if self._admission.suspects.try_enter(self, attempt):
                return
            self._give_room_back()
            with self._admission.waiting():
                await self._admission.suspects.changed()

    def leave(self, successor: "Ticket | None" = None) -> None:
        """Undoes `enter`. A `successor` takes the turn's place among the suspects."""
        self._give_room_back()
        self._admission.suspects.leave(self, successor)

    def begin_reply(self) -> None:
        self._admission._replying += not self._is_replying
        self._is_replying = True

    def close(self) -> None:
        self._admission._replying -= self._is_replying
        _count_down(self._admission._tasks, self._task_id)
        _count_down(self._admission._users, self.user_id)
        self._memory.hold(-self._size * self._copies)

    # For the running turn.

    def check_files(self, size: int, largest_file: int) -> None:
        """Refuses files that the turn could not load even if it ran alone."""
        if size > (limit := max(3 * self._memory.limit, largest_file)):
            raise TaskError(
                f"The message's files have {size:,} bytes, and this agent has memory for "
                f"{limit:,} at once (SAM_REQUEST_BUDGET_MB). Send fewer at a time."
            )

    async def make_room_for(self, size: int) -> None:
        """Waits until the turn may load this many more bytes."""
        self._loaded += size
        if size and self.is_running and (total := self._size + self._loaded) > SMALL_BYTES:
            # Give up its bytes and ask for the total: turns that kept a part could deadlock.
            self._memory.running.give_back(self)
            if not self._memory.running.try_take(self, total):
                if self._unload:
                    self._unload()
                self._slots.give_back(self)
                await self._take_room()
                if not self.is_running:
                    self._give_room_back()

    @contextmanager
    def unloading(self, unload: Callable[[], None]) -> Iterator[None]:
        """If the block has to wait for memory, `unload` first drops what it has loaded."""
        self._unload = unload
        try:
            yield
        finally:
            self._unload = None

    @asynccontextmanager
    async def waiting_for_peer(self) -> AsyncIterator[None]:
        """Lends the slot meanwhile, and lets deeper calls in, since the peer may call back."""
        admission = self._admission
        self._peers_awaited += 1
        admission._lent += 1
        try:
            self._memory.running.serve()
            admission.suspects.notify()
            self._slots.give_back(self)
            if share := admission._shares.get(self.user_id):
                share.serve()
            self._memory.hold()
            yield
        finally:
            self._peers_awaited -= 1
            admission._lent -= 1
            admission.on_change()
        if not self._peers_awaited:
            await self._take_slot()
            if not self.is_running:
                self._give_room_back()

    async def _take_room(self) -> None:
        """Takes the slot last, so that whoever has a slot can run, and will give it back."""
        if limit := self._admission._settings.max_per_user:
            share = self._admission._shares.setdefault(self.user_id, Quota(limit))
            if not share.try_take(self):
                with self._admission.waiting():
                    await share.take(self)
        if (size := self._size + self._loaded) > SMALL_BYTES:
            await self._memory.running.take(self, size)
        await self._take_slot()

    async def _take_slot(self) -> None:
        await self._slots.take(self, first=self.is_running)
        if self._peers_awaited:  # another of its nodes has called a peer meanwhile
            self._slots.give_back(self)

    def _give_room_back(self) -> None:
        self._loaded = 0
        self._slots.give_back(self)
        if share := self._admission._shares.get(self.user_id):
            share.give_back(self)
            if share.is_idle:
                del self._admission._shares[self.user_id]
        self._memory.running.give_back(self)


class Isolation:
    """Keeps apart the turns that keep dying with their process, so that only the cause fails.

    Such turns are suspects. They start one after another, so that the quick ones are through before
    the cause strikes again, and their last attempts never overlap. Other turns never wait for them.
    """

    def __init__(self, max_attempts: int) -> None:
        # One crash says nothing, so a second attempt is suspect only if it is the last.
        first = max(max_attempts - ATTEMPTS_APART + 1, 2 if max_attempts <= 2 else 3)
        self._suspect_attempts = range(first, max_attempts + 1)
        self.waiting = 0
        self._running: dict[Ticket, int] = {}  # with their attempts
        self._starting: set[Ticket] = set()
        self._changed = asyncio.Event()

    def try_enter(self, turn: Ticket, attempt: int) -> bool:
        """Lets in a turn that is no suspect, or that has no other suspect in its way.

        It also lets in a call that is nested deeper than those suspects, if one of them waits for a
        peer. That suspect may be waiting for this very call, and the two would deadlock.
        """
        if turn in self._running or attempt not in self._suspect_attempts:
            return True
        last = self._suspect_attempts[-1]
        in_the_way = [
            each
            for each, its_attempt in self._running.items()
            if each in self._starting or attempt == its_attempt == last
        ]
        is_deepest = all(each.call_depth < turn.call_depth for each in in_the_way)
        if not in_the_way or (is_deepest and any(each.waits_for_peer for each in in_the_way)):
            self._enter(turn, attempt)
        return turn in self._running

    def leave(self, turn: Ticket, successor: Ticket | None = None) -> None:
        if attempt := self._running.pop(turn, None):
            if successor:
                self._enter(successor, attempt)
            self._end_head_start(turn)

    def _enter(self, turn: Ticket, attempt: int) -> None:
        self._running[turn] = attempt
        self._starting.add(turn)
        asyncio.get_running_loop().call_later(HEAD_START_SECONDS, self._end_head_start, turn)

    def _end_head_start(self, turn: Ticket) -> None:
        self._starting.discard(turn)
        self.notify()

    async def changed(self) -> None:
        self.waiting += 1
        try:
            await self._changed.wait()
        finally:
            self.waiting -= 1

    def notify(self) -> None:
        """Wakes the waiting suspects, so that they try again."""
        self._changed.set()
        self._changed.clear()


def size_of(request: Request) -> int:
    content = request.content
    files = sum(len(file.content or b"") + len(file.uri or "") for file in content.files)
    return files + jsontext.footprint([content.text, content.data, request.metadata])


def container_limit(root: Path = Path("/")) -> int | None:
    """The memory limit of this process's cgroup, in version 2 or 1, or of one above it."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            mount, group = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            # A container has its own group at the top of the mount, whatever its path.
            for each in (group, *group.parents):
                with suppress(OSError, ValueError):  # no such group, or "max"
                    limits.append(int((mount / each / name).read_text()))
    return min((limit for limit in limits if limit < _UNLIMITED), default=None)


def _count_down(counts: Counter[str], key: str) -> int:
    """Gives what is left, and drops the key at 0, so that the counter stays small."""
    counts[key] -= 1
    return counts[key] or counts.pop(key)

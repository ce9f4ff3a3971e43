"""Admits work by its size, from one budget for the whole process."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from .. import jsontext
from ..settings.serving import EngineSettings
from ..tasks import Request
from .quota import Holder, Quota

# A request below this size never waits for memory: the limits on counts bound such requests.
SMALL_BYTES = 64_000
# A running request is in memory about four times over, and as much again may wait or arrive.
# The rest of the container is for Python, the graph and its conversations.
CONTAINER_SHARE = 16
ASSUMED_CONTAINER_BYTES = 2**30
_UNLIMITED = 2**60  # cgroup v1 writes a number near 2**63


class MemoryBudget:
    """Requests of `limit` bytes in all may run, and as many may wait."""

    def __init__(self, settings: EngineSettings) -> None:
        container = container_limit() or ASSUMED_CONTAINER_BYTES
        self.limit = int(settings.request_budget_mb * 1e6) or container // CONTAINER_SHARE
        self.largest_turn = 3 * self.limit  # with the files that it loads; it then runs alone
        self.running = Quota(self.limit)
        self.room = 2 * self.limit  # for more requests; other threads may read it
        self.listeners: list[Callable[[], None]] = []
        self._held = 0
        self._arriving = 0
        self._changed = asyncio.Event()

    def hold(self, size: int) -> None:
        """Counts a request that has been taken in, or with a negative size one that has left."""
        self._held += size
        self.update()

    def update(self) -> None:
        # A peer's call back to this agent may be far down the queue, behind large requests.
        reach = 5 if self._held > self.limit and self.running.waits_for_peer else 2
        self.room = reach * self.limit - self._held
        self._changed.set()
        self._changed.clear()
        for listener in self.listeners:
            listener()

    async def wait_for_room(self, size: int) -> None:
        """Returns when a request of this size may begin to arrive."""
        while self.room <= 0 or (self._arriving and self._arriving + size > self.limit):
            await self._changed.wait()

    @contextmanager
    def arriving(self, size: int) -> Iterator[None]:
        """Counted apart, so that slow senders hold up only other large requests of their kind."""
        self._arriving += size
        try:
            yield
        finally:
            self._arriving -= size
            self.update()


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


# Who may run now: a bounded number of turns, in all and of each user, and one to a thread.


# Past this many turns waiting for their conversation or user, the backlog stays with the transport.
MAX_WAITING = 1000


class Slots:
    def __init__(self, limit: int, limit_per_user: int) -> None:
        self.limit = limit
        self.running = Quota(limit)
        self.on_change: Callable[[], None] = lambda: None
        self._limit_per_user = limit_per_user
        self._by_user: dict[str, Quota] = {}
        self._waiting = 0
        self._lent = 0
        self._locks: dict[str, asyncio.Lock] = {}
        self._lock_users: Counter[str] = Counter()

    @property
    def capacity(self) -> int:
        """How many requests to take in so that every slot is used; 0 for no bound."""
        return self.limit and self.limit + min(self._waiting, MAX_WAITING) + self._lent

    async def take_for_user(self, turn: Holder) -> None:
        """Counts the turn among its user's, also while it lends its slot."""
        if self._limit_per_user:
            quota = self._by_user.setdefault(turn.user_id, Quota(self._limit_per_user))
            if not quota.try_take(turn):
                with self.waiting():
                    await quota.take(turn)

    def give_back(self, turn: Holder) -> None:
        self.running.give_back(turn)
        if quota := self._by_user.get(turn.user_id):
            quota.give_back(turn)
            if quota.is_idle:
                del self._by_user[turn.user_id]

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Makes room for another request, so that a busy conversation or user starves no other."""
        self._adjust(waiting=1)
        try:
            yield
        finally:
            self._adjust(waiting=-1)

    @contextmanager
    def lending(self, turn: Holder) -> Iterator[None]:
        """Makes room for the request that a running turn may be waiting for."""
        self.running.give_back(turn)
        if quota := self._by_user.get(turn.user_id):
            quota.serve()
        self._adjust(lent=1)
        try:
            yield
        finally:
            self._adjust(lent=-1)

    @asynccontextmanager
    async def thread(self, key: str) -> AsyncIterator[None]:
        """Holds a thread on this replica. Turns get it in the order in which they ask."""
        lock = self._locks.setdefault(key, asyncio.Lock())
        self._lock_users[key] += 1
        try:
            if self._lock_users[key] == 1:
                await lock.acquire()
            else:
                with self.waiting():
                    await lock.acquire()
            try:
                yield
            finally:
                lock.release()
        finally:
            self._lock_users[key] -= 1
            if not self._lock_users[key]:
                del self._lock_users[key], self._locks[key]

    def _adjust(self, waiting: int = 0, lent: int = 0) -> None:
        self._waiting += waiting
        self._lent += lent
        self.on_change()


# Keeps apart the turns that keep dying with their process, so that only the cause fails for it.
#
# Such turns are suspects. They start one after another, so that those which end soon are through
# before the cause strikes again, and their last attempts never overlap. Other turns never wait.


# A bystander has this many attempts among the suspects, since a new request can still kill it.
ATTEMPTS_APART = 3
HEAD_START_SECONDS = 3  # after which a suspect that runs on lets the next one start


class Isolation:
    def __init__(self, max_attempts: int) -> None:
        # One crash says nothing, so a second attempt is suspect only if it is the last.
        first = max(max_attempts - ATTEMPTS_APART + 1, 2 if max_attempts <= 2 else 3)
        self._suspect_attempts = range(first, max_attempts + 1)
        self.waiting = 0
        self._running: dict[Holder, int] = {}  # with their attempts
        self._starting: set[Holder] = set()
        self._changed = asyncio.Event()

    def try_enter(self, turn: Holder, attempt: int) -> bool:
        """A call deeper than all suspects in its way may enter if one of them waits for a peer.

        That suspect may be waiting for this very call, and the two would deadlock.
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

    def leave(self, turn: Holder, successor: Holder | None = None) -> None:
        if attempt := self._running.pop(turn, None):
            if successor:
                self._enter(successor, attempt)
            self._end_head_start(turn)

    def _enter(self, turn: Holder, attempt: int) -> None:
        self._running[turn] = attempt
        self._starting.add(turn)
        asyncio.get_running_loop().call_later(HEAD_START_SECONDS, self._end_head_start, turn)

    def _end_head_start(self, turn: Holder) -> None:
        self._starting.discard(turn)
        self.notify()

    async def changed(self) -> None:
        self.waiting += 1
        try:
            await self._changed.wait()
        finally:
            self.waiting -= 1

    def notify(self) -> None:
        """Call it also when a turn begins to wait for a peer."""
        self._changed.set()
        self._changed.clear()

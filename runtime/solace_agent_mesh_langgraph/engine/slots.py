"""Who may run now: a bounded number of turns, in all and of each user, and one to a thread."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from .quota import Holder, Quota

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

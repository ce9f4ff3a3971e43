"""Who may run now: a bounded number of turns, and one to a thread."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

# Past this many turns waiting for busy conversations, the backlog stays with the transport.
MAX_WAITING = 1000


class Slots:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.on_change: Callable[[], None] = lambda: None
        self._free = asyncio.Semaphore(limit or 2**62)
        self._waiting = 0
        self._lent = 0
        self._locks: dict[str, asyncio.Lock] = {}
        self._users: Counter[str] = Counter()

    @property
    def capacity(self) -> int:
        """How many requests to take in so that every slot is used; 0 for no bound."""
        return self.limit and self.limit + min(self._waiting, MAX_WAITING) + self._lent

    async def take(self) -> None:
        await self._free.acquire()

    def give_back(self) -> None:
        self._free.release()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Makes room for another request, so that a busy conversation starves no other."""
        self._adjust(waiting=1)
        try:
            yield
        finally:
            self._adjust(waiting=-1)

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Makes room for the request that a running turn may be waiting for."""
        self._adjust(lent=1)
        try:
            yield
        finally:
            self._adjust(lent=-1)

    @asynccontextmanager
    async def thread(self, key: str) -> AsyncIterator[None]:
        """Holds a thread on this replica. Turns get it in the order in which they ask."""
        lock = self._locks.setdefault(key, asyncio.Lock())
        self._users[key] += 1
        try:
            if self._users[key] == 1:
                await lock.acquire()
            else:
                with self.waiting():
                    await lock.acquire()
            try:
                yield
            finally:
                lock.release()
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key], self._locks[key]

    def _adjust(self, waiting: int = 0, lent: int = 0) -> None:
        self._waiting += waiting
        self._lent += lent
        self.on_change()

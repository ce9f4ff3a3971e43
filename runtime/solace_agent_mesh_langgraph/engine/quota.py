"""Shares a limited amount, such as slots or bytes, among the turns that want it."""

import asyncio
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol


class Holder(Protocol):
    @property
    def user_id(self) -> str: ...

    @property
    def call_depth(self) -> int: ...

    @property
    def waits_for_peer(self) -> bool: ...


@dataclass(eq=False)
class _Waiter:
    holder: Holder
    amount: int
    granted: asyncio.Future[None]


class Quota:
    """Serves the user who holds least, and each user's turns in order. A limit of 0 is none.

    Whoever wants more than the limit gets it when nobody else holds any.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._used = 0
        self._held: dict[Holder, int] = {}
        self._held_by_user: Counter[str] = Counter()
        self._waiters: dict[str, deque[_Waiter]] = {}  # by user, the one served last at the end

    @property
    def is_idle(self) -> bool:
        return not self._held and not self._waiters

    @property
    def waits_for_peer(self) -> bool:
        return any(holder.waits_for_peer for holder in self._held)

    def try_take(self, holder: Holder, amount: int = 1) -> bool:
        if not self._waiters and self._fits(amount):
            self._hold(holder, amount)
        return holder in self._held

    async def take(self, holder: Holder, amount: int = 1, *, first: bool = False) -> None:
        """Does nothing for one who has its share. `first` goes before the user's other turns."""
        if self.try_take(holder, amount):
            return
        waiter = _Waiter(holder, amount, asyncio.get_running_loop().create_future())
        queue = self._waiters.setdefault(holder.user_id, deque())
        queue.insert(0 if first else len(queue), waiter)
        self.serve()
        try:
            await asyncio.shield(waiter.granted)
        except asyncio.CancelledError:
            if waiter.granted.done():
                self.give_back(holder)
            else:
                self._remove(waiter)
                self.serve()
            raise

    def give_back(self, holder: Holder) -> None:
        if amount := self._held.pop(holder, 0):
            self._used -= amount
            self._held_by_user[holder.user_id] -= amount
            if not self._held_by_user[holder.user_id]:
                del self._held_by_user[holder.user_id]
            self.serve()

    def serve(self) -> None:
        """Call it also when a holder begins to wait for a peer."""
        while self._waiters and (waiter := self._next()):
            self._remove(waiter)
            if queue := self._waiters.pop(waiter.holder.user_id, None):
                self._waiters[waiter.holder.user_id] = queue
            self._hold(waiter.holder, waiter.amount)
            waiter.granted.set_result(None)

    def _next(self) -> _Waiter | None:
        if self._fits(1):
            waiter = self._waiters[min(self._waiters, key=self._held_by_user.__getitem__)][0]
            if self._fits(waiter.amount):
                return waiter
        return next(self._possible_callees(), None)

    def _possible_callees(self) -> Iterator[_Waiter]:
        """The calls that are nested deeper than every holder, if a holder waits for a peer.

        They are served even over the limit, or a call and its caller could deadlock.
        """
        if self.waits_for_peer:
            deepest = max(holder.call_depth for holder in self._held)
            for queue in self._waiters.values():
                yield from (waiter for waiter in queue if waiter.holder.call_depth > deepest)

    def _fits(self, amount: int) -> bool:
        return not self.limit or not self._used or self._used + amount <= self.limit

    def _hold(self, holder: Holder, amount: int) -> None:
        if holder not in self._held:
            self._held[holder] = amount
            self._used += amount
            self._held_by_user[holder.user_id] += amount

    def _remove(self, waiter: _Waiter) -> None:
        queue = self._waiters[waiter.holder.user_id]
        queue.remove(waiter)
        if not queue:
            del self._waiters[waiter.holder.user_id]

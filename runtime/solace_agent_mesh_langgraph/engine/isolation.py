"""Keeps apart the turns that keep dying with their process, so that only the cause fails for it.

Such turns are suspects, and run one at a time. No other turn ever waits for them.
"""

import asyncio

from .quota import Holder

# A bystander has this many attempts among the suspects, since a new request can still kill it.
ATTEMPTS_APART = 3


class Isolation:
    def __init__(self, max_attempts: int) -> None:
        # One crash says nothing, so a second attempt is suspect only if it is the last.
        first = max(max_attempts - ATTEMPTS_APART + 1, 2 if max_attempts <= 2 else 3)
        self.suspect_attempts = range(first, max_attempts + 1)
        self.waiting = 0
        self._running: set[Holder] = set()
        self._changed = asyncio.Event()

    def try_enter(self, turn: Holder) -> bool:
        """A call deeper than all running suspects may enter if one waits for a peer.

        That suspect may be waiting for this very call, and the two would deadlock.
        """
        running = self._running
        is_deepest = all(each.call_depth < turn.call_depth for each in running)
        if not running or (is_deepest and any(each.waits_for_peer for each in running)):
            running.add(turn)
        return turn in running

    def leave(self, turn: Holder, successor: Holder | None = None) -> None:
        if turn in self._running:
            self._running.remove(turn)
            if successor:
                self._running.add(successor)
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

"""Keeps apart the turns that keep dying with their process, so that only the cause fails for it.

Such turns are suspects. They start one after another, so that those which end soon are through
before the cause strikes again, and their last attempts never overlap. No other turn waits for them.
"""

import asyncio

from .quota import Holder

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

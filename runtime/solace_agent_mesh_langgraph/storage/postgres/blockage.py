"""Knows when a database that answers takes no writes, as with a full disk or a locked table."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextvars import Context

logger = logging.getLogger(__name__)

_TRIAL_SECONDS = 0.5


class Blockage:
    """It lasts until no statement is held up and a trial write has gone through.

    Without the trial it would end whenever its callers gave up, or never, once they are kept away.
    """

    def __init__(self, try_writing: Callable[[], Awaitable[bool]]) -> None:
        self.is_full = self.is_stalled = False
        self._try_writing = try_writing
        self._held_up: set[object] = set()
        self._watching: asyncio.Task[None] | None = None

    def report(self, caller: object, reason: str, *, is_full: bool) -> None:
        """The caller counts as held up until it is forgotten."""
        if is_full and not self.is_full:
            logger.error(
                "The database's disk is full, so new requests are refused: %s. Enlarge it, or make "
                "room with SAM_RETENTION_DAYS or `sam-langgraph erase`.",
                reason,
            )
        elif not (is_full or self.is_stalled):
            logger.warning("The database holds work up, as when a table is locked: %s", reason)
        self.is_full |= is_full
        self.is_stalled |= not is_full
        self._held_up.add(caller)
        self._watching = self._watching or asyncio.create_task(self._watch(), context=Context())

    def forget(self, caller: object) -> None:
        self._held_up.discard(caller)

    def close(self) -> None:
        if self._watching:
            self._watching.cancel()

    async def _watch(self) -> None:
        while self._held_up or not await self._try_writing() or self._held_up:
            await asyncio.sleep(_TRIAL_SECONDS)
        self.is_full = self.is_stalled = False
        self._watching = None
        logger.info("The database takes writes again")

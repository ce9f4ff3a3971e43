"""Waits for a server that is away when the agent starts."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from .errors import Unreachable, without_numbers

log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.5


async def keep_trying(connect: Callable[[], Awaitable[None]], seconds: float) -> None:
    """Tries at least once. Any error but `Unreachable` ends the wait at once."""
    deadline, last_problem = time.monotonic() + seconds, ""
    while True:
        try:
            return await connect()
        except Unreachable as error:
            if (left := deadline - time.monotonic()) <= 0:
                raise
            if last_problem != (last_problem := without_numbers(error)):
                log.warning("%s Trying again for up to %.0f s.", error, left)
        await asyncio.sleep(PAUSE_SECONDS)

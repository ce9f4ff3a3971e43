"""The timer that removes old conversations from either store."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

logger = logging.getLogger(__name__)


def start_retention(
    days: float, expire: Callable[[float], Awaitable[None]]
) -> asyncio.Task[None] | None:
    """Calls `expire` with the greatest age in seconds, now and then at least hourly."""

    async def repeat(seconds: float) -> None:
        while True:
            try:
                await expire(seconds)
            except Exception:
                logger.exception("Could not remove old conversations; will try again")
            await asyncio.sleep(min(max(seconds / 10, 0.1), 3600))

    return asyncio.create_task(repeat(days * 86400), name="retention") if days else None

"""Calls a factory again when what it opened at start-up has died."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack, suppress

from ..errors import without_numbers
from .build import Build, Make

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 5
STABLE_SECONDS = 30  # a build that lasts this long resets the pause
BUILD_SECONDS = 300  # for each build but the first
WAIT_SECONDS = 10  # that a new task waits for the next build


class Upkeep:
    def __init__(self, make: Make) -> None:
        self._make, self.build = make, Build(make)
        self._renewed = asyncio.Event()
        self._pause = FIRST_PAUSE_SECONDS

    @property
    def ready(self) -> bool:
        return not self.build.lost.done()

    async def start(self, resources: AsyncExitStack) -> None:
        """Raises the error of the first build. `resources` closes the last build."""
        await self.build.open()
        resources.push_async_callback(self._close, asyncio.create_task(self._keep_up()))

    async def for_a_task(self) -> Build:
        """After the wait it gives the dead build, since the task may not need what has died."""
        if not self.ready:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._renewed.wait(), WAIT_SECONDS)
        return self.build

    async def _keep_up(self) -> None:
        while True:
            began = time.monotonic()
            await asyncio.wait([self.build.lost])
            await self.build.close()
            log.error(
                "What the graph's factory opened has died, so the agent is not ready until the "
                "factory succeeds again: %r",
                self.build.error,
            )
            if time.monotonic() - began > STABLE_SECONDS:
                self._pause = FIRST_PAUSE_SECONDS
            self.build = await self._next_build()
            self._renewed.set()
            self._renewed.clear()
            log.info("The graph's factory has succeeded again")

    async def _next_build(self) -> Build:
        last_problem = ""
        while True:
            await asyncio.sleep(self._pause)
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
            try:
                async with asyncio.timeout(BUILD_SECONDS):
                    await (build := Build(self._make)).open()
                return build
            except Exception as error:
                problem = without_numbers(error) or "The graph's factory did not finish."
                if last_problem != (last_problem := problem):
                    log.warning("%s\nTrying again.", str(error) or problem)

    async def _close(self, keeping: asyncio.Task[None]) -> None:
        keeping.cancel()
        await asyncio.wait([keeping])
        await self.build.close()

"""Holds what one call of a factory opens, in a task of its own, and notices when it dies.

A client that runs a task group, as MCP's does, reports a lost connection by cancelling the task
that opened it. It also has to be closed by that task.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any

from langgraph.pregel import Pregel

from ..errors import TaskError
from . import mcp_sessions

log = logging.getLogger(__name__)

PING_SECONDS = 5
CLOSE_SECONDS = 10
GRACE_SECONDS = 10  # that a run may go on, if nothing tells whether it waits for a dead resource
LOST = "It lost its connection to a service that it needs. Please try again in a moment."

Make = Callable[[AsyncExitStack], Awaitable[Pregel[Any, Any, Any, Any]]]

_in_use: ContextVar["Build | None"] = ContextVar("build_in_use", default=None)


class Build:
    graph: Pregel[Any, Any, Any, Any]

    def __init__(self, make: Make) -> None:
        loop = asyncio.get_running_loop()
        self.lost: asyncio.Future[None] = loop.create_future()  # done once a resource has died
        self.error: BaseException | None = None  # why it failed, died or could not close
        self._opened: asyncio.Future[None] = loop.create_future()
        self._closing: asyncio.Future[BaseException | None] = loop.create_future()
        self._sessions: list[Any] = []
        self._variables: dict[ContextVar[Any], Any] = {}  # those that the factory has set
        self._holder = asyncio.create_task(self._hold(make))

    async def open(self) -> None:
        """Raises the factory's error."""
        try:
            await asyncio.wait([self._opened, self._holder], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._holder.cancel()
            await self.close()
            raise
        if not self._opened.done():
            raise self.error or RuntimeError("The graph's factory was cancelled.")

    async def close(self, ending: BaseException | None = None) -> None:
        """The factory gets `ending` at its `yield`, so that it can roll back."""
        if not self._closing.done():
            self._closing.set_result(ending)
        # In an empty context, since the loop keeps a cancelled timer, and with it a run's graph.
        closed = asyncio.wait([self._holder], timeout=CLOSE_SECONDS)
        await asyncio.create_task(closed, context=Context())
        if self._holder.cancel():
            log.warning("The graph's factory did not close within %d s", CLOSE_SECONDS)
        elif self.error and not (ending or self.lost.done()):
            log.error("The graph's factory could not clean up", exc_info=self.error)

    @asynccontextmanager
    async def for_one_run(self) -> AsyncIterator[None]:
        await self.open()
        ending = None
        try:
            async with self.in_use():
                yield
        except BaseException as error:
            ending = error
            raise
        finally:
            await self.close(ending)

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """Surrounds a run, and fails it promptly and clearly if it needs what has died."""
        for variable, value in self._variables.items():  # such as a tracing context
            variable.set(value)
        _in_use.set(self)
        try:
            async with nullcontext() if self._sessions else self._until_lost(GRACE_SECONDS):
                yield
        except TaskError:
            raise
        except Exception as error:
            await self._check()
            if not self.lost.done():
                raise
            log.error("The task failed after the graph's factory lost a resource", exc_info=error)
            raise TaskError(LOST) from error

    async def _hold(self, make: Make) -> None:
        inherited, resources = copy_context(), AsyncExitStack()
        ending: BaseException | None = None
        try:
            self.graph = await make(resources)
            now = copy_context().items()
            self._variables = {key: new for key, new in now if inherited.get(key, self) is not new}
            await self._adopt(mcp_sessions.held_by(resources, self.graph))
            self._opened.set_result(None)
            ending = await self._watch()
        except asyncio.CancelledError as cancel:
            ending = cancel
            self._lose()
        except (Exception, SystemExit) as error:
            self.error = error
        try:
            details = (type(ending), ending, ending.__traceback__) if ending else (None, None, None)
            await resources.__aexit__(*details)
        except Exception as error:
            self.error = self.error or error

    async def _adopt(self, sessions: list[Any]) -> None:
        for session in sessions:
            if not await mcp_sessions.ping(session):  # or else the factory has closed it already
                session.send_request = partial(Build._send_request, session)
                self._sessions.append(session)

    @staticmethod
    async def _send_request(session: Any, *arguments: Any, **options: Any) -> Any:
        """The SDK may never answer a request that is under way when its session dies."""
        build = _in_use.get()
        send = partial(type(session).send_request, session, *arguments, **options)
        if not (build and session in build._sessions):
            return await send()
        try:
            async with build._until_lost(0):
                return await send()
        except Exception:
            # A tool may put the error into words for the model, and then no task fails.
            # In an empty context, so that a ping that fails does not come here too.
            await asyncio.create_task(build._check(), context=Context())
            raise

    async def _watch(self) -> BaseException | None:
        while True:
            ends: list[asyncio.Future[Any]] = [self._closing, self.lost]
            pause = PING_SECONDS if self._sessions else None
            await asyncio.wait(ends, timeout=pause, return_when=asyncio.FIRST_COMPLETED)
            if self._closing.done():
                return self._closing.result()
            if self.lost.done():
                return None  # and no error, which would skip the lines after a bare `yield`
            await self._check()

    async def _check(self) -> None:
        """An MCP session whose server was killed or has restarted says so only when it is used."""
        if not self.lost.done():
            for error in filter(
                None, await asyncio.gather(*map(mcp_sessions.ping, self._sessions))
            ):
                self._lose(error)

    def _lose(self, error: Exception | None = None) -> None:
        if not self.lost.done():
            self.error = error
            self.lost.set_result(None)

    @asynccontextmanager
    async def _until_lost(self, grace: float) -> AsyncIterator[None]:
        """Ends its block with a `ConnectionError`, `grace` seconds after the build is lost."""
        limit = asyncio.timeout(None)

        def start_clock(_: object) -> None:
            with suppress(RuntimeError):  # the block has just ended
                limit.reschedule(asyncio.get_running_loop().time() + grace)

        try:
            async with limit:
                self.lost.add_done_callback(start_clock)
                yield
        except TimeoutError:
            if limit.expired():
                raise ConnectionError("What the graph's factory opened has died.") from None
            raise
        finally:
            self.lost.remove_done_callback(start_clock)

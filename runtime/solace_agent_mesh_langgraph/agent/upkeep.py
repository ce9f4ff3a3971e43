"""Holds what a graph's factory has opened, and calls the factory again when that has died."""

import asyncio
import gc
import logging
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from langgraph.pregel import Pregel

from ..errors import TaskError, without_numbers

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 5
STABLE_SECONDS = 30  # a build that lasts this long resets the pause
BUILD_SECONDS = 300  # for each build but the first
WAIT_SECONDS = 10  # how long a new task waits for the next build
PING_SECONDS = 5
ANSWER_SECONDS = 2  # for a ping
CLOSE_SECONDS = 10
GRACE_SECONDS = 10  # how long a run goes on after a loss, if no session shows what it waits for
LOST = "It lost its connection to a service that it needs. Please try again in a moment."

Make = Callable[[AsyncExitStack], Awaitable[Pregel[Any, Any, Any, Any]]]

_in_use: ContextVar["Build | None"] = ContextVar("build_in_use", default=None)


class Upkeep:
    """Keeps a living `build`: when it dies, the factory is called until it succeeds again."""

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

    async def for_a_task(self) -> "Build":
        """Waits a while for a living build. Then it gives the dead build, which may be enough."""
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

    async def _next_build(self) -> "Build":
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


class Build:
    """What one call of a factory has opened, held by an asyncio task of its own.

    A client that runs a task group, as MCP's does, reports a lost connection by cancelling the task
    that opened it. Only that task may close the client, too.
    """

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
        # Wait in an empty context. The loop keeps a cancelled timer, whose context would keep
        # a run's graph in memory.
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
            await self._adopt(_sessions_held_by(resources, self.graph))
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
            if not await _ping(session):  # or else the factory has closed it already
                session.send_request = partial(Build._send_request, session)
                self._sessions.append(session)

    @staticmethod
    async def _send_request(session: Any, *arguments: Any, **options: Any) -> Any:
        """Fails a request when its session dies, since the SDK may leave it waiting for ever."""
        build = _in_use.get()
        send = partial(type(session).send_request, session, *arguments, **options)
        if not (build and session in build._sessions):
            return await send()
        try:
            async with build._until_lost(0):
                return await send()
        except Exception:
            # Ping now, since a tool may put the error into words, and then no task fails. The
            # empty context keeps a failing ping from coming here too.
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
        """Pings each session, since a killed or restarted server shows only when it is used."""
        if not self.lost.done():
            for error in filter(None, await asyncio.gather(*map(_ping, self._sessions))):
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


# MCP sessions. Every MCP client for LangChain is built on the SDK's `ClientSession`, and none
# reports a session's death. So the sessions are found by their references, and pinged.

# Errors that do not mean death: "no such method", and the timeouts of SDK 1 and SDK 2.
_CODES_OF_THE_LIVING = (-32601, 408, -32001)
# The search stops at these types. They lead to the rest of the process, and to its own sessions.
_SHARED = (
    type,
    ModuleType,
    FrameType,
    Context,
    logging.Logger,
    asyncio.Future,
    asyncio.AbstractEventLoop,
)


def _sessions_held_by(*owners: object) -> list[Any]:
    """Follows the owners' references, such as a generator's variables and a tool's closure."""
    if not (sdk := sys.modules.get("mcp.client.session")):
        return []
    sessions, left = [], list(owners)
    # Each function refers to the globals of its module, which are shared too.
    seen = {id(getattr(module, "__dict__", None)) for module in list(sys.modules.values())}
    while left:
        each = left.pop()
        if not gc.is_tracked(each) or id(each) in seen:
            continue
        seen.add(id(each))
        kind = type(each)  # and not `isinstance`, which would wake a lazy proxy
        if sdk.ClientSession in kind.__mro__:
            sessions.append(each)
        elif not issubclass(kind, _SHARED):
            left += gc.get_referents(each)
    return sessions


async def _ping(session: Any) -> Exception | None:
    """The error that shows the session to be dead, if it is."""
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            await session.send_ping()
    except TimeoutError:
        pass
    except Exception as error:
        if getattr(getattr(error, "error", None), "code", None) not in _CODES_OF_THE_LIVING:
            return error
    return None

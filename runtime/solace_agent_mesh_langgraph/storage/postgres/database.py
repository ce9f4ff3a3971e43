"""Runs single statements on a pool of connections, and repeats them until the database answers.

There are no transactions, session settings or prepared statements. So a transaction pooler can
stand between, and a frozen replica holds no lock.
"""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from ...errors import SetupError
from ...settings.secrets import latest
from ..contract import Closed
from .connection import DatabaseConnection, Rows

logger = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[DatabaseConnection], Awaitable[T]]

_SLOWEST_BYTES_PER_SECOND = 1_000_000
_GROW_AGAIN_SECONDS = 5
_DEFAULTS = {"connect_timeout": 5, "fallback_application_name": "sam-langgraph"}


class NoSpareConnection(psycopg.OperationalError):
    """The pool has connections, and cannot or should not have another."""


def connection_options(url: str) -> dict[str, Any]:
    # libpq's complaints quote the URL, or the part of a password that it took for a host.
    with suppress(psycopg.ProgrammingError, UnicodeError):
        options = conninfo_to_dict(url)
        if not any("@" in str(options.get(name)) for name in ("host", "port", "dbname")):
            return {**_DEFAULTS, **options, "client_encoding": "utf8"}
    raise SetupError(
        "SAM_DATABASE_URL is not a valid URL. Write postgresql://user:password@host:5432/database, "
        "with special characters percent-encoded (@ as %40, / as %2F, % as %25), and only "
        "parameters that libpq knows."
    )


def is_transient(error: psycopg.Error) -> bool:
    if (error.sqlstate or "").startswith("54"):  # too large or too complex, now and later
        return False
    # After a failover, the old primary may come back read-only.
    return isinstance(error, psycopg.OperationalError | errors.ReadOnlySqlTransaction)


def is_full(error: psycopg.Error) -> bool:
    """Whether a login was refused for a limit on connections. It carries no error code."""
    return any(sign in str(error) for sign in ("too many", "connection slots", "max_client_conn"))


def describe(error: psycopg.Error) -> str:
    """Leaves out the details, which can quote stored values."""
    return error.diag.message_primary or str(error).strip().partition("\n")[0]


class Database:
    """Connects on demand, as psycopg's pool would back off long after the database is back.

    It leaves the last connections that Postgres allows to heartbeats, and works with fewer.
    """

    def __init__(self, url: str, size: int, timeout: float, **options: Any) -> None:
        """`options` are libpq's, and outrank those in the URL."""
        connection_options(url)  # so that a bad URL stops the start
        self._url, self._options = url, options
        self._timeout = timeout
        self._slots = asyncio.Semaphore(size)
        self._connecting = asyncio.Lock()  # one at a time, so that each counts the others
        self._idle: list[DatabaseConnection] = []
        self._busy: set[DatabaseConnection] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closed = False
        self._is_refused = False  # whether it has no connection, and the last try for one failed
        self._callers = 0  # that are `waiting`

    @property
    def is_cut_off(self) -> bool:
        """Whether work waits because the pool cannot get even one connection."""
        return self._is_refused and self._callers > 0

    @property
    def connections(self) -> dict[str, int]:
        return {"busy": len(self._busy), "idle": len(self._idle)}

    async def run(self, statement: str, *parameters: Any) -> Rows:
        """The statement must be safe to repeat: a failed try may have been committed."""
        size = sum(len(value) for value in parameters if isinstance(value, bytes))
        return await self.use(lambda connection: connection.fetch(statement, parameters), size)

    async def run_once(self, statement: str, *parameters: Any, timeout: float) -> Rows:
        return await self._use_once(
            lambda connection: connection.fetch(statement, parameters), timeout
        )

    async def use(self, work: Work[T], size: int = 0) -> T:
        """Lends a connection to `work`, which sends `size` bytes and must be safe to repeat."""
        with self.waiting():
            return await self._keep_trying(work, self._timeout + size / _SLOWEST_BYTES_PER_SECOND)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a caller that goes on trying until the database answers."""
        self._callers += 1
        try:
            yield
        finally:
            self._callers -= 1

    async def _keep_trying(self, work: Work[T], timeout: float) -> T:
        clock = asyncio.get_running_loop().time
        tries = 0
        while True:
            began = clock()
            try:
                return await self._use_once(work, timeout)
            except psycopg.Error as error:
                if not is_transient(error):
                    raise
                level = logging.WARNING if tries == 30 else logging.DEBUG
                logger.log(level, "Still waiting for the database: %s", describe(error))
            if clock() - began >= timeout:  # perhaps it is only slow
                timeout = min(timeout * 2, max(timeout, 120))
            await asyncio.sleep(min(tries * 0.05, 0.5))
            tries += 1

    async def _use_once(self, work: Work[T], timeout: float) -> T:
        """A cancelled caller returns at once, and its statement ends in the background."""
        await self._slots.acquire()
        task = asyncio.create_task(self._execute(work, timeout))
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if self._closed and caller and not caller.cancelling():
                raise Closed from None
            raise

    async def spare_connection(self) -> DatabaseConnection:
        """A connection for the caller to keep, if no heartbeat is likely to need its place."""
        connection = await self._connect()
        timer = asyncio.get_running_loop().call_later(self._timeout, _sever, connection)
        try:
            [(spare,)] = await connection.fetch("SELECT sam_spare_connections()")
            if spare < 0 and not await is_pooled(connection):
                raise NoSpareConnection("it allows no more connections")
        except BaseException:
            await connection.close()
            raise
        finally:
            timer.cancel()
        return connection

    async def close(self) -> None:
        self._closed = True
        for connection in self._busy:
            _sever(connection)
        if self._busy:  # these fail now; what is left is still connecting
            await asyncio.wait(self._tasks, timeout=0.2)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._drop_idle()

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()  # its caller may be gone
        if isinstance(error, NoSpareConnection) and self._tasks:  # which give their slots back
            asyncio.get_running_loop().call_later(_GROW_AGAIN_SECONDS, self._slots.release)
        else:
            self._slots.release()

    async def _execute(self, work: Work[T], timeout: float) -> T:
        if self._closed:
            raise Closed
        connection = self._idle.pop() if self._idle else await self._grow()
        self._busy.add(connection)
        timer = asyncio.get_running_loop().call_later(timeout, _sever, connection)
        try:
            result = await work(connection)
        except BaseException:
            # What broke one connection has most likely broken the idle ones too.
            await connection.close()
            await self._drop_idle()
            raise
        finally:
            timer.cancel()
            self._busy.remove(connection)
        self._idle.append(connection)
        return result

    async def _grow(self) -> DatabaseConnection:
        async with self._connecting:
            if self._idle:
                return self._idle.pop()
            if not self._busy:
                return await self._connect_first()
            try:
                return await self.spare_connection()
            except psycopg.OperationalError as error:
                if is_full(error):
                    raise NoSpareConnection(describe(error)) from None
                raise

    async def _connect_first(self) -> DatabaseConnection:
        try:
            connection = await self._connect()
        except psycopg.OperationalError as error:
            if self._callers and not self._is_refused:
                logger.warning("Cannot connect to the database: %s", describe(error))
            self._is_refused = True
            raise
        self._is_refused = False
        return connection

    async def _connect(self) -> DatabaseConnection:
        options = connection_options(latest(self._url, connection_options)) | self._options
        return await DatabaseConnection.connect(autocommit=True, prepare_threshold=None, **options)

    async def _drop_idle(self) -> None:
        while self._idle:
            await self._idle.pop().close()


async def is_pooled(connection: DatabaseConnection) -> bool:
    """A pooler makes up the process id that a client is told at login."""
    return await connection.fetch("SELECT pg_backend_pid()") != [(connection.info.backend_pid,)]


def _sever(connection: DatabaseConnection) -> None:
    """Fails the statement at once. Cancelling it would wait on the same silent server."""
    with (
        suppress(OSError, psycopg.Error),
        socket.socket(fileno=socket.dup(connection.fileno())) as duplicate,
    ):
        duplicate.shutdown(socket.SHUT_RDWR)

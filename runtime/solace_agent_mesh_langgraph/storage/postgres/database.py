"""Runs single statements on a pool of connections, and repeats them until the database answers.

There are no transactions, session settings or prepared statements. So a transaction pooler can
stand between, and a frozen replica holds no lock.
"""

import asyncio
import logging
import os
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import psycopg
from psycopg import abc, errors, generators, pq
from psycopg.adapt import PyFormat, Transformer
from psycopg.conninfo import conninfo_to_dict

from ...errors import SetupError
from ...settings.group import latest
from ..contract import Closed

Rows = list[tuple[Any, ...]]


class DatabaseConnection(psycopg.AsyncConnection[tuple[Any, ...]]):
    """Runs statements straight through libpq, which costs a third less than a cursor.

    It serves one caller at a time, with `autocommit`.
    """

    async def fetch(self, statement: str, parameters: tuple[Any, ...] = ()) -> Rows:
        """With no parameters it may be several statements, and the rows are the first one's."""
        transformer, query = self._transformer, statement.encode()
        if parameters:
            values = transformer.dump_sequence(parameters, [PyFormat.AUTO] * len(parameters))
            types, formats = transformer.types, transformer.formats
            self.pgconn.send_query_params(query, values, types, formats, pq.Format.BINARY)
            del values  # libpq has its own copy
        else:
            self.pgconn.send_query(query)
        results = await self.wait(generators.execute(self.pgconn))
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise errors.error_from_result(result)
        if not (count := results[0].ntuples):
            return []
        transformer.set_pgresult(results[0])
        try:
            return transformer.load_rows(0, count, tuple)
        finally:
            transformer.set_pgresult(None)  # frees the result, which may be large

    @cached_property
    def _transformer(self) -> abc.Transformer:
        return Transformer(self)


logger = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[DatabaseConnection], Awaitable[T]]

_SLOWEST_BYTES_PER_SECOND = 1_000_000
_GROW_AGAIN_SECONDS = 5
_CANCEL_SECONDS = 2
SLOW_SECONDS = 120  # for a statement that goes through many rows
# How Postgres, PgBouncer and Supavisor refuse a login for a limit on connections.
_LIMIT_SIGNS = ("too many", "connection slots", "max_client_conn", "max client")
_DEFAULTS = {"connect_timeout": 5, "fallback_application_name": "sam-langgraph"}


class NoSpareConnection(psycopg.OperationalError):
    """The pool has connections, and cannot or should not have another."""


def connection_options(url: str) -> dict[str, Any]:
    # libpq's complaints quote the URL, or the part of a password that it took for a host.
    with suppress(psycopg.ProgrammingError, UnicodeError):
        options = conninfo_to_dict(url)
        if not any("@" in str(options.get(name)) for name in ("host", "port", "dbname")):
            return {**_DEFAULTS, **options, **_system_trust(options), "client_encoding": "utf8"}
    raise SetupError(
        "SAM_DATABASE_URL is not a valid URL. Write postgresql://user:password@host:5432/database, "
        "with special characters percent-encoded (@ as %40, / as %2F, % as %25), and only "
        "parameters that libpq knows."
    )


def system_certificates() -> str | None:
    """The system's CA file, unless the environment names certificates to OpenSSL by itself."""
    if os.environ.keys() & {"SSL_CERT_FILE", "SSL_CERT_DIR"}:
        return None
    files = ssl.get_default_verify_paths().cafile, "/etc/ssl/certs/ca-certificates.crt"
    return next((file for file in files if file and Path(file).is_file()), None)


def _system_trust(options: dict[str, Any]) -> dict[str, str]:
    """Spells out `sslrootcert=system`, for which psycopg's own OpenSSL looks in an empty folder."""
    roots = options.get("sslrootcert") or os.environ.get("PGSSLROOTCERT")
    mode = options.get("sslmode") or os.environ.get("PGSSLMODE") or "verify-full"
    # With a weaker mode, any public certificate would do. Left alone, libpq refuses that.
    if roots == "system" and mode == "verify-full" and (file := system_certificates()):
        return {"sslrootcert": file, "sslmode": mode}
    return {}


def is_transient(error: psycopg.Error) -> bool:
    if (error.sqlstate or "").startswith("54"):  # too large or too complex, now and later
        return False
    # After a failover, the old primary may come back read-only.
    return isinstance(error, psycopg.OperationalError | errors.ReadOnlySqlTransaction)


def is_at_connection_limit(error: psycopg.Error) -> bool:
    """Whether a login was refused for a limit on connections. It carries no error code."""
    return any(sign in str(error).lower() for sign in _LIMIT_SIGNS)


def describe(error: psycopg.Error) -> str:
    """Leaves out the details, which can quote stored values."""
    return error.diag.message_primary or str(error).strip().partition("\n")[0]


class Database:
    """A pool that connects on demand, and leaves Postgres's last connections to heartbeats.

    psycopg's own pool connects in the background: it backs off long after the database is back,
    and a caller gets a timeout in place of the reason for which a login was refused.
    """

    def __init__(self, url: str, size: int, timeout: float, **options: Any) -> None:
        """`options` are libpq's, and outrank those in the URL."""
        connection_options(url)  # so that a bad URL stops the start
        self._url, self._options = url, options
        self._timeout = timeout
        self._slots = asyncio.Semaphore(size)
        self._connecting = asyncio.Lock()  # so that each new connection counts the earlier ones
        self._idle: list[DatabaseConnection] = []
        self._busy: set[DatabaseConnection] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closed = False
        self._is_refused = False  # whether it has no connection, and the last try for one failed
        self._callers = 0  # how many are inside `waiting`
        self.blockage = Blockage(self._try_writing)

    @property
    def is_cut_off(self) -> bool:
        """Whether work waits because the pool cannot get even one connection."""
        return self._is_refused and self._callers > 0

    @property
    def connections(self) -> dict[str, int]:
        return {"busy": len(self._busy), "idle": len(self._idle)}

    async def run(
        self,
        statement: str,
        *parameters: Any,
        timeout: float = 0,
        if_full: Callable[[], Awaitable[None]] | None = None,
    ) -> Rows:
        """The statement must be safe to repeat: a failed try may have been committed."""
        size = sum(len(value) for value in parameters if isinstance(value, bytes))
        timeout = max(timeout, self._timeout) + size / _SLOWEST_BYTES_PER_SECOND
        return await self.use(lambda each: each.fetch(statement, parameters), timeout, if_full)

    async def run_once(self, statement: str, *parameters: Any, timeout: float) -> Rows:
        return await self._use_once(
            lambda connection: connection.fetch(statement, parameters), timeout
        )

    async def use(
        self,
        work: Work[T],
        timeout: float = 0,
        if_full: Callable[[], Awaitable[None]] | None = None,
    ) -> T:
        """Lends a connection to `work`, which must be safe to repeat.

        Work that takes longer than `timeout` counts as held up, and starts again with more time.
        On a full disk it waits for room, unless `if_full` raises.
        """
        clock, timeout = asyncio.get_running_loop().time, max(timeout, self._timeout)
        held_up_at, tries = clock() + timeout, 0
        try:
            with self.waiting():
                while True:
                    began = clock()
                    try:
                        return await self._use_once(work, timeout)
                    except psycopg.Error as error:
                        if not is_transient(error):
                            raise
                        reason, is_full = describe(error), isinstance(error, errors.DiskFull)
                        is_late = clock() >= held_up_at and type(error) is not NoSpareConnection
                    if is_full or (is_late and not self._is_refused):
                        self.blockage.report(work, reason, is_full=is_full)
                    if is_full and if_full:
                        await if_full()
                    level = logging.WARNING if tries == 30 else logging.DEBUG
                    logger.log(level, "Still waiting for the database: %s", reason)
                    if clock() - began >= timeout:  # it may only be slow, so give it more time
                        timeout = min(timeout * 2, max(timeout, SLOW_SECONDS))
                    await asyncio.sleep(min(tries * 0.05, 0.5))
                    tries += 1
        finally:
            self.blockage.forget(work)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a caller that goes on trying until the database answers."""
        self._callers += 1
        try:
            yield
        finally:
            self._callers -= 1

    async def _try_writing(self) -> bool:
        try:
            await self.run_once("SELECT sam_try_writing()", timeout=self._timeout)
        except psycopg.Error as error:
            return not is_transient(error)
        return True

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
        connection = await self.connect()
        try:
            async with _time_limit(connection, self._timeout):
                [(spare,)] = await connection.fetch("SELECT sam_spare_connections()")
                if spare < 0 and not await is_pooled(connection):
                    raise NoSpareConnection("it allows no more connections")
        except BaseException:
            await connection.close()
            raise
        return connection

    async def close(self) -> None:
        self._closed = True
        self.blockage.close()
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
        # Hold the slot back, so that the pool shrinks for a while. Running work frees other slots.
        if isinstance(error, NoSpareConnection) and self._tasks:
            asyncio.get_running_loop().call_later(_GROW_AGAIN_SECONDS, self._slots.release)
        else:
            self._slots.release()

    async def _execute(self, work: Work[T], timeout: float) -> T:
        if self._closed:
            raise Closed
        connection = self._idle.pop() if self._idle else await self._grow()
        self._busy.add(connection)
        try:
            async with _time_limit(connection, timeout):
                result = await work(connection)
        except BaseException:
            # What broke one connection has most likely broken the idle ones too.
            await connection.close()
            await self._drop_idle()
            raise
        finally:
            self._busy.remove(connection)
        if not connection.closed:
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
                if is_at_connection_limit(error):
                    raise NoSpareConnection(describe(error)) from None
                raise

    async def _connect_first(self) -> DatabaseConnection:
        try:
            connection = await self.connect()
        except psycopg.OperationalError as error:
            if self._callers and not self._is_refused:
                logger.warning("Cannot connect to the database: %s", describe(error))
            self._is_refused = True
            raise
        self._is_refused = False
        return connection

    async def connect(self) -> DatabaseConnection:
        """A connection outside the pool, which the caller closes."""
        options = connection_options(latest(self._url, connection_options)) | self._options
        return await DatabaseConnection.connect(autocommit=True, prepare_threshold=None, **options)

    async def _drop_idle(self) -> None:
        while self._idle:
            await self._idle.pop().close()


async def is_pooled(connection: DatabaseConnection) -> bool:
    """A pooler makes up the process id that a client is told at login."""
    return await connection.fetch("SELECT pg_backend_pid()") != [(connection.info.backend_pid,)]


@asynccontextmanager
async def _time_limit(connection: DatabaseConnection, seconds: float) -> AsyncIterator[None]:
    """When the time is up, it ends the statement on both sides and closes the connection."""
    stopping: list[asyncio.Task[None]] = []

    async def stop() -> None:
        # A server process that waits for a lock would not notice that its client is gone.
        with suppress(psycopg.Error, TimeoutError):
            async with asyncio.timeout(min(seconds / 2, _CANCEL_SECONDS)):
                await connection.cancel_safe()
        _sever(connection)

    loop = asyncio.get_running_loop()
    timer = loop.call_later(seconds, lambda: stopping.append(loop.create_task(stop())))
    try:
        yield
    finally:
        timer.cancel()
        for task in stopping:
            await task
            await connection.close()


def _sever(connection: DatabaseConnection) -> None:
    """Fails the statement at once, even if the server is silent."""
    with (
        suppress(OSError, psycopg.Error),
        socket.socket(fileno=socket.dup(connection.fileno())) as duplicate,
    ):
        duplicate.shutdown(socket.SHUT_RDWR)


_TRIAL_SECONDS = 0.5


class Blockage:
    """Knows when a database that answers takes no writes, as with a full disk or a locked table.

    A blockage lasts until no statement is held up and a trial write has gone through. Without the
    trial it would end whenever its callers gave up, or never, once they are kept away.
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

"""This process as others see it: its heartbeat, and the leases that it knows itself to hold."""

import asyncio
import logging
import marshal
import os
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg

from ... import clock
from ...errors import SetupError
from ...settings.group import FileSecret, latest
from . import standby_process
from .database import (
    Database,
    Rows,
    connection_options,
    describe,
    is_at_connection_limit,
    system_certificates,
)
from .schema import IF_CURRENT, OUTDATED, outdated

logger = logging.getLogger(__name__)

_TIME = "extract(epoch FROM clock_timestamp())::float8"
# Rows for leases, rows for watches, and last a row for the time.
_BEAT = f"""SELECT *, NULL::text, NULL::text, NULL::float8 FROM sam_beat($1, $2, $3, $4)
    UNION ALL SELECT NULL, NULL, *, NULL FROM sam_watches_on($1)
    UNION ALL SELECT NULL, NULL, NULL, NULL, {_TIME} {IF_CURRENT}"""
_FORGET_THE_LONG_DEAD = "DELETE FROM sam_replicas WHERE seen_at + lease < now() - interval '1 day'"
_WATCH_SECONDS = 0.25
# An event loop that is blocked for this many lease periods is taken for dead.
_STUCK_LEASES = 12
_STANDBY_IDLE_SECONDS = 30


class Replica:
    """Beats from a thread and a connection of its own, which no graph or query can hold up.

    A node that holds the GIL stops every thread, so while there is work a `Standby` is ready too.
    Each beat also reports the time, watches, and cancelled and lost leases. It frees any lease
    whose token was dropped, so a call that is cut short needs no database to clean up.
    """

    def __init__(self, url: str, lease_seconds: float) -> None:
        self.id = uuid.uuid4().hex
        self.connected = False
        self.outdated: SetupError | None = None  # once a later release has upgraded the tables
        self.on_watches: list[Callable[[list[tuple[str, str]]], None]] = []  # given ids and turns
        self._timeout = max(lease_seconds / 4, 1)
        self._url = url
        self._standby = Standby(url, int(self._timeout), self.id, lease_seconds)
        self._standby_needed_until = 0.0
        self._watched = False
        self._lease_seconds = lease_seconds
        self._issued = 0
        # What to tell when the lease is stopped. None while a claim or an ending is under way.
        self._tokens: dict[int, Callable[[str], None] | None] = {}
        self._loop_seen_at = 0.0
        self._halt: Callable[[], object] | None = None

    def new_token(self) -> int:
        if not self._standby_needed_until:
            self._keep_standby()
        # Add the token before counting it, or a beat could take it for dropped and free its lease.
        self._tokens[self._issued + 1] = None
        self._issued += 1
        return self._issued

    def watch(self, token: int, stop: Callable[[str], None] | None) -> None:
        self._tokens[token] = stop

    def drop(self, token: int) -> None:
        self._tokens.pop(token, None)

    def stop_lease(self, token: int, reason: str) -> None:
        if stop := self._tokens.get(token):
            stop(reason)

    async def register(self, database: Database) -> None:
        await database.run_once(_BEAT, self.id, self._lease_seconds, 0, "{}", timeout=5)
        await database.run_once(_FORGET_THE_LONG_DEAD, timeout=5)
        for _ in range(3):  # the quickest reply tells the time best
            asked_at = time.monotonic()
            [(reading,)] = await database.run_once(f"SELECT {_TIME}", timeout=5)
            clock.follow(reading, asked_at)

    def start(self, pool: Database) -> None:
        self._pool = pool
        self.connected = True
        self._loop_seen_at = time.monotonic()
        loop = asyncio.SelectorEventLoop()  # as psycopg needs on Windows
        beating = loop.create_task(self._beat(asyncio.get_running_loop()))
        self._halt = lambda: loop.call_soon_threadsafe(beating.cancel)
        self._thread = threading.Thread(
            target=_run, args=(loop, beating), name="database-heartbeat", daemon=True
        )
        self._thread.start()

    async def leave(self, database: Database) -> None:
        if self._halt is None:
            return
        with suppress(RuntimeError):  # it has already ended
            self._halt()
        self._halt = None
        while self._thread.is_alive():
            await asyncio.sleep(0.005)
        self._standby.stop()
        for stop in filter(None, list(self._tokens.values())):
            stop("lost")
        try:
            async with asyncio.timeout(2):
                await database.run("SELECT sam_leave($1)", self.id)
        except TimeoutError:
            logger.warning("The database is away, so this replica's leases are left to expire")

    async def _beat(self, main: asyncio.AbstractEventLoop) -> None:
        database = Database(self._url, 1, self._timeout, connect_timeout=int(self._timeout))
        interval = min(self._lease_seconds / 8, 1)
        due = time.monotonic() + interval
        try:
            while True:
                await asyncio.sleep(min(_WATCH_SECONDS, interval))
                if main.is_closed():
                    return
                now = time.monotonic()
                if not self._tokens and self.connected and now < due:
                    continue
                due = now + interval
                main.call_soon_threadsafe(self._note_loop_alive)
                if now < self._given_up_at:
                    await self._beat_once(database, main)
                    self._standby.note_beat(self._given_up_at)
        finally:
            self.connected = False
            await database.close()

    async def _beat_once(self, database: Database, main: asyncio.AbstractEventLoop) -> None:
        issued = self._issued
        tokens = self._tokens.copy()
        known = "{" + ",".join(map(str, tokens)) + "}"
        asked_at = time.monotonic()
        try:
            if self.connected and self._pool.is_cut_off:
                # It can store nothing, so it lets its leases expire for others to take over.
                await database.run_once("SELECT 1", timeout=self._timeout)
                return
            rows = await self._send(database, main, self.id, self._lease_seconds, issued, known)
        except psycopg.Error as error:
            if error.sqlstate == OUTDATED:
                self.outdated = outdated(describe(error))
            elif self.connected:
                logger.warning("Lost the database; work waits for it: %s", describe(error))
            self.connected = False
            return
        clock.follow(next(row[-1] for row in rows if row[-1]), asked_at)
        if not self.connected:
            logger.info("The database is back")
        self.connected = True
        watches = [(watch, turn) for _, _, watch, turn, _ in rows if watch]
        if watches or self._watched:
            for report in self.on_watches:
                main.call_soon_threadsafe(report, watches)
        self._watched = bool(watches)
        canceled = {token: is_canceled for token, is_canceled, *_ in rows if token}
        for token, stop in tokens.items():
            if stop and canceled.get(token, True):
                reason = "canceled" if token in canceled else "lost"
                main.call_soon_threadsafe(self.stop_lease, token, reason)

    async def _send(self, own: Database, main: asyncio.AbstractEventLoop, *beat: Any) -> Rows:
        try:
            return await own.run_once(_BEAT, *beat, timeout=self._timeout)
        except psycopg.OperationalError as error:
            if not is_at_connection_limit(error):
                raise
            # The connections that Postgres still allows us are the pool's.
            borrowing = self._pool.run_once(_BEAT, *beat, timeout=self._timeout)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._lease_seconds / 2):
                    sent = asyncio.run_coroutine_threadsafe(borrowing, main)
                    return await asyncio.wrap_future(sent)
            raise

    @property
    def _given_up_at(self) -> float:
        return self._loop_seen_at + _STUCK_LEASES * self._lease_seconds

    def _note_loop_alive(self) -> None:
        self._loop_seen_at = time.monotonic()
        if self._tokens:
            self._keep_standby()
        elif 0 < self._standby_needed_until < self._loop_seen_at:
            self._standby_needed_until = 0
            self._standby.stop()

    def _keep_standby(self) -> None:
        if self._halt:  # not once this replica has left
            self._standby_needed_until = time.monotonic() + _STANDBY_IDLE_SECONDS
            self._standby.start(self._given_up_at)


def _run(loop: asyncio.AbstractEventLoop, task: asyncio.Task[None]) -> None:
    try:
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
    finally:
        loop.close()


class Standby:
    """A child process that beats while the replica's threads cannot, as a node holds the GIL."""

    def __init__(self, url: str, connect_timeout: int, replica: str, lease_seconds: float) -> None:
        self._url = url
        url_file = url.path if isinstance(url, FileSecret) else None
        self._setup = (url_file, connect_timeout, replica, lease_seconds)
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()  # between the event loop's thread and the heartbeat's

    def start(self, until: float) -> None:
        """Does nothing if it runs, or where /proc cannot show whether we are frozen."""
        if sys.platform != "linux" or (self._process and self._process.poll() is None):
            return
        self.stop()
        # With no site packages and few imports it starts in milliseconds, and stays small.
        command = [sys.executable, "-S", "-P", standby_process.__file__]
        env = dict(os.environ)
        if certificates := system_certificates():  # for a URL with `sslrootcert=system`
            env["SSL_CERT_FILE"] = certificates
        with self._lock, suppress(OSError):
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True, env=env
            )
            assert self._process.stdin
            # The password goes by the pipe, since anyone can read a command line.
            url = latest(self._url, connection_options)
            setup = (os.getpid(), [str(path) for path in sys.path], until, url, *self._setup)
            self._process.stdin.write(marshal.dumps(setup))
            os.set_blocking(self._process.stdin.fileno(), False)

    def note_beat(self, until: float) -> None:
        """If no further beat follows, the standby beats in our place `until` a monotonic time."""
        with self._lock, suppress(OSError):
            if self._process and self._process.stdin:
                self._process.stdin.write(b"%*.3f" % (standby_process.NOTE_BYTES, until))

    def stop(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process:
            with process:  # closes the pipe, and waits
                process.kill()

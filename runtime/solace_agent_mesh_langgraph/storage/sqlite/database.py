"""Runs all of a file's statements in one thread, so that the event loop never waits for the disk.

Writes that come together share one transaction, and so one flush.
"""

import asyncio
import logging
import math
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ..contract import Closed, StorageFull

log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

# New work is refused this far from a full disk, so that running work can end and `erase` can run.
RESERVE_BYTES, RESERVE_SHARE = 32_000_000, 0.1  # whichever is less
STORED_BYTES = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
_RETRY_SECONDS = 0.2
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)  # the second for a quota, among others
_PAGES_AT_A_TIME = 256


@dataclass(slots=True)
class _Job:
    work: Work[Any]
    writes: bool
    future: Future[Any] | asyncio.Future[Any] | None  # None if nobody waits for it
    result: Any = None
    error: Exception | None = None

    def resolve(self) -> None:
        if self.future and not self.future.done():
            if self.error:
                self.future.set_exception(self.error)
            else:
                self.future.set_result(self.result)


class SqliteDatabase:
    """A write may be rolled back and run again, so its `work` changes nothing but the database."""

    def __init__(self, db: sqlite3.Connection, folder: Path | None, *, waits: bool) -> None:
        """If the disk refuses a write, the write `waits` for room or else raises."""
        self._db, self._folder, self._waits = db, folder, waits
        self._jobs = SimpleQueue[_Job | None]()
        self._stalled: list[_Job] = []  # until the disk has room, or another process has committed
        self._done: list[_Job] = []
        self._has_failed = False  # whether the disk has refused a write, and taken no trial since
        self._room = math.inf
        self._closing, self._is_closed = threading.Lock(), False
        self.measure_room()
        self._thread = threading.Thread(target=self._serve, name="database", daemon=True)
        self._thread.start()

    @property
    def is_full(self) -> bool:
        return self._has_failed or self._room < 0

    def measure_room(self, _: object = None) -> None:
        if self._folder:
            with suppress(OSError):
                total, _, free = shutil.disk_usage(self._folder)
                self._room = free - min(RESERVE_BYTES, total * RESERVE_SHARE)

    def require_room(self, size: int, later: int = 0) -> None:
        """Raises `StorageFull` if the disk lacks room. Work that does not call this waits for room.

        A transaction's `size` is needed twice, in the log and in the file. More may follow `later`.
        """
        self.measure_room()
        if self._has_failed or self._room < 2 * size + later:
            raise StorageFull

    async def read(self, work: Work[T]) -> T:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._submit(_Job(work, False, future))
        return await future

    async def write(self, work: Work[T]) -> T:
        """The work is done even if its caller is cancelled."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._submit(_Job(work, True, future))
        return await future

    def write_soon(self, work: Work[None]) -> None:
        with suppress(Closed):
            self._submit(_Job(work, True, None))

    def wait_for(self, work: Work[T], *, writes: bool = False) -> T:
        """Blocks until the work is done. It is for a thread with no event loop."""
        self._submit(_Job(work, writes, future := Future[T]()))
        return future.result()

    async def fetch(self, statement: str, *parameters: Any) -> list[Any]:
        return await self.read(lambda db: db.execute(statement, parameters).fetchall())

    async def execute(self, statement: str, *parameters: Any) -> int:
        """Gives the number of rows that it changed."""
        return await self.write(lambda db: db.execute(statement, parameters).rowcount)

    async def compact(self) -> None:
        """Gives free pages back to the disk. If a full disk stops it, the next call goes on."""
        vacuum = f"PRAGMA incremental_vacuum({_PAGES_AT_A_TIME})"
        with suppress(sqlite3.OperationalError):
            [(free_pages,)] = await self.fetch("PRAGMA freelist_count")
            for _ in range(0, free_pages, _PAGES_AT_A_TIME):
                await self.read(lambda db: db.executescript(vacuum) and None)  # it commits itself
            await self._empty_log()

    async def rewrite(self) -> bool:
        """Writes the whole file anew, since SQLite leaves scraps of deleted rows in its pages.

        Other writers wait meanwhile. False if there is no room, or a reader keeps the old pages.
        """
        folder = str(self._folder).replace("'", "''")

        def vacuum(db: sqlite3.Connection) -> None:
            self.require_room(db.execute(STORED_BYTES).fetchone()[0])
            try:  # its copy goes on this disk, and not into memory or a read-only /tmp
                db.executescript(
                    f"PRAGMA temp_store = FILE; PRAGMA temp_store_directory = '{folder}'; VACUUM"
                )
            finally:
                db.executescript("PRAGMA temp_store_directory = ''")

        try:
            await self.read(vacuum)
        except StorageFull:
            return False
        return await self._empty_log()

    async def _empty_log(self) -> bool:
        for _ in range(20):  # a backup or another process's write keeps it in use
            [(is_busy, *_)] = await self.fetch("PRAGMA wal_checkpoint(TRUNCATE)")
            if not is_busy:
                return True
            await asyncio.sleep(_RETRY_SECONDS)
        return False

    async def close(self) -> None:
        with self._closing:
            self._is_closed = True
            self._jobs.put(None)
        while self._thread.is_alive():
            await asyncio.sleep(0.002)

    def _submit(self, job: _Job) -> None:
        with self._closing:
            if self._is_closed:
                raise Closed
            self._jobs.put(job)

    def _serve(self) -> None:
        retry_at, was_full = 0.0, False
        while (jobs := self._take()) is not None:
            if self._stalled and time.monotonic() >= retry_at:
                jobs, self._stalled = self._stalled + jobs, []
                retry_at = time.monotonic() + _RETRY_SECONDS
            self._run_all(jobs)
            del jobs  # frees any upload in them, since the next job may be long in coming
            if self._waits and was_full != (was_full := self.is_full):
                self._report_room()
        for job in self._stalled:
            job.error = Closed()
        self._done += self._stalled
        self._hand_over()
        self._db.close()

    def _run_all(self, jobs: list[_Job]) -> None:
        for job in jobs:
            if not job.writes:
                self._run([job])
        if writes := [job for job in jobs if job.writes]:
            self._run(writes)
        self._hand_over()

    def _hand_over(self) -> None:
        """Wakes an event loop once for all of its jobs, which costs less than once for each."""
        by_loop: dict[asyncio.AbstractEventLoop, list[_Job]] = {}
        for job in self._done:
            if isinstance(job.future, asyncio.Future):
                by_loop.setdefault(job.future.get_loop(), []).append(job)
            else:
                job.resolve()
            self._has_failed &= job.work is not _write_trial
        self._done = []
        for loop, jobs in by_loop.items():
            with suppress(RuntimeError):  # it has closed
                loop.call_soon_threadsafe(_resolve, jobs)

    def _take(self) -> list[_Job] | None:
        """The jobs that wait, or None once the last has been taken and the database is closed."""
        jobs: list[_Job] = []
        with suppress(Empty):
            while job := self._jobs.get(not jobs, _RETRY_SECONDS if self._stalled else None):
                jobs.append(job)
            self._jobs.put(None)
            return jobs or None
        return jobs

    def _run(self, jobs: list[_Job]) -> None:
        db = self._db
        try:
            if jobs[0].writes:
                db.execute("BEGIN IMMEDIATE")
            for job in jobs:
                job.result = job.work(db)
            db.commit()
        except Exception as error:
            with suppress(sqlite3.Error):
                db.rollback()
            self._recover(jobs, error)
        else:
            self._done += jobs

    def _recover(self, jobs: list[_Job], error: Exception) -> None:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            self._stalled += jobs
        elif jobs[1:]:  # one at a time, so that only the job at fault fails
            for job in jobs:
                self._run([job])
        elif code in _NO_ROOM and jobs[0].writes and self._waits:
            self._stalled += jobs
            if not self._has_failed:
                self._has_failed = True
                self._stalled.append(_Job(_write_trial, True, None))
        else:
            jobs[0].error = error
            self._done += jobs

    def _report_room(self) -> None:
        if self.is_full:
            log.error(
                "The disk of %s is full, or takes no writes, so new requests are refused. Enlarge "
                "it, or make room with SAM_RETENTION_DAYS or `sam-langgraph erase`.",
                self._folder,
            )
        else:
            log.info("The disk of %s has room again", self._folder)


def _resolve(jobs: list[_Job]) -> None:
    for job in jobs:
        job.resolve()


def _write_trial(db: sqlite3.Connection) -> None:
    db.execute("INSERT INTO trials VALUES (zeroblob(3000000))")
    db.execute("DELETE FROM trials")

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
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ..contract import Closed, StorageFull

log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

# New work is refused this far from a full disk, so that running work can end and `erase` can run.
RESERVE_BYTES, RESERVE_SHARE = 32_000_000, 0.1  # whichever is less
_RETRY_SECONDS = 0.2
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)  # the second for a quota, among others
_PAGES_AT_A_TIME = 256


@dataclass
class _Job:
    work: Work[Any]
    writes: bool
    future: Future[Any] = field(default_factory=Future)


class SqliteDatabase:
    """A write may be rolled back and run again, so its `work` changes nothing but the database."""

    def __init__(self, db: sqlite3.Connection, folder: Path | None) -> None:
        self._db, self._folder = db, folder
        self._jobs = SimpleQueue[_Job | None]()
        self._stalled: list[_Job] = []  # until the disk has room, or another process has committed
        self._has_failed = False  # whether the disk has refused a write, and taken no trial since
        self._room = math.inf
        self._closing, self._is_closed = threading.Lock(), False
        self._measure_room()
        self._thread = threading.Thread(target=self._serve, name="database", daemon=True)
        self._thread.start()

    @property
    def is_full(self) -> bool:
        return self._has_failed or self._room < 0

    def require_room(self, size: int) -> None:
        """For work that is refused on a full disk. Any other waits."""
        if self._has_failed or self._room < size:
            raise StorageFull

    def submit(self, work: Work[T], *, writes: bool = False) -> Future[T]:
        """For any thread. The work is done even if nobody waits for it any more."""
        job = _Job(work, writes)
        job.future.set_running_or_notify_cancel()
        with self._closing:
            if self._is_closed:
                raise Closed
            self._jobs.put(job)
        return job.future

    async def read(self, work: Work[T]) -> T:
        return await asyncio.wrap_future(self.submit(work))

    async def write(self, work: Work[T]) -> T:
        return await asyncio.wrap_future(self.submit(work, writes=True))

    async def fetch(self, statement: str, *parameters: Any) -> list[Any]:
        return await self.read(lambda db: db.execute(statement, parameters).fetchall())

    async def execute(self, statement: str, *parameters: Any) -> int:
        """Gives the number of rows that it changed."""
        return await self.write(lambda db: db.execute(statement, parameters).rowcount)

    async def compact(self) -> None:
        """Gives free pages back to the disk, and leaves no deleted text in the file or its log."""
        vacuum = f"PRAGMA incremental_vacuum({_PAGES_AT_A_TIME})"
        while await self.fetch("PRAGMA freelist_count") != [(0,)]:
            await self.read(lambda db: db.executescript(vacuum) and None)  # its own transaction
        for _ in range(20):  # a backup or another process's write keeps the log in use
            [(is_busy, *_)] = await self.fetch("PRAGMA wal_checkpoint(TRUNCATE)")
            if not is_busy:
                return
            await asyncio.sleep(_RETRY_SECONDS)

    async def close(self) -> None:
        with self._closing:
            self._is_closed = True
            self._jobs.put(None)
        while self._thread.is_alive():
            await asyncio.sleep(0.002)

    def _serve(self) -> None:
        retry_at, was_full = 0.0, False
        while (jobs := self._take()) is not None:
            if self._stalled and time.monotonic() >= retry_at:
                jobs, self._stalled = self._stalled + jobs, []
                retry_at = time.monotonic() + _RETRY_SECONDS
            self._measure_room()
            for job in jobs:
                if not job.writes:
                    self._run([job])
            if writes := [job for job in jobs if job.writes]:
                self._run(writes)
            jobs = writes = job = None  # type: ignore[assignment]  # they may hold an upload
            if was_full != (was_full := self.is_full):
                self._report_room()
        for job in self._stalled:
            job.future.set_exception(Closed())
        self._db.close()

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
            results = [job.work(db) for job in jobs]
            db.commit()
        except Exception as error:
            with suppress(sqlite3.Error):
                db.rollback()
            self._recover(jobs, error)
        else:
            for job, result in zip(jobs, results, strict=True):
                job.future.set_result(result)

    def _recover(self, jobs: list[_Job], error: Exception) -> None:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            self._stalled += jobs
        elif jobs[1:]:  # one at a time, so that only the job at fault fails
            for job in jobs:
                self._run([job])
        elif code in _NO_ROOM and jobs[0].writes:
            self._stalled += jobs
            if not self._has_failed:
                self._has_failed = True
                self._stalled.append(trial := _Job(_write_trial, writes=True))
                trial.future.add_done_callback(lambda _: setattr(self, "_has_failed", False))
        else:
            jobs[0].future.set_exception(error)

    def _measure_room(self) -> None:
        if self._folder:
            with suppress(OSError):
                total, _, free = shutil.disk_usage(self._folder)
                self._room = free - min(RESERVE_BYTES, total * RESERVE_SHARE)

    def _report_room(self) -> None:
        if self.is_full:
            log.error(
                "The disk of %s is full, or takes no writes, so new requests are refused. Enlarge "
                "it, or make room with SAM_RETENTION_DAYS or `sam-langgraph erase`.",
                self._folder,
            )
        else:
            log.info("The disk of %s has room again", self._folder)


def _write_trial(db: sqlite3.Connection) -> None:
    db.execute("INSERT INTO trials VALUES (zeroblob(3000000))")
    db.execute("DELETE FROM trials")

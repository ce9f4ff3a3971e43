"""Runs the garbage collector by bytes, where Python would run it by the number of objects.

A cycle, such as one that a node or an exception leaves, can hold the whole state with its uploads.
At Python's pace several such states pile up, whatever their size, outside the memory budget.
"""

import asyncio
import ctypes
import gc
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from ..engine.turn import ActiveTurn
from ..graph.compat import break_cycles_of_runs

# Python's default would run the collector several times in each request.
OBJECTS_BETWEEN_RUNS = 20_000
BYTES_BETWEEN_RUNS = 8_000_000  # or a twentieth of the process, if that is more
CHECK_AFTER_SECONDS = 0.05  # so that quick turns share one check
# glibc reuses freed blocks up to this size. Mapping each anew would double an upload's CPU.
REUSED_BYTES = 2**25
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Collector:
    """Changes the whole process, so make it only in a process of our own, once it has loaded."""

    def __init__(self) -> None:
        break_cycles_of_runs()
        gc.freeze()
        self._statm: int | None = None
        self._turns = 0
        if platform.libc_ver()[0] != "glibc":  # keep Python's pace, with no size to go by
            return
        gc.set_threshold(OBJECTS_BETWEEN_RUNS)
        self._libc = ctypes.CDLL(None)
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            self._libc.mallopt(option, REUSED_BYTES)
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._lowest = self._resident()  # since the last run
        self._idle = self._lowest  # after the last run that had no turn beside it
        self._is_due = False

    @contextmanager
    def observe(self, _: ActiveTurn) -> Iterator[None]:
        """Looks at the size of the process shortly after each turn."""
        self._turns += 1
        try:
            yield
        finally:
            self._turns -= 1
        if self._statm is not None and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(CHECK_AFTER_SECONDS, self._collect_if_grown)

    def _collect_if_grown(self) -> None:
        """Also hands the freed memory back to the system, which glibc seldom does by itself."""
        self._is_due, resident = False, self._resident()
        self._lowest = min(self._lowest, resident)
        before = self._lowest if self._turns else min(self._lowest, self._idle)
        if resident - before > max(BYTES_BETWEEN_RUNS, resident // 20):
            gc.collect()
            self._libc.malloc_trim(0)
            self._lowest = self._resident()
            self._idle = self._idle if self._turns else self._lowest

    def _resident(self) -> int:
        assert self._statm is not None
        return int(os.pread(self._statm, 100, 0).split()[1]) * mmap.PAGESIZE

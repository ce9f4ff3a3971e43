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
_M_MMAP_THRESHOLD, _LARGE_BLOCK = -3, 2**20


class Collector:
    """Changes the whole process, so make it only in a process of our own, once it has loaded."""

    def __init__(self) -> None:
        break_cycles_of_runs()
        gc.freeze()
        self._statm: int | None = None
        if platform.system() != "Linux":  # keep Python's pace, with no size to go by
            return
        gc.set_threshold(OBJECTS_BETWEEN_RUNS)
        # Have glibc map each large block by itself. From its heap it seldom gives them back.
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._lowest = self._resident()  # since the last run
        self._is_due = False

    @contextmanager
    def observe(self, _: ActiveTurn) -> Iterator[None]:
        """Looks at the size of the process shortly after each turn."""
        yield
        if self._statm is not None and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(CHECK_AFTER_SECONDS, self._collect_if_grown)

    def _collect_if_grown(self) -> None:
        self._is_due, resident = False, self._resident()
        self._lowest = min(self._lowest, resident)
        if resident - self._lowest > max(BYTES_BETWEEN_RUNS, resident // 20):
            gc.collect()
            self._lowest = self._resident()

    def _resident(self) -> int:
        assert self._statm is not None
        return int(os.pread(self._statm, 100, 0).split()[1]) * mmap.PAGESIZE

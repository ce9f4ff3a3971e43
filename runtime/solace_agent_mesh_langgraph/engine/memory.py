"""Admits work by its size, from one budget for the whole process."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .. import jsontext
from ..settings.service import EngineSettings
from ..tasks import Request
from .quota import Quota

# A request below this size never waits for memory: the limits on counts bound such requests.
SMALL_BYTES = 64_000
# A running request is in memory about four times over, and as much again may wait or arrive.
# The rest of the container is for Python, the graph and its conversations.
CONTAINER_SHARE = 16
ASSUMED_CONTAINER_BYTES = 2**30
_UNLIMITED = 2**60  # cgroup v1 writes a number near 2**63


class MemoryBudget:
    """Requests of `limit` bytes in all may run, and as many may wait."""

    def __init__(self, settings: EngineSettings) -> None:
        container = container_limit() or ASSUMED_CONTAINER_BYTES
        self.limit = int(settings.request_budget_mb * 1e6) or container // CONTAINER_SHARE
        self.largest_turn = 3 * self.limit  # with the files that it loads; it then runs alone
        self.running = Quota(self.limit)
        self.room = 2 * self.limit  # for more requests; other threads may read it
        self.listeners: list[Callable[[], None]] = []
        self._held = 0
        self._arriving = 0
        self._changed = asyncio.Event()

    def hold(self, size: int) -> None:
        """Counts a request that has been taken in, or with a negative size one that has left."""
        self._held += size
        self.update()

    def update(self) -> None:
        # A peer's call back to this agent may be far down the queue, behind large requests.
        reach = 5 if self._held > self.limit and self.running.waits_for_peer else 2
        self.room = reach * self.limit - self._held
        self._changed.set()
        self._changed.clear()
        for listener in self.listeners:
            listener()

    async def wait_for_room(self, size: int) -> None:
        """Returns when a request of this size may begin to arrive."""
        while self.room <= 0 or (self._arriving and self._arriving + size > self.limit):
            await self._changed.wait()

    @contextmanager
    def arriving(self, size: int) -> Iterator[None]:
        """Counted apart, so that slow senders hold up only other large requests of their kind."""
        self._arriving += size
        try:
            yield
        finally:
            self._arriving -= size
            self.update()


def size_of(request: Request) -> int:
    content = request.content
    files = sum(len(file.content or b"") + len(file.uri or "") for file in content.files)
    return files + jsontext.footprint([content.text, content.data, request.metadata])


def container_limit(root: Path = Path("/")) -> int | None:
    """The memory limit of this process's cgroup, in version 2 or 1, or of one above it."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            mount, group = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            # A container has its own group at the top of the mount, whatever its path.
            for each in (group, *group.parents):
                with suppress(OSError, ValueError):  # no such group, or "max"
                    limits.append(int((mount / each / name).read_text()))
    return min((limit for limit in limits if limit < _UNLIMITED), default=None)

"""The threads in which sync nodes run. Python cannot stop one whose task has ended."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from .engine.turn import ActiveTurn, active_turn
from .errors import SetupError

log = logging.getLogger(__name__)

T = TypeVar("T")

NAME = "graph-node"
SPARE_THREADS = 32
UNBOUNDED_THREADS = 1024
# With so many stuck the probes fail. Where nothing heeds them, the agent exits at the second.
UNHEALTHY_STUCK, FATAL_STUCK = 256, 1024
_ADVICE = "Give the calls in sync nodes and tools a timeout, or make them async."


class NodeThreads(ThreadPoolExecutor):
    """For the loop's default executor, which has only a few threads unless told."""

    def __init__(self, slots: int) -> None:
        # A sync node that waits for a peer lends only its slot, and a stuck one has none.
        size = (slots or UNBOUNDED_THREADS) + SPARE_THREADS + UNBOUNDED_THREADS + FATAL_STUCK
        super().__init__(size, NAME)
        self._turns: dict[Future[Any], ActiveTurn] = {}
        self._exhausted = asyncio.Event()

    @property
    def stuck(self) -> int:
        """How many still work for a turn that has ended."""
        return sum(not turn.executing for turn in self._turns.copy().values())

    @property
    def healthy(self) -> bool:
        return self.stuck < UNHEALTHY_STUCK

    def submit(self, work: Callable[..., T], /, *args: Any, **options: Any) -> Future[T]:
        future = super().submit(work, *args, **options)
        if (turn := active_turn.get(None)) and turn.executing:
            self._turns[future] = turn
            future.add_done_callback(self._turns.pop)
        return future

    @contextmanager
    def observe(self, turn: ActiveTurn) -> Iterator[None]:
        yield
        has_completed = turn.outcome and turn.outcome.state == "completed"
        if not has_completed and turn in self._turns.copy().values():
            stuck = self.stuck
            level = logging.WARNING if stuck < UNHEALTHY_STUCK else logging.ERROR
            text = "A sync node runs on after its task; %d do, and at %d the probes fail. %s"
            log.log(level, text, stuck, UNHEALTHY_STUCK, _ADVICE)
            if stuck >= FATAL_STUCK:
                self._exhausted.set()

    async def failed(self) -> NoReturn:
        await self._exhausted.wait()
        raise SetupError(f"Exiting, since {FATAL_STUCK} threads are stuck. {_ADVICE}")

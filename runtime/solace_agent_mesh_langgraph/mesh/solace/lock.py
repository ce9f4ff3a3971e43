"""A queue with no messages, used as a lock."""

import asyncio
import contextlib
from collections.abc import Callable

from ...errors import SetupError
from .flow import ByteLimit, Flow, QueueSpec
from .native import ClientError
from .session import Session


class QueueLock:
    """A place in line for an exclusive queue, whose first consumer the broker calls active.

    A temporary queue has no line: it refuses a second client.
    An outage ends the place for good, since another client may have had the lock meanwhile.
    """

    def __init__(
        self, queue: QueueSpec, on_lost: Callable[[], None], on_change: Callable[[], None]
    ) -> None:
        self._queue = queue
        self.ready = self.closed = self.is_lost = False
        self._on_lost, self._on_change = on_lost, on_change
        self._flow: Flow | None = None
        self._decided = asyncio.Event()

    async def is_first(self, patience: float) -> bool:
        """The broker says nothing to a client that is not first, so that answer takes time."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._decided.wait(), patience)
        return bool(self._flow and self._flow.active) and not self.is_lost

    async def close(self) -> None:
        if not self.is_lost:  # a lost one leaves the line in `attach`, once the broker can hear it
            await self._leave()

    async def attach(self, session: Session) -> None:
        if self._flow:
            self.suspend()
            await self._leave()
        elif not self.closed:
            self._flow = Flow(
                session, ByteLimit(), lambda *_: None, self._on_flow_down, self._on_active
            )
            await session.call(self._flow.bind, self._queue)

    def start(self) -> None:
        self.ready = True

    def suspend(self) -> None:
        self.ready = False
        if not (self.is_lost or self.closed):
            self.is_lost = True
            self._decided.set()
            self._on_lost()

    def explain(self, error: ClientError) -> SetupError:
        return self._queue.explain(error)

    async def _leave(self) -> None:
        self.closed = True
        flow, self._flow = self._flow, None
        if flow:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(flow.close(), 1)

    def _on_active(self) -> None:
        if self._flow and self._flow.active:
            self._decided.set()

    def _on_flow_down(self, _flow: Flow, _error: ClientError) -> None:
        self.suspend()
        self._on_change()

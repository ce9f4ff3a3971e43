"""What a connection restores after an outage: a queue's consumer, a subscriber and a lock."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import c_void_p
from dataclasses import replace
from functools import partial

from ...errors import SetupError
from .flow import ByteLimit, Flow, QueueSpec
from .message import Message, read_message, read_payload
from .native import ClientError, api
from .session import Session

log = logging.getLogger(__name__)

# A broker marks a flow as active when it binds, and says nothing of one that is on standby.
STANDBY_SECONDS = 1.0
# A backlog comes without a break, so a break of this length suggests that the queue is empty.
BACKLOG_GAP_SECONDS = 0.2
QUIET_SECONDS = 5  # a break that leaves no doubt that the queue is empty
REST_SECONDS = 0.25  # a break after which `take_the_rest` has got everything
CLOSE_SECONDS = 1
MAX_DIRECT_BYTES = 32_000_000  # that wait for the loop
_MESSAGE_OVERHEAD = 2000


class Receiver(ABC):
    """The connection calls `attach` and then `start`, at first and again after each outage."""

    ready = closed = False

    @abstractmethod
    async def attach(self, session: Session) -> None:
        """Makes on the broker whatever is missing."""

    def start(self) -> None:
        self.ready = True

    def suspend(self) -> None:
        """The connection has dropped."""
        self.ready = False

    @abstractmethod
    def explain(self, error: ClientError) -> SetupError:
        """Says what the user can do about a refusal of `attach`."""

    @abstractmethod
    async def close(self) -> None: ...


class Consumer(Receiver):
    """Takes messages from a queue, as far as its window and its room for bytes allow."""

    def __init__(
        self,
        queue: QueueSpec,
        topics: Sequence[str],
        on_message: Callable[[Message], None],
        window: int,
        byte_limit: ByteLimit,
        on_change: Callable[[], None],
    ) -> None:
        self.is_paused = False
        self._queue, self._topics = queue, tuple(topics)
        self._on_message, self._on_change = on_message, on_change
        self._window, self._byte_limit = window, byte_limit
        self._inbox: deque[Message] = deque()  # received, and kept unread until there is room
        self._is_passing_on = False
        self._had_backlog = False  # whether the flow has been held up since the last message
        self._backlog_until = 0.0
        self._empty_at = 0.0  # when the queue was last known to be empty
        self._takes_the_rest = self._expects_more = False
        self._flow: Flow | None = None

    def set_window(self, unacked: int) -> None:
        """Bounds the messages that are delivered and not yet acknowledged. 0 lifts the bound.

        Call it also when the room for bytes has changed.
        """
        if self._takes_the_rest:
            unacked = 0
        if unacked != self._window:
            self._window = unacked
            if self._flow and self._flow.is_open:
                api.solClient_flow_setMaxUnacked(self._flow.handle, unacked or -1)
        self._pass_on()

    def take_the_rest(self) -> None:
        """Lifts the window for good, to empty a temporary queue that is about to end."""
        self._takes_the_rest, self._expects_more = True, self._may_have_backlog
        self.set_window(0)

    async def wait_for_the_rest(self) -> None:
        """Returns once the backlog that `take_the_rest` found has come, if it found any."""
        while self._expects_more and self._flow:
            taken = self._flow.bytes_out
            await asyncio.sleep(REST_SECONDS)
            self._expects_more = bool(self._flow and self._flow.bytes_out != taken)

    def pause(self) -> None:
        """Takes no more messages, and gives back those that have come or are under way."""
        if not self.is_paused:
            self.is_paused = True
            self._apply_flow_control()
            self._give_back_unread()

    def resume(self) -> None:
        if self.is_paused and not self.closed:
            self.is_paused, self._had_backlog = False, True
            self._pass_on()

    async def close(self) -> None:
        """Sends the pending acknowledgements. A shared queue takes back all other messages."""
        self.closed = self.is_paused = True
        self._on_change()
        flow, self._flow = self._flow, None
        if flow:
            await flow.close(CLOSE_SECONDS)

    async def attach(self, session: Session) -> None:
        """Makes whatever is missing: the queue, the flow from it, its subscriptions."""
        flow = self._flow
        if flow and (flow.down or flow.session is not session):
            self._flow = None
            self._inbox.clear()  # the broker sends these again
            await flow.close()
        if self.closed:
            return
        flow = self._flow or Flow(session, self._byte_limit, self._receive, self._on_flow_down)
        self._flow = flow
        if not flow.bound:
            try:
                await session.call(flow.bind, self._queue)
            except (ClientError, SetupError):
                flow.down = True
                raise
            if self._queue.shared or not self._empty_at:  # a temporary queue outlasts an outage
                self._empty_at = max(self._empty_at, flow.created_at)
        await session.call(flow.subscribe, self._queue, self._topics)

    def start(self) -> None:
        self.ready = bool(self._flow and not self._flow.down)
        self._apply_flow_control()
        if self._queue.shared:
            # Look for a copy on the temporary queue only at the start, not after an outage.
            self._queue = replace(self._queue, after_temporary=None)
            self._backlog_until = time.monotonic() + BACKLOG_GAP_SECONDS
            asyncio.get_running_loop().call_later(STANDBY_SECONDS, self._warn_if_on_standby)

    def suspend(self) -> None:
        self.ready, self._had_backlog = False, True

    def explain(self, error: ClientError) -> SetupError:
        return self._queue.explain(error)

    @property
    def _may_have_backlog(self) -> bool:
        return self._had_backlog or time.monotonic() < self._backlog_until

    def _warn_if_on_standby(self) -> None:
        if self.ready and not self.is_paused and self._flow and not self._flow.active:
            log.warning(
                "The queue %r is exclusive, and another client is its active consumer. This "
                "replica gets no requests until that one leaves. To share the work, have the "
                "queue made non-exclusive, or set another SAM_QUEUE_NAME.",
                self._queue.name,
            )

    def _apply_flow_control(self) -> None:
        if self._flow and self._flow.is_open:
            api.solClient_flow_setMaxUnacked(self._flow.handle, self._window or -1)
            self._flow.set_stopped(self.is_paused or self._flow.is_out_of_room)

    def _receive(self, flow: Flow, message: Message) -> None:
        if flow is self._flow:
            self._inbox.append(message)
            if self.is_paused:
                self._give_back_unread()
            self._pass_on()

    def _give_back_unread(self) -> None:
        while self._flow and self._inbox and self._inbox[0].can_give_back:
            self._take_next(self._flow).give_back()

    def _take_next(self, flow: Flow) -> Message:
        message = self._inbox.popleft()
        flow.bytes_out += len(message.payload)
        flow.unacked += 1
        return message

    def _pass_on(self) -> None:
        flow = self._flow
        if flow is None or self.is_paused or self._is_passing_on:
            return
        self._is_passing_on = True  # taking a message changes the room, which leads back here
        try:
            while self._inbox and self._byte_limit.room() > 0:
                message = self._take_next(flow)
                message.may_have_waited = self._may_have_backlog
                if message.may_have_waited:
                    self._backlog_until = time.monotonic() + BACKLOG_GAP_SECONDS
                elif message.silence > QUIET_SECONDS:
                    self._empty_at = time.time() - QUIET_SECONDS
                message.queued_after = 0 if message.redelivered else self._empty_at
                self._on_message(message)
                self._had_backlog = 0 < self._window <= flow.unacked
        finally:
            self._is_passing_on = False
            self._had_backlog |= flow.is_stopped or 0 < self._window <= flow.unacked
            if self.ready and flow.is_open and flow.is_stopped != flow.is_out_of_room:
                flow.set_stopped(flow.is_out_of_room)

    def _on_flow_down(self, flow: Flow, error: ClientError) -> None:
        if flow is self._flow and flow.bound and not flow.down:
            log.warning("Lost the queue %r (%s). Binding again.", self._queue.name, error.code)
            flow.down = True
            self.suspend()
            self._on_change()


class Subscriber(Receiver):
    """Direct messages. The broker cannot be made to wait, so they are dropped if the loop lags."""

    def __init__(
        self,
        topics: Sequence[str],
        on_message: Callable[[Message], None],
        only: Callable[[bytes], bool] | None,
    ) -> None:
        self._topics, self._on_message, self._only = tuple(topics), on_message, only
        self._session: Session | None = None
        # Each counter has one writer, so they need no lock.
        self._bytes_in = self._bytes_out = 0
        self._dropping = False

    async def attach(self, session: Session) -> None:
        if session is not self._session:
            self._session = session
            self._dispatch = session.dispatch(partial(self._message, session))
        for topic in self._topics:
            await session.call(session.subscribe, topic, self._dispatch)

    async def close(self) -> None:
        self.closed = True
        if self.ready and (session := self._session) and session.is_open:
            with suppress(ClientError):  # then its messages are only ignored
                await session.call(session.unsubscribe, self._topics, self._dispatch)

    def explain(self, error: ClientError) -> SetupError:
        return SetupError(
            f"The broker refuses a subscription to {', '.join(self._topics)} ({error}). "
            "Check SAM_NAMESPACE, and the user's ACL profile on the broker."
        )

    def _message(self, session: Session, address: int) -> None:
        payload = read_payload(source := c_void_p(address))
        if self.closed or (self._only and not self._only(payload)):
            return
        was_dropping = self._dropping
        self._dropping = self._bytes_in - self._bytes_out > MAX_DIRECT_BYTES
        if not self._dropping:
            self._bytes_in += len(payload) + _MESSAGE_OVERHEAD
            session.to_loop.put(self._receive, read_message(source, payload))
        elif not was_dropping:
            log.warning("Dropping messages on %s: they come too fast", ", ".join(self._topics))

    def _receive(self, message: Message) -> None:
        self._bytes_out += len(message.payload) + _MESSAGE_OVERHEAD
        self._on_message(message)


class QueueLock(Receiver):
    """A place in line for an exclusive queue, whose first consumer the broker calls active.

    A temporary queue has no line: it refuses a second client.
    An outage ends the place for good, since another client may have had the lock meanwhile.
    """

    def __init__(
        self, queue: QueueSpec, on_lost: Callable[[], None], on_change: Callable[[], None]
    ) -> None:
        self._queue = queue
        self.is_lost = False
        self._on_lost, self._on_change = on_lost, on_change
        self._flow: Flow | None = None
        self._decided = asyncio.Event()

    async def is_first(self, patience: float) -> bool:
        """The broker says nothing to a client that is not first, so that answer takes time."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._decided.wait(), patience)
        return bool(self._flow and self._flow.active) and not self.is_lost

    async def close(self) -> None:
        if not self.is_lost:  # a lost place is left in `attach`, once the broker can be reached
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
            await flow.close(CLOSE_SECONDS)

    def _on_active(self) -> None:
        if self._flow and self._flow.active:
            self._decided.set()

    def _on_flow_down(self, _flow: Flow, _error: ClientError) -> None:
        self.suspend()
        self._on_change()

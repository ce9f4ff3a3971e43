"""Receives from a queue, across reconnects."""

import asyncio
import contextlib
import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import c_uint64, c_void_p
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...errors import SetupError
from . import native
from .message import Message, read_message, read_payload
from .native import ClientError, FlowEvent, api, check, message_api, property_array
from .session import Session, with_size

log = logging.getLogger(__name__)

# A broker marks a flow as active when it binds, and says nothing of one that is on standby.
STANDBY_SECONDS = 1.0
# A backlog comes without a break, so one of this length shows that the queue is empty.
BACKLOG_GAP_SECONDS = 0.2
_TAKEN = "MAX_CLIENTS_FOR_QUEUE"
_OUTCOME_FAILED = 1  # the broker delivers the message again
_FORBIDDEN = {"PERMISSION_NOT_ALLOWED", "SUBSCRIPTION_ACL_DENIED"}


@dataclass(frozen=True)
class QueueSpec:
    """A shared queue is durable and non-exclusive. Any other is temporary, and needs no name."""

    name: str | None
    shared: bool = False
    after_temporary: bool = False
    """Raises `QueueTaken` rather than create it while a temporary queue of its name is in use."""


@dataclass(frozen=True)
class ByteLimit:
    """A broker counts only messages, so this stops the flow when their bytes are too many."""

    room: Callable[[], int] = lambda: sys.maxsize  # also called on the client's thread
    in_transit: int = 255  # messages that can still come after the stop


class QueueTaken(SetupError):
    """Another client holds the queue."""


class Consumer:
    def __init__(
        self,
        queue: QueueSpec,
        topics: Sequence[str],
        on_message: Callable[[Message], None],
        window: int,
        byte_limit: ByteLimit,
        on_change: Callable[[], None],
    ) -> None:
        self.ready = False
        self.closed = False
        self._queue, self._topics = queue, tuple(topics)
        self._on_message, self._on_change = on_message, on_change
        self._window, self._byte_limit = window, byte_limit
        self._paused = False
        self._inbox: deque[Message] = deque()  # received, and kept unread until there is room
        self._is_passing_on = False
        self._had_backlog = False  # whether the flow has been held up since the last message
        self._backlog_until = 0.0
        self._flow: _Flow | None = None

    @property
    def may_have_backlog(self) -> bool:
        return self._had_backlog or time.monotonic() < self._backlog_until

    def set_window(self, unacked: int) -> None:
        """Bounds the messages that are delivered and not yet acknowledged. 0 lifts the bound.

        Call it also when the room for bytes has changed.
        """
        if unacked != self._window:
            self._window = unacked
            if self._flow and self._flow.is_open:
                api.solClient_flow_setMaxUnacked(self._flow.handle, unacked or -1)
        self._pass_on()

    def pause(self) -> None:
        """Takes no more messages, and gives back those that have come or are under way."""
        self._paused = True
        self._apply_flow_control()
        self._give_back_unread()

    def resume(self) -> None:
        self._paused, self._had_backlog = self.closed, True
        self._pass_on()

    async def close(self) -> None:
        """Sends the pending acknowledgements. A shared queue takes back all other messages."""
        self.closed = self._paused = True
        self._on_change()
        flow, self._flow = self._flow, None
        if flow:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await flow.close()

    async def attach(self, session: Session) -> None:
        """Makes whatever is missing: the queue, the flow from it, its subscriptions."""
        flow = self._flow
        if flow and (flow.down or flow.session is not session):
            self._flow = None
            self._inbox.clear()  # the broker sends these again
            await flow.close()
        if self.closed:
            return
        flow = self._flow or _Flow(session, self._byte_limit, self._receive, self._on_flow_down)
        self._flow = flow
        if not flow.bound:
            try:
                await session.call(flow.bind, self._queue)
            except (ClientError, SetupError):
                flow.down = True
                raise
        await session.call(flow.subscribe, self._queue, self._topics)

    def start(self) -> None:
        self.ready = bool(self._flow and not self._flow.down)
        self._apply_flow_control()
        if self._queue.shared:
            self._queue = replace(self._queue, after_temporary=False)  # not after an outage
            self._backlog_until = time.monotonic() + BACKLOG_GAP_SECONDS
            asyncio.get_running_loop().call_later(STANDBY_SECONDS, self._warn_if_on_standby)

    def explain(self, error: ClientError) -> SetupError:
        queue = f"the queue {self._queue.name!r}" if self._queue.name else "a temporary queue"
        if error.code == _TAKEN:
            return QueueTaken(f"Another client holds {queue}.")
        return SetupError(
            f"The broker refuses {queue} ({error}). Ask its administrator for the right to "
            "create and consume from it, or name a provisioned one in SAM_QUEUE_NAME."
        )

    def _warn_if_on_standby(self) -> None:
        if self.ready and not self._paused and self._flow and not self._flow.active:
            log.warning(
                "The queue %r is exclusive, and another client is its active consumer. This "
                "replica gets no requests until that one leaves. To share the work, have the "
                "queue made non-exclusive, or set another SAM_QUEUE_NAME.",
                self._queue.name,
            )

    def _apply_flow_control(self) -> None:
        if self._flow and self._flow.is_open:
            api.solClient_flow_setMaxUnacked(self._flow.handle, self._window or -1)
            self._flow.set_stopped(self._paused or self._flow.is_out_of_room)

    def _receive(self, flow: "_Flow", message: Message) -> None:
        if flow is self._flow:
            self._inbox.append(message)
            if self._paused:
                self._give_back_unread()
            self._pass_on()

    def _give_back_unread(self) -> None:
        while self._flow and self._inbox and self._inbox[0].can_give_back:
            self._take_next(self._flow).give_back()

    def _take_next(self, flow: "_Flow") -> Message:
        message = self._inbox.popleft()
        flow.bytes_out += len(message.payload)
        flow.unacked += 1
        return message

    def _pass_on(self) -> None:
        flow = self._flow
        if flow is None or self._paused or self._is_passing_on:
            return
        self._is_passing_on = True  # taking a message changes the room, which leads back here
        try:
            while self._inbox and self._byte_limit.room() > 0:
                message = self._take_next(flow)
                message.may_have_waited = self.may_have_backlog
                if message.may_have_waited:
                    self._backlog_until = time.monotonic() + BACKLOG_GAP_SECONDS
                self._on_message(message)
                self._had_backlog = 0 < self._window <= flow.unacked
        finally:
            self._is_passing_on = False
            self._had_backlog |= flow.is_stopped or 0 < self._window <= flow.unacked
            if self.ready and flow.is_open and flow.is_stopped != flow.is_out_of_room:
                flow.set_stopped(flow.is_out_of_room)

    def _on_flow_down(self, flow: "_Flow", error: ClientError) -> None:
        if flow is self._flow and flow.bound and not flow.down:
            log.warning("Lost the queue %r (%s). Binding again.", self._queue.name, error.code)
            flow.down, self.ready = True, False
            self._on_change()


class _Flow:
    """One binding to a queue, which Solace calls a flow. `bind` and `subscribe` block."""

    def __init__(
        self,
        session: Session,
        byte_limit: ByteLimit,
        on_message: Callable[["_Flow", Message], None],
        on_down: Callable[["_Flow", ClientError], None],
    ) -> None:
        self.session, self.handle = session, c_void_p()
        self.bound = self.active = self.down = self._closed = False
        self.is_stopped = self._gives_back = False
        self.unacked = 0
        self._bytes_in = self.bytes_out = 0  # each has one writer, so they need no lock
        self._byte_limit, self._on_message, self._on_down = byte_limit, on_message, on_down
        self._callbacks = session.callbacks(self._event, self._message)

    @property
    def is_open(self) -> bool:
        return self.bound and not self._closed and self.session.is_open

    @property
    def is_out_of_room(self) -> bool:
        return self._bytes_in - self.bytes_out >= self._byte_limit.room()

    def set_stopped(self, stopped: bool) -> None:
        # The client's thread may stop it meanwhile, and it must never be stopped unknown to us.
        if stopped:
            api.solClient_flow_stop(self.handle)
            self.is_stopped = True
        else:
            self.is_stopped = False
            api.solClient_flow_start(self.handle)

    def bind(self, queue: QueueSpec) -> None:
        if self._closed:
            return
        try:
            self._bind(queue)
        except ClientError as error:
            if queue.shared and error.code == "PERMISSION_NOT_ALLOWED":
                raise SetupError(
                    f"The broker does not let this user consume from the queue {queue.name!r}. "
                    "Another user probably owns it. Log in as the user that created it, or set "
                    "another SAM_QUEUE_NAME. Or have the administrator make this user its owner, "
                    "or give others the permission 'consume' ('modify-topic' to also subscribe)."
                ) from None
            # Binding first needs no right to create a queue that is there already.
            if not queue.shared or error.code != "UNKNOWN_QUEUE_NAME":
                raise
            if queue.after_temporary:
                self._check_temporary_is_free(queue)
            endpoint = _endpoint(queue.name or "") | {
                "ENDPOINT_ACCESSTYPE": "0",  # non-exclusive
                "ENDPOINT_RESPECTS_MSG_TTL": "0",
            }
            flags = native.WAIT_FOR_PROVISION | native.IGNORE_EXISTING
            check(
                api.solClient_session_endpointProvision(
                    property_array(endpoint), self.session.handle, flags, None, None, 0
                )
            )
            self._bind(queue)
        self.bound = True

    def subscribe(self, queue: QueueSpec, topics: Sequence[str]) -> None:
        # Subscribes the queue by name. The client's call for a flow would skip topics that it
        # added before, though a restarted broker has forgotten them.
        destination = native.Destination()
        check(api.solClient_flow_getDestination(self.handle, *with_size(destination)))
        endpoint = property_array(_endpoint(destination.name.decode()))
        for topic in topics:
            try:
                check(
                    api.solClient_session_endpointTopicSubscribe(
                        endpoint,
                        self.session.handle,
                        native.WAIT_FOR_SUBSCRIPTION,
                        topic.encode(),
                        None,
                    )
                )
            except ClientError as error:
                if not queue.shared or error.code not in _FORBIDDEN:
                    raise
                log.warning(
                    "May not subscribe the queue %r to %r (%s). Its administrator has to.",
                    *(queue.name, topic, error.code),
                )

    async def close(self) -> None:
        self._closed = True
        self.session.unregister(self._callbacks)
        if self.session.is_open:
            await self.session.call(self._destroy)

    def _check_temporary_is_free(self, queue: QueueSpec) -> None:
        try:
            self._bind(QueueSpec(queue.name))
        except ClientError as error:
            if error.code == _TAKEN:
                raise
        else:
            self._destroy()

    def _destroy(self) -> None:
        api.solClient_flow_destroy(self.handle)

    def _settle(self, number: c_uint64, is_done: bool) -> None:
        self.unacked -= 1
        if self.is_open and is_done:
            api.solClient_flow_sendAck(self.handle, number)
        elif self.is_open:
            api.solClient_flow_settleMsg(self.handle, number, _OUTCOME_FAILED)

    def _bind(self, queue: QueueSpec) -> None:
        self._gives_back = queue.shared and self.session.can_give_back()
        properties = {
            "FLOW_BIND_ENTITY_ID": "2",  # a queue
            "FLOW_BIND_ENTITY_DURABLE": str(int(queue.shared)),
            "FLOW_ACKMODE": "2",  # by the application, not on receipt
            "FLOW_ACK_TIMER_MS": "50",  # A crash redelivers messages whose ack still waits here.
            "FLOW_ACTIVE_FLOW_IND": str(int(queue.shared)),
            "FLOW_WINDOWSIZE": str(self._byte_limit.in_transit),
            "FLOW_REQUIRED_OUTCOME_FAILED": str(int(self._gives_back)),
            "FLOW_START_STATE": "0",
            "FLOW_MAX_RECONNECT_TRIES": "0",  # The client would rebind without an event.
        } | ({"FLOW_BIND_NAME": queue.name} if queue.name else {})
        check(
            api.solClient_session_createFlow(
                property_array(properties),
                self.session.handle,
                self.handle,
                *with_size(self._callbacks),
            )
        )

    def _event(self, pointer: Any) -> None:
        event = pointer[0].event
        if event in (FlowEvent.ACTIVE, FlowEvent.INACTIVE):
            self.active = event == FlowEvent.ACTIVE
        elif self.bound and event in tuple(FlowEvent):
            self.session.to_loop.put(self._on_down, self, ClientError())

    def _message(self, address: int) -> None:
        source, number = c_void_p(address), c_uint64()
        message = read_message(source, read_payload(source))
        message_api.solClient_msg_getMsgId(source, number)
        message.settle, message.can_give_back = partial(self._settle, number), self._gives_back
        self._bytes_in += len(message.payload)
        if self.is_out_of_room and self.is_open:  # here, since the loop may be busy for long
            self.set_stopped(True)
        self.session.to_loop.put(self._on_message, self, message)


def _endpoint(name: str) -> dict[str, str]:
    return {"ENDPOINT_ID": "2", "ENDPOINT_NAME": name}

"""Binds to a queue, and creates it if it is missing."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import c_uint64, c_void_p
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...errors import SetupError
from . import native
from .message import Message, read_message, read_payload
from .native import ClientError, FlowEvent, api, check, message_api, property_array
from .session import Session, with_size

log = logging.getLogger(__name__)

QUOTA_MB = 1000
_TAKEN, _UNKNOWN = "MAX_CLIENTS_FOR_QUEUE", "UNKNOWN_QUEUE_NAME"
_OUTCOME_FAILED = 1  # the broker delivers the message again
_FORBIDDEN = {"PERMISSION_NOT_ALLOWED", "SUBSCRIPTION_ACL_DENIED"}
_REQUEST_QUEUE = {
    "ENDPOINT_ACCESSTYPE": "0",  # non-exclusive
    "ENDPOINT_QUOTA_MB": str(QUOTA_MB),
    # When full, drop the message. By default the broker would refuse it for every other queue too.
    "ENDPOINT_DISCARD_BEHAVIOR": "2",
    "ENDPOINT_RESPECTS_MSG_TTL": "0",
}
# A lock holds no messages, so any user may bind to it.
_LOCK_QUEUE = {"ENDPOINT_ACCESSTYPE": "1", "ENDPOINT_QUOTA_MB": "1", "ENDPOINT_PERMISSION": "c"}


@dataclass(frozen=True)
class QueueSpec:
    """A shared queue is durable. Any other queue is temporary, and needs no name."""

    name: str | None
    shared: bool = False
    create: bool = True  # whether to create a shared queue that is missing
    is_lock: bool = False  # whether to create it as exclusive
    after_temporary: str | None = None
    """While this temporary queue is in use, the queue is not created and `QueueTaken` is raised."""

    def explain(self, error: ClientError) -> SetupError:
        queue = f"the queue {self.name!r}" if self.name else "a temporary queue"
        if error.code == _TAKEN:
            return QueueTaken(f"Another client holds {queue}.")
        return SetupError(
            f"The broker refuses {queue} ({error}). Ask its administrator for the right to "
            "create and consume from it, or name a provisioned one in SAM_QUEUE_NAME."
        )


@dataclass(frozen=True)
class ByteLimit:
    """A broker counts only messages, so this stops the flow when their bytes are too many."""

    room: Callable[[], int] = lambda: sys.maxsize  # also called on the client's thread
    in_transit: int = 255  # messages that can still come after the stop


class QueueTaken(SetupError):
    """Another client holds the queue."""


class QueueMissing(SetupError):
    """There is no such durable queue, and this client did not or may not create it."""


class Flow:
    """One binding to a queue, which Solace calls a flow. `bind` and `subscribe` block."""

    def __init__(
        self,
        session: Session,
        byte_limit: ByteLimit,
        on_message: Callable[["Flow", Message], None],
        on_down: Callable[["Flow", ClientError], None],
        on_active: Callable[[], None] = lambda: None,
    ) -> None:
        self.session, self.handle = session, c_void_p()
        self.bound = self.active = self.down = self._closed = False
        self.is_stopped = self._gives_back = False
        self.unacked = 0
        self.created_at = 0.0  # of the queue, if this flow created it
        self._on_active, self._heard_at = on_active, time.monotonic()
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
        # Set the flag after a stop and before a start. The client's thread may stop the flow
        # meanwhile, and a stopped flow must never pass for a running flow.
        if stopped:
            api.solClient_flow_stop(self.handle)
            self.is_stopped = True
        else:
            self.is_stopped, self._heard_at = False, time.monotonic()
            api.solClient_flow_start(self.handle)

    def bind(self, queue: QueueSpec) -> None:
        if self._closed:
            return
        began = time.time()
        try:
            self._bind(queue)
            self.created_at = 0 if queue.shared else began
        except ClientError as error:
            if queue.shared and error.code == "PERMISSION_NOT_ALLOWED":
                raise SetupError(
                    f"The broker does not let this user consume from the queue {queue.name!r}. "
                    "Another user probably owns it. Log in as the user that created it, or set "
                    "another SAM_QUEUE_NAME. Or have the administrator make this user its owner, "
                    "or give others the permission 'consume' ('modify-topic' to also subscribe)."
                ) from None
            # Binding first needs no right to create a queue that is there already.
            if not queue.shared or error.code != _UNKNOWN:
                raise
            self._create(queue)
            self._bind(queue)
            self.created_at = began
        self.bound = True

    def subscribe(self, queue: QueueSpec, topics: Sequence[str]) -> None:
        # Subscribes the queue by name. The client's call for a flow would skip topics that it
        # added before, though a restarted broker has forgotten them.
        destination = native.Destination()
        if api.solClient_flow_getDestination(self.handle, *with_size(destination)) != native.OK:
            self.down = True  # on a busy machine, the client can drop a flow that it has just bound
            return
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

    async def close(self, timeout: float | None = None) -> None:
        self._closed = True
        self.session.unregister(self._callbacks)
        if self.session.is_open:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self.session.call(self._destroy)

    def _create(self, queue: QueueSpec) -> None:
        if not queue.create:
            raise QueueMissing(f"The broker has no queue {queue.name!r}.")
        if queue.after_temporary:
            self._check_temporary_is_free(queue.after_temporary)
        endpoint = _endpoint(queue.name or "") | (_LOCK_QUEUE if queue.is_lock else _REQUEST_QUEUE)
        flags = native.WAIT_FOR_PROVISION | native.IGNORE_EXISTING
        try:
            check(
                api.solClient_session_endpointProvision(
                    property_array(endpoint), self.session.handle, flags, None, None, 0
                )
            )
        except ClientError as error:
            if error.is_outage:
                raise
            if error.code != "ENDPOINT_PROPERTY_MISMATCH":  # another client has just created it
                raise QueueMissing(*queue.explain(error).problems) from None

    def _check_temporary_is_free(self, name: str) -> None:
        try:
            self._bind(QueueSpec(name))
        except ClientError as error:
            if error.code == _TAKEN or error.is_outage:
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
            self.session.to_loop.put(self._on_active)
        elif self.bound and event in tuple(FlowEvent):
            self.session.to_loop.put(self._on_down, self, ClientError())

    def _message(self, address: int) -> None:
        source, number = c_void_p(address), c_uint64()
        message = read_message(source, read_payload(source))
        message_api.solClient_msg_getMsgId(source, number)
        message.settle, message.can_give_back = partial(self._settle, number), self._gives_back
        now = time.monotonic()
        message.silence, self._heard_at = now - self._heard_at, now
        self._bytes_in += len(message.payload)
        if self.is_out_of_room and self.is_open:  # on this thread, since the loop may be busy
            self.set_stopped(True)
        self.session.to_loop.put(self._on_message, self, message)


def delete_queue(session: Session, name: str) -> None:
    """Blocks. Raises `QueueMissing`, or `SetupError` if the broker refuses."""
    endpoint, flags = property_array(_endpoint(name)), native.WAIT_FOR_PROVISION
    try:
        check(api.solClient_session_endpointDeprovision(endpoint, session.handle, flags, None))
    except ClientError as error:
        if error.code == _UNKNOWN:
            raise QueueMissing(f"The broker has no queue {name!r}.") from None
        raise SetupError(
            f"The broker did not remove the queue {name!r} ({error}). Log in as the user that "
            "created it, or ask the broker's administrator."
        ) from None


def _endpoint(name: str) -> dict[str, str]:
    return {"ENDPOINT_ID": "2", "ENDPOINT_NAME": name}

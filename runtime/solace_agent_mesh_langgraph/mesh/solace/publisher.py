"""Sends messages in order without ever blocking, and matches the broker's receipts to them."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Mapping
from ctypes import c_void_p
from dataclasses import dataclass
from typing import Any

from . import native
from .message import write_message
from .native import ClientError, api, check, message_api

log = logging.getLogger(__name__)

MAX_WAITING_MESSAGES = 10_000
MAX_WAITING_BYTES = 32_000_000
_PERMANENT = {
    "MESSAGE_TOO_LARGE",
    "INVALID_TOPIC_SYNTAX",
    "TOPIC_TOO_LARGE",
    "TOPIC_MISSING",
    "PARAM_OUT_OF_RANGE",
    "PARAM_NULL_PTR",
}


class PublishError(Exception):
    """A message was refused. If `permanent`, sending it again cannot help.

    `unmatched` means that no queue subscribes to its topic. Only some brokers report that.
    """

    def __init__(self, reason: str, permanent: bool = False, unmatched: bool = False) -> None:
        super().__init__(reason)
        self.permanent, self.unmatched = permanent, unmatched


@dataclass(slots=True)
class OutgoingMessage:
    topic: str
    payload: bytes
    properties: Mapping[str, Any] | None
    receipt: asyncio.Future[None] | None = None
    number: int = 0  # Matches a persistent message to its receipt; 0 on a direct message.


class Publisher:
    """Lives on the event loop. A message is kept until its receipt, so a new session can resend."""

    def __init__(self) -> None:
        self.idle = asyncio.Event()
        self.idle.set()
        self._session: c_void_p | None = None
        self._waiting: deque[OutgoingMessage] = deque()
        self._waiting_bytes = 0
        self._sent: deque[OutgoingMessage] = deque()
        self._numbers = itertools.count(1)
        self._closed = False
        self._next_warning_at = 0.0

    def send(self, message: OutgoingMessage) -> None:
        if self._closed:
            return self._refuse(message, PublishError("the connection is closed", permanent=True))
        full = len(self._waiting) >= MAX_WAITING_MESSAGES or self._waiting_bytes > MAX_WAITING_BYTES
        if full and not message.receipt:
            return self._refuse(message, PublishError("too many messages wait for the broker"))
        message.number = next(self._numbers)
        self._waiting.append(message)
        self._waiting_bytes += len(message.payload)
        self.idle.clear()
        if len(self._waiting) == 1:
            self._flush()
        return None

    def send_direct(self, message: OutgoingMessage) -> None:
        try:
            if self._session:
                _transmit(self._session, message)
        except PublishError as error:
            self._refuse(message, error)

    def resume(self, session: c_void_p) -> None:
        self._session = session
        self._flush()

    def suspend(self) -> None:
        self._session = None

    def requeue_unconfirmed(self) -> None:
        """Queues again what a lost session sent without getting a receipt."""
        self.suspend()
        self._waiting_bytes += sum(len(message.payload) for message in self._sent)
        self._waiting.extendleft(reversed(self._sent))
        self._sent.clear()

    def settle(self, number: int, refusal: ClientError | None) -> None:
        """A receipt or a refusal also confirms every message before its own."""
        while self._sent and self._sent[0].number <= number:
            message = self._sent.popleft()
            if refusal and message.number == number:
                self._refuse(message, _explain(refusal))
            elif message.receipt and not message.receipt.done():
                message.receipt.set_result(None)
        self._flush()

    def close(self) -> None:
        self.requeue_unconfirmed()
        self._closed = True
        if self._waiting:
            log.warning("The broker did not confirm %d message(s) in time", len(self._waiting))
        for message in self._waiting:
            if message.receipt:
                self.send(message)  # Fails its receipt, since the publisher is closed.
        self._waiting.clear()
        self.idle.set()

    def _flush(self) -> None:
        while self._waiting and self._session:
            message = self._waiting[0]
            try:
                if not (message.receipt and message.receipt.cancelled()):
                    if not _transmit(self._session, message):
                        return  # Until the client says that it can send again.
                    self._sent.append(message)
            except PublishError as error:
                self._refuse(message, error)
            self._waiting_bytes -= len(self._waiting.popleft().payload)
        if not self._waiting and not self._sent:
            self.idle.set()

    def _refuse(self, message: OutgoingMessage, error: PublishError) -> None:
        if message.receipt:
            if not message.receipt.done():
                message.receipt.set_exception(error)
        elif time.monotonic() >= self._next_warning_at:
            self._next_warning_at = time.monotonic() + 10
            log.warning("Dropped a message to %r, and maybe others: %s", message.topic[:250], error)


def _transmit(session: c_void_p, message: OutgoingMessage) -> bool:
    """False if the client cannot take the message now."""
    handle = c_void_p()
    try:
        check(message_api.solClient_msg_alloc(handle))
        write_message(handle, message.topic, message.payload, message.properties)
        if message.number:
            message_api.solClient_msg_setDeliveryMode(handle, native.PERSISTENT)
            message_api.solClient_msg_setCorrelationTagPtr(handle, message.number, 0)
        if message.receipt:
            # A broker may otherwise hold the receipt back for a second, to batch it.
            message_api.solClient_msg_setAckImmediately(handle, True)
        result = api.solClient_session_sendMsg(session, handle)
        if result in (native.WOULD_BLOCK, native.NOT_READY):
            return False
        check(result)
    except ClientError as error:
        if error.code in ("SESSION_NOT_ESTABLISHED", "COMMUNICATION_ERROR"):
            return False  # An event will report the outage.
        raise _explain(error) from None
    except ValueError as error:
        raise PublishError(str(error), permanent=True) from None
    finally:
        message_api.solClient_msg_free(handle)
    return True


def _explain(error: ClientError) -> PublishError:
    return PublishError(
        str(error),
        permanent=error.code in _PERMANENT,
        unmatched=error.code == "NO_SUBSCRIPTION_MATCH",
    )

"""Messages and their property maps, to and from the client's memory."""

import ctypes
import logging
from collections.abc import Callable, Mapping
from ctypes import c_char_p, c_int64, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass, field
from typing import Any

from .native import END_OF_STREAM, NUMBERS, OK, ClientError, Destination, Field, check, message_api

log = logging.getLogger(__name__)

MAX_DEPTH = 32
DESTINATION_SIZE = c_size_t(ctypes.sizeof(Destination))
_FIELD_SIZE = c_size_t(ctypes.sizeof(Field))
_FIRST_MAP_BYTES = c_uint32(1024)  # The client grows a map as needed.

CHAR, STRING, BYTES, FLOAT, DOUBLE, MAP, STREAM, NULL, DESTINATION = range(9, 18)
_MEMBERS = dict(enumerate(NUMBERS)) | {FLOAT: "float", DOUBLE: "double"}


@dataclass(slots=True, eq=False)
class Message:
    topic: str
    payload: bytes = field(repr=False)
    properties: dict[str, Any] = field(default_factory=dict, repr=False)
    redelivered: bool = False
    may_have_waited: bool = False
    """Whether it may have stood on the queue, for want of a consumer with room."""
    silence: float = 0
    """For how many seconds before it the queue sent nothing."""
    queued_after: float = 0
    """A time, by our clock, at which it was not yet on the queue."""
    sent_at: float | None = None
    """Seconds since the epoch by the sender's clock, if the sender stamped the message."""
    can_give_back: bool = False
    settle: Callable[[bool], object] | None = field(default=None, repr=False)

    def ack(self) -> None:
        """Does nothing the second time, on a direct message, or once the consumer has closed."""
        self._settle(True)

    def give_back(self) -> None:
        """Has the queue deliver it again. If it cannot, that happens once the consumer closes."""
        if self.can_give_back:
            self._settle(False)

    def _settle(self, is_done: bool) -> None:
        settle, self.settle = self.settle, None
        if settle:
            settle(is_done)


def read_payload(source: c_void_p) -> bytes:
    text, start, size = c_char_p(), c_void_p(), c_uint32()
    if message_api.solClient_msg_getBinaryAttachmentPtr(source, start, size) != OK:
        # A JMS client puts its text in the XML part.
        message_api.solClient_msg_getXmlPtr(source, start, size)
    elif message_api.solClient_msg_getBinaryAttachmentString(source, text) == OK:
        return text.value or b""
    return ctypes.string_at(start, size.value)


def read_message(source: c_void_p, payload: bytes) -> Message:
    destination, stamp, container = Destination(), c_int64(), c_void_p()
    message_api.solClient_msg_getDestination(source, destination, DESTINATION_SIZE)
    message = Message(_text(destination.name), payload)
    message.redelivered = message_api.solClient_msg_isRedelivered(source)
    if message_api.solClient_msg_getSenderTimestamp(source, stamp) == OK:
        message.sent_at = stamp.value / 1000
    if message_api.solClient_msg_getUserPropertyMap(source, container) == OK:
        try:
            # One by one, so that a request with a bad property may still say where to reply.
            _read_into(message.properties, container, MAX_DEPTH)
        except ClientError as error:
            log.warning(
                "Some properties of a message on %r are unreadable: %s", message.topic, error.code
            )
    return message


def _read_into(target: Any, container: c_void_p, depth: int) -> Any:
    """Fills a dict from a map or a list from a stream. What lies deeper than `depth` is None."""
    item, name = Field(), c_char_p()
    arguments = container, item, _FIELD_SIZE, name
    union, is_map = item.value, isinstance(target, dict)
    value: Any
    try:
        while (result := message_api.solClient_container_getNextField(*arguments)) != END_OF_STREAM:
            check(result)
            kind = item.type
            if kind == STRING:
                value = _text(union.string)
            elif kind in _MEMBERS:
                value = getattr(union, _MEMBERS[kind])
            elif kind in (MAP, STREAM) and depth:
                value = _read_into({} if kind == MAP else [], c_void_p(union.pointer), depth - 1)
            elif kind == BYTES:
                value = ctypes.string_at(union.pointer, item.length)
            elif kind == CHAR:
                value = chr(union.uint16)
            elif kind == DESTINATION:
                value = _text(union.destination.name)
            else:
                value = None
            if not is_map:
                target.append(value)
            elif name.value:  # The client could not send an empty name back.
                target[_text(name.value)] = value
    finally:
        message_api.solClient_container_closeMapStream(container)
    return target


def _text(data: bytes | None) -> str:
    return data.decode(errors="replace") if data else ""


def write_message(
    target: c_void_p, topic: str, payload: bytes, properties: Mapping[str, Any] | None
) -> None:
    """Raises `ValueError` or `ClientError` for what a message cannot hold."""
    destination = Destination(0, _c_string(topic))
    check(message_api.solClient_msg_setDestination(target, destination, DESTINATION_SIZE))
    if payload:
        check(message_api.solClient_msg_setBinaryAttachment(target, payload, len(payload)))
    if properties:
        container = c_void_p()
        check(message_api.solClient_msg_createUserPropertyMap(target, container, _FIRST_MAP_BYTES))
        _write_all(container, properties, MAX_DEPTH)


def _write_all(container: c_void_p, values: Any, depth: int) -> None:
    if depth < 0:
        raise ValueError(f"properties are nested more than {MAX_DEPTH} deep")
    if isinstance(values, (list, tuple)):
        for value in values:
            _write(container, None, value, depth)
    else:
        for name, value in values.items():
            _write(container, _c_string(str(name)), value, depth)
    check(message_api.solClient_container_closeMapStream(container))


def _write(container: c_void_p, name: bytes | None, value: Any, depth: int) -> None:
    if isinstance(value, str):
        check(message_api.solClient_container_addString(container, _c_string(value), name))
    elif value is None:
        check(message_api.solClient_container_addNull(container, name))
    elif isinstance(value, bool):
        check(message_api.solClient_container_addBoolean(container, value, name))
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        check(message_api.solClient_container_addInt64(container, value, name))
    elif isinstance(value, int) and 0 < value < 2**64:
        check(message_api.solClient_container_addUint64(container, value, name))
    elif isinstance(value, float):
        check(message_api.solClient_container_addDouble(container, value, name))
    elif isinstance(value, (dict, Mapping)):
        check(message_api.solClient_container_openSubMap(container, inner := c_void_p(), name))
        _write_all(inner, value, depth - 1)
    elif isinstance(value, (list, tuple)):
        check(message_api.solClient_container_openSubStream(container, inner := c_void_p(), name))
        _write_all(inner, value, depth - 1)
    elif isinstance(value, (bytes, bytearray)):
        check(
            message_api.solClient_container_addByteArray(container, bytes(value), len(value), name)
        )
    else:
        raise ValueError(f"a property cannot hold this {type(value).__name__}")


def _c_string(text: str) -> bytes:
    if "\0" in text:  # The client would silently cut the text there.
        raise ValueError("a topic or property cannot hold a NUL character")
    return text.encode()

"""Solace's C API, from the library that `solace-pubsubplus` ships.

The package's Python layer is left out. It cannot bound unacknowledged messages, hides a lost
queue, reconfigures logging on import, and costs several times the CPU per message.
"""

import asyncio
import ctypes
import enum
import os
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from ...errors import SetupError

T = TypeVar("T")

OK, WOULD_BLOCK, IN_PROGRESS, NOT_READY, END_OF_STREAM = range(5)
PERSISTENT = 0x10
WAIT_FOR_SUBSCRIPTION = 2
WAIT_FOR_PROVISION, IGNORE_EXISTING = 1, 2
DISPATCH_TO_CALLBACK = 1


class SessionEvent(enum.IntEnum):
    UP_NOTICE = 0
    DOWN_ERROR = 1
    CONNECT_FAILED_ERROR = 2
    REJECTED_MSG_ERROR = 3
    SUBSCRIPTION_ERROR = 4
    ACKNOWLEDGEMENT = 6
    ASSURED_DELIVERY_DOWN = 8
    CAN_SEND = 11
    RECONNECTING_NOTICE = 12
    RECONNECTED_NOTICE = 13


class FlowEvent(enum.IntEnum):
    DOWN_ERROR = 1
    BIND_FAILED_ERROR = 2
    ACTIVE = 5
    INACTIVE = 6
    RECONNECTING = 7


class Destination(Structure):
    _fields_ = (("type", c_int), ("name", c_char_p))


# In the order of the client's type codes.
NUMBERS: dict[str, Any] = {
    "bool": ctypes.c_bool,
    "uint8": ctypes.c_uint8,
    "int8": ctypes.c_int8,
    "uint16": ctypes.c_uint16,
    "int16": ctypes.c_int16,
    "uint32": c_uint32,
    "int32": ctypes.c_int32,
    "uint64": c_uint64,
    "int64": c_int64,
}


class _Value(ctypes.Union):
    _fields_ = (
        *NUMBERS.items(),
        ("float", ctypes.c_float),
        ("double", c_double),
        ("string", c_char_p),
        ("pointer", c_void_p),
        ("destination", Destination),
    )


class Field(Structure):
    """One value of a map or a stream."""

    _fields_ = (("type", c_int), ("length", c_uint32), ("value", _Value))


class EventInfo(Structure):
    """A session's event. A flow's has the same fields, but no `correlation`."""

    _fields_ = (("event", c_int), ("status", c_int), ("text", c_char_p), ("correlation", c_void_p))


class ErrorInfo(Structure):
    _fields_ = (("subcode", c_int), ("status", c_int), ("text", ctypes.c_char * 256))


OnEvent = ctypes.CFUNCTYPE(None, c_void_p, POINTER(EventInfo), c_void_p)
OnMessage = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)


class Callbacks(Structure):
    """The callbacks of a session or a flow, which the client lays out alike."""

    _fields_ = (
        ("deprecated", c_void_p * 2),
        ("on_event", OnEvent),
        ("event_user", c_void_p),
        ("on_message", OnMessage),
        ("message_user", c_void_p),
    )


ContextHooks = c_void_p * 3  # for a context without a thread of its own; ours stay empty


class Dispatch(Structure):
    _fields_ = (("type", c_int), ("on_message", OnMessage), ("user", c_void_p), ("rfu", c_void_p))


class ClientError(Exception):
    """The calling thread's last error, such as `LOGIN_FAILURE` with the broker's own words."""

    def __init__(self) -> None:
        info = message_api.solClient_getLastErrorInfo().contents
        code: str = message_api.solClient_subCodeToString(info.subcode).decode()
        self.code = code.removeprefix("SOLCLIENT_SUBCODE_")
        text = " ".join(info.text.decode(errors="replace").split())
        # The client's text can quote a refused password or token, and a proxy's login.
        text = re.sub(r"(SESSION_\w*(?:PASSWORD|TOKEN)').*", r"\1 is too long or malformed", text)
        self.text: str = without_logins(text)
        super().__init__(f"{self.code}: {self.text}")

    @property
    def is_outage(self) -> bool:
        return self.code in ("SESSION_NOT_ESTABLISHED", "COMMUNICATION_ERROR", "TIMEOUT")


def without_logins(text: str) -> str:
    return re.sub(r"(?<=//)[^/\s]*@", "", text)


def check(result: int) -> None:
    if result not in (OK, IN_PROGRESS):
        raise ClientError


def property_array(properties: Mapping[str, str]) -> Any:
    """Names and values in turn, ended by a null pointer."""
    items = [os.fsencode(text) for pair in properties.items() for text in pair]
    return (c_char_p * (len(items) + 1))(*items)


def start_thread(function: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, name="solace-call", daemon=True).start()
    return future


async def in_thread(function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a call stuck on a frozen broker does not delay the exit."""
    return await asyncio.wrap_future(start_thread(function))


def _library() -> str:
    spec = find_spec("solace")
    for folder in (spec and spec.submodule_search_locations) or ():
        for path in Path(folder).glob("messaging/lib/*/libsolclient.*"):
            if path.suffix in (".so", ".dylib", ".dll"):
                return str(path)
    raise SetupError("The Solace client is missing. Run: pip install solace-pubsubplus")


def _declare(library: ctypes.CDLL, signatures: Mapping[str, tuple[Any, ...]]) -> SimpleNamespace:
    """The library's functions that have a signature, given as (result, *arguments).

    For a `POINTER(T)`, pass the `T` itself: ctypes takes that faster than a `byref`.
    """
    functions = SimpleNamespace()
    for name, (result, *arguments) in signatures.items():
        function = library[f"solClient_{name}"]
        function.restype, function.argtypes = result, arguments
        setattr(functions, function.__name__, function)
    return functions


_Handle = c_void_p  # of a context, a session, a flow, a message or a container
_HandleRef = POINTER(_Handle)
_Properties = POINTER(c_char_p)  # see `property_array`
_Tag = c_void_p  # comes back in the event that answers a call

# These calls release the GIL, because they wait or take locks that the client's thread holds
# while it calls back into Python.
api = _declare(
    ctypes.CDLL(_library()),
    {
        "initialize": (c_int, c_int, _Properties),
        "context_create": (c_int, _Properties, _HandleRef, POINTER(ContextHooks), c_size_t),
        "context_destroy": (c_int, _HandleRef),
        "session_create": (c_int, _Properties, _Handle, _HandleRef, POINTER(Callbacks), c_size_t),
        "session_connect": (c_int, _Handle),
        "session_disconnect": (c_int, _Handle),
        "session_destroy": (c_int, _HandleRef),
        "session_isCapable": (c_bool, _Handle, c_char_p),
        "session_modifyProperties": (c_int, _Handle, _Properties),
        "session_sendMsg": (c_int, _Handle, _Handle),
        "session_topicSubscribeWithDispatch": (
            (c_int, _Handle, c_uint32, c_char_p, POINTER(Dispatch), _Tag)
        ),
        "session_topicUnsubscribeWithDispatch": (
            (c_int, _Handle, c_uint32, c_char_p, POINTER(Dispatch), _Tag)
        ),
        "session_endpointProvision": (
            (c_int, _Properties, _Handle, c_uint32, _Tag, c_char_p, c_size_t)
        ),
        "session_endpointDeprovision": (c_int, _Properties, _Handle, c_uint32, _Tag),
        "session_endpointTopicSubscribe": (c_int, _Properties, _Handle, c_uint32, c_char_p, _Tag),
        "session_createFlow": (
            (c_int, _Properties, _Handle, _HandleRef, POINTER(Callbacks), c_size_t)
        ),
        "flow_destroy": (c_int, _HandleRef),
        "flow_getDestination": (c_int, _Handle, POINTER(Destination), c_size_t),
        "flow_sendAck": (c_int, _Handle, c_uint64),
        "flow_settleMsg": (c_int, _Handle, c_uint64, c_int),
        "flow_setMaxUnacked": (c_int, _Handle, c_int32),
        "flow_start": (c_int, _Handle),
        "flow_stop": (c_int, _Handle),
    },
)

# These calls keep the GIL, which is much cheaper. They only touch memory that the caller owns.
message_api = _declare(
    ctypes.PyDLL(_library()),
    {
        "getLastErrorInfo": (POINTER(ErrorInfo),),
        "subCodeToString": (c_char_p, c_int),
        "msg_alloc": (c_int, _HandleRef),
        "msg_free": (c_int, _HandleRef),
        "msg_getBinaryAttachmentPtr": (c_int, _Handle, POINTER(c_void_p), POINTER(c_uint32)),
        "msg_getBinaryAttachmentString": (c_int, _Handle, POINTER(c_char_p)),
        "msg_getXmlPtr": (c_int, _Handle, POINTER(c_void_p), POINTER(c_uint32)),
        "msg_getDestination": (c_int, _Handle, POINTER(Destination), c_size_t),
        "msg_getMsgId": (c_int, _Handle, POINTER(c_uint64)),
        "msg_getSenderTimestamp": (c_int, _Handle, POINTER(c_int64)),
        "msg_getUserPropertyMap": (c_int, _Handle, _HandleRef),
        "msg_isRedelivered": (c_bool, _Handle),
        "msg_createUserPropertyMap": (c_int, _Handle, _HandleRef, c_uint32),
        "msg_setAckImmediately": (c_int, _Handle, c_bool),
        "msg_setBinaryAttachment": (c_int, _Handle, c_char_p, c_uint32),
        "msg_setCorrelationTagPtr": (c_int, _Handle, _Tag, c_uint32),
        "msg_setDeliveryMode": (c_int, _Handle, c_uint32),
        "msg_setDestination": (c_int, _Handle, POINTER(Destination), c_size_t),
        "container_getNextField": (c_int, _Handle, POINTER(Field), c_size_t, POINTER(c_char_p)),
        "container_addBoolean": (c_int, _Handle, c_bool, c_char_p),
        "container_addByteArray": (c_int, _Handle, c_char_p, c_uint32, c_char_p),
        "container_addDouble": (c_int, _Handle, c_double, c_char_p),
        "container_addInt64": (c_int, _Handle, c_int64, c_char_p),
        "container_addNull": (c_int, _Handle, c_char_p),
        "container_addString": (c_int, _Handle, c_char_p, c_char_p),
        "container_addUint64": (c_int, _Handle, c_uint64, c_char_p),
        "container_openSubMap": (c_int, _Handle, _HandleRef, c_char_p),
        "container_openSubStream": (c_int, _Handle, _HandleRef, c_char_p),
        "container_closeMapStream": (c_int, _HandleRef),
    },
)

# The libraries for TLS and Kerberos can be chosen by the variables that the Python layer reads.
_libraries = {
    f"GLOBAL_{name}": path
    for name in ("SSL_LIB", "CRYPTO_LIB", "GSS_KRB_LIB")
    if (path := os.environ.get(f"SOLCLIENT_GLOBAL_PROP_{name}") or os.environ.get(f"GLOBAL_{name}"))
}
# Log level 0: the client would write to stderr what its errors and events tell us anyway.
check(api.solClient_initialize(0, property_array(_libraries)))

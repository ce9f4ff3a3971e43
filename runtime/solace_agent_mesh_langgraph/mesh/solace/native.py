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
from ctypes import POINTER, Structure, c_char_p, c_int, c_void_p
from importlib.util import find_spec
from pathlib import Path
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
    RECONNECTING = 7


class Destination(Structure):
    _fields_ = (("type", c_int), ("name", c_char_p))


class EventInfo(Structure):
    """A flow's event ends before `correlation`."""

    _fields_ = (("event", c_int), ("status", c_int), ("text", c_char_p), ("correlation", c_void_p))


class ErrorInfo(Structure):
    _fields_ = (("subcode", c_int), ("status", c_int), ("text", ctypes.c_char * 256))


OnEvent = ctypes.CFUNCTYPE(None, c_void_p, POINTER(EventInfo), c_void_p)
OnMessage = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)


class Callbacks(Structure):
    """The same for a session and a flow."""

    _fields_ = (
        ("deprecated", c_void_p * 2),
        ("on_event", OnEvent),
        ("event_user", c_void_p),
        ("on_message", OnMessage),
        ("message_user", c_void_p),
    )


class Dispatch(Structure):
    _fields_ = (("type", c_int), ("on_message", OnMessage), ("user", c_void_p), ("rfu", c_void_p))


class ClientError(Exception):
    """The calling thread's last error, such as `LOGIN_FAILURE` with the broker's own words."""

    def __init__(self) -> None:
        info = quick.solClient_getLastErrorInfo().contents
        code: str = quick.solClient_subCodeToString(info.subcode).decode()
        self.code = code.removeprefix("SOLCLIENT_SUBCODE_")
        text = " ".join(info.text.decode(errors="replace").split())
        # The client quotes a value that it refuses, and the login of a proxy.
        text = re.sub(r"(SESSION_\w*(?:PASSWORD|TOKEN)').*", r"\1 is too long or malformed", text)
        self.text: str = without_logins(text)
        super().__init__(f"{self.code}: {self.text}")


def without_logins(text: str) -> str:
    return re.sub(r"(?<=//)[^/\s]*@", "", text)


def check(result: int) -> None:
    if result not in (OK, IN_PROGRESS):
        raise ClientError


def strings(properties: Mapping[str, str]) -> Any:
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


# Calls through `api` release the GIL, as all must that wait or take the client's locks.
# Calls through `quick` keep it, which is much cheaper. They only touch a message's memory.
api = ctypes.CDLL(_library())
quick = ctypes.PyDLL(api._name)
api.solClient_session_isCapable.restype = ctypes.c_bool
quick.solClient_getLastErrorInfo.restype = POINTER(ErrorInfo)
quick.solClient_subCodeToString.restype = c_char_p
quick.solClient_msg_isRedelivered.restype = ctypes.c_bool

# Log level 0: the client would write to stderr what its errors and events tell us anyway.
_kerberos = os.environ.get("SOLCLIENT_GLOBAL_PROP_GSS_KRB_LIB")
check(api.solClient_initialize(0, strings({"GLOBAL_GSS_KRB_LIB": _kerberos} if _kerberos else {})))

"""One native session, and the way from its thread to the event loop."""

import asyncio
import atexit
import contextlib
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from ctypes import c_void_p, pythonapi, sizeof
from typing import Any

from . import native
from .native import ClientError, SessionEvent, api, check, in_thread, property_array, start_thread

log = logging.getLogger(__name__)

# A callback gets an integer key, not a pointer to a Python object. A callback that comes after
# its session or flow has closed then finds no handler, instead of freed memory.
_handlers: dict[int, Callable[[Any], None]] = {}
_keys = itertools.count(1)
_sessions: set["Session"] = set()
_this_thread = threading.local()


def _call_handler(_source: int, argument: Any, key: int) -> int:
    if not hasattr(_this_thread, "is_known"):
        # Keep Python's state for this thread for good. Otherwise each callback would make a new
        # state, and map and unmap a stack for it.
        pythonapi.PyGILState_Ensure()
        _this_thread.is_known = True
    try:
        if handler := _handlers.get(key):
            handler(argument)
    except Exception:
        log.exception("A message from the broker could not be read")
    return native.OK


_on_event, _on_message = native.OnEvent(_call_handler), native.OnMessage(_call_handler)


class CallbackQueue:
    """Passes calls from the client's thread to the loop, in order, with one wake-up per batch."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._scheduled = False

    def put(self, function: Callable[..., None], *arguments: Any) -> None:
        self._calls.append((function, arguments))
        if not self._scheduled:
            self._scheduled = True
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._run)

    def _run(self) -> None:
        self._scheduled = False
        for _ in range(len(self._calls)):
            function, arguments = self._calls.popleft()
            try:
                function(*arguments)
            except Exception:
                log.exception("A message from the broker could not be handled")


class Session:
    """Reconnects by itself until it reports `DOWN_ERROR`.

    Nothing may use a handle while it is being destroyed. So whatever blocks goes through `call`,
    and the loop makes calls that do not block only while `is_open`.
    """

    def __init__(
        self, on_event: Callable[["Session", int, int | None, ClientError | None], None]
    ) -> None:
        self.handle, self._context = c_void_p(), c_void_p()
        self.to_loop = CallbackQueue()
        self._on_event = on_event
        self._keys: set[int] = set()
        self._lock = threading.Lock()
        self.is_open = True
        _sessions.add(self)

    async def call(self, function: Callable[..., None], *arguments: Any) -> None:
        def locked() -> None:
            with self._lock:
                function(*arguments)

        await in_thread(locked)

    def connect(self, properties: Mapping[str, str]) -> None:
        """The outcome arrives as an event."""
        if not self.is_open:
            return
        own_thread, no_hooks = property_array({"CONTEXT_CREATE_THREAD": "1"}), native.ContextHooks()
        check(api.solClient_context_create(own_thread, self._context, *with_size(no_hooks)))
        callbacks = self.callbacks(self._event, lambda _message: None)
        check(
            api.solClient_session_create(
                property_array(properties), self._context, self.handle, *with_size(callbacks)
            )
        )
        check(api.solClient_session_connect(self.handle))

    def can_persist(self) -> bool:
        return self._is_capable(b"SESSION_CAPABILITY_PUB_GUARANTEED")

    def can_give_back(self) -> bool:
        """Whether the broker takes negative acknowledgements, which old brokers do not."""
        return self._is_capable(b"SESSION_CAPABILITY_AD_APP_ACK_FAILED")

    def modify(self, properties: Mapping[str, str]) -> None:
        check(api.solClient_session_modifyProperties(self.handle, property_array(properties)))

    def dispatch(self, on_message: Callable[[int], None]) -> native.Dispatch:
        return native.Dispatch(native.DISPATCH_TO_CALLBACK, _on_message, self._register(on_message))

    def subscribe(self, topic: str, dispatch: native.Dispatch) -> None:
        check(
            api.solClient_session_topicSubscribeWithDispatch(
                self.handle, native.WAIT_FOR_SUBSCRIPTION, topic.encode(), dispatch, None
            )
        )

    def unsubscribe(self, topics: Sequence[str], dispatch: native.Dispatch) -> None:
        self._forget(dispatch.user)
        for topic in topics:
            check(
                api.solClient_session_topicUnsubscribeWithDispatch(
                    self.handle, native.WAIT_FOR_SUBSCRIPTION, topic.encode(), dispatch, None
                )
            )

    def callbacks(
        self, on_event: Callable[[Any], None], on_message: Callable[[int], None]
    ) -> native.Callbacks:
        return native.Callbacks(
            on_event=_on_event,
            event_user=self._register(on_event),
            on_message=_on_message,
            message_user=self._register(on_message),
        )

    def unregister(self, callbacks: native.Callbacks) -> None:
        self._forget(callbacks.event_user, callbacks.message_user)

    def close(self) -> Future[None]:
        """Callbacks end at once. Sending the last acknowledgements may take longer."""
        self.is_open = False
        _sessions.discard(self)
        self._forget(*self._keys)
        return start_thread(self._destroy)

    def _destroy(self) -> None:
        api.solClient_session_disconnect(self.handle)  # Also wakes a call that holds the lock.
        with self._lock:
            api.solClient_session_destroy(self.handle)
            api.solClient_context_destroy(self._context)

    def _is_capable(self, capability: bytes) -> bool:
        return bool(api.solClient_session_isCapable(self.handle, capability))

    def _register(self, handler: Callable[[Any], None]) -> int:
        _handlers[key := next(_keys)] = handler
        self._keys.add(key)
        return key

    def _forget(self, *keys: int) -> None:
        for key in keys:
            self._keys.discard(key)
            _handlers.pop(key, None)

    def _event(self, pointer: Any) -> None:
        info = pointer[0]
        error = None if info.event == SessionEvent.ACKNOWLEDGEMENT else ClientError()
        self.to_loop.put(self._on_event, self, info.event, info.correlation, error)


def with_size(structure: Any) -> tuple[Any, int]:
    return structure, sizeof(structure)


@atexit.register
def _close_sessions() -> None:
    """A callback into an interpreter that has shut down would crash the process."""
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread this late.
        wait([session.close() for session in list(_sessions)], timeout=1)

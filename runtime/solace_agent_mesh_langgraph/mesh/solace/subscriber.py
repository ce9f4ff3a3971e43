"""Receives from direct subscriptions."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import c_void_p
from functools import partial

from ...errors import SetupError
from .message import Message, read_message, read_payload
from .native import ClientError
from .session import Session

log = logging.getLogger(__name__)

MAX_DIRECT_BYTES = 32_000_000
_MESSAGE_OVERHEAD = 2000


class Subscriber:
    """Direct messages. The broker cannot be made to wait, so they are dropped if the loop lags."""

    closed = False

    def __init__(
        self,
        topics: Sequence[str],
        on_message: Callable[[Message], None],
        only: Callable[[bytes], bool] | None,
    ) -> None:
        self.ready = False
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

    def start(self) -> None:
        self.ready = True

    def suspend(self) -> None:
        self.ready = False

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

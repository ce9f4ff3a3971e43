"""A connection to the broker that reconnects, and then restores its queues and subscriptions."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NoReturn

from ...concurrency import keep_trying
from ...errors import SetupError, Unreachable, without_numbers
from .flow import ByteLimit, QueueSpec, delete_queue
from .login import ACCESS_TOKEN, Login, keep_fresh, token_source
from .message import Message
from .native import ClientError, SessionEvent, in_thread
from .publisher import OutgoingMessage, Publisher
from .receivers import Consumer, QueueLock, Receiver, Subscriber
from .session import Session

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
# Longer than a broker keeps the temporary queue of a client that has vanished.
GIVE_UP_SECONDS = 90.0

Properties = Mapping[str, Any] | None


class Connection:
    """Use it from one event loop. Callbacks run on that loop, except the filter of `subscribe`."""

    def __init__(self, properties: Mapping[str, Any]) -> None:
        self._login = Login(properties)
        self._tokens = token_source(properties)
        self._publisher = Publisher()
        self._receivers: list[Receiver] = []
        self._session: Session | None = None
        self._logged_in: asyncio.Future[ClientError | None] | None = None
        self._offline = asyncio.Event()
        self._offline.set()
        self._changed = asyncio.Event()
        self._outages = 0  # Compared across an await, it shows that the line dropped meanwhile.
        self._session_is_dead = self._is_closed = False
        self._tasks: list[asyncio.Task[None]] = []
        self._failure: Exception | None = None
        self._has_failed = asyncio.Event()

    @property
    def connected(self) -> bool:
        return self._online and all(each.ready or each.closed for each in self._receivers)

    @property
    def _online(self) -> bool:
        return not self._offline.is_set()

    async def open(
        self, wait: float = 0, if_away: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Waits `wait` seconds for a broker that is away, and calls `if_away` at each miss."""

        async def connect() -> None:
            try:
                await self._connect()
            except Unreachable:
                if if_away and wait > 0:
                    await if_away()
                raise

        try:
            await keep_trying(connect, wait)
        except BaseException:
            await self.close(0)
            raise
        self._tasks.append(asyncio.create_task(self._supervise()))
        self._tasks.append(asyncio.create_task(self._follow_rotations()))
        if self._tokens:
            renewal = keep_fresh(self._tokens, self._use_token, self._offline)
            self._tasks.append(asyncio.create_task(renewal))

    async def close(self, timeout: float = 5) -> None:
        """Waits up to `timeout` for outstanding receipts, and a second more to disconnect."""
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._publisher.idle.wait()
        finally:
            self._is_closed = True
            while self._tasks:
                self._tasks.pop().cancel()
            self._publisher.close()
            await self._disconnect()
            self._login.close()

    async def failed(self) -> NoReturn:
        """Raises once the broker has refused a queue or a subscription for good."""
        await self._has_failed.wait()
        assert self._failure
        raise self._failure

    def publish(self, topic: str, payload: bytes, properties: Properties = None) -> None:
        """Sends a persistent message, in order with those of `deliver`. A refusal is logged."""
        self._publisher.send(OutgoingMessage(topic, payload, properties))

    def broadcast(self, topic: str, payload: bytes, properties: Properties = None) -> None:
        """Sends a direct message, or drops it if it cannot go out at once."""
        self._publisher.send_direct(OutgoingMessage(topic, payload, properties))

    async def deliver(self, topic: str, payload: bytes, properties: Properties = None) -> None:
        """Returns on the broker's receipt, however long an outage lasts. Raises `PublishError`."""
        receipt: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._publisher.send(OutgoingMessage(topic, payload, properties, receipt))
        await receipt

    async def consume(
        self,
        queue: QueueSpec,
        topics: Sequence[str],
        on_message: Callable[[Message], None],
        window: int = 0,
        byte_limit: ByteLimit | None = None,
    ) -> Consumer:
        """The first message comes after this returns. Raises `SetupError`, or its `QueueTaken`."""
        limits = window, byte_limit or ByteLimit()
        consumer = Consumer(queue, topics, on_message, *limits, self._changed.set)
        await self._add(consumer)
        return consumer

    async def subscribe(
        self,
        topics: Sequence[str],
        on_message: Callable[[Message], None],
        only: Callable[[bytes], bool] | None = None,
    ) -> Subscriber:
        """Receives direct messages.

        `only` filters them by payload. It runs on the client's thread, and must be quick.
        """
        await self._add(subscriber := Subscriber(topics, on_message, only))
        return subscriber

    async def lock(self, queue: QueueSpec, on_lost: Callable[[], None]) -> QueueLock:
        """Gets in line for a lock. Raises `SetupError`, or its `QueueTaken` or `QueueMissing`."""
        await self._add(lock := QueueLock(queue, on_lost, self._changed.set))
        return lock

    async def delete_queue(self, name: str) -> None:
        """Its messages go with it. Raises `SetupError`, or its `QueueMissing`."""
        if not self._session:
            raise SetupError("The connection to the broker is not open.")
        await self._session.call(delete_queue, self._session, name)

    async def _add(self, receiver: Receiver) -> None:
        try:
            while not await self._attach(receiver):
                if self._is_closed:
                    raise SetupError("The connection to the broker is not open.")
                await asyncio.sleep(RETRY_SECONDS if self._online else 0.05)
        except BaseException:
            await receiver.close()
            raise
        self._receivers = [each for each in self._receivers if not each.closed] + [receiver]

    async def _attach(self, receiver: Receiver) -> bool:
        """Returns False if an outage interrupted it. A refusal is a `SetupError`."""
        outages = self._outages
        if not self._session or not self._online:
            return False
        try:
            await receiver.attach(self._session)
        except ClientError as error:
            if outages == self._outages and not error.is_outage:
                raise receiver.explain(error) from None
            return False
        if outages == self._outages:
            receiver.start()
        return receiver.ready

    async def _connect(self) -> None:
        await self._disconnect()
        properties = await in_thread(self._login.session_properties)
        if self._tokens:
            properties[ACCESS_TOKEN] = await self._tokens.current()
        self._logged_in = asyncio.get_running_loop().create_future()
        self._session_is_dead = False
        session = self._session = Session(self._on_event)
        try:
            await session.call(session.connect, properties)
            if failure := await self._logged_in:
                raise failure
        except ClientError as error:
            raise self._login.explain(error) from None
        if self._online and not session.can_persist():
            raise Unreachable(  # a broker that is starting takes logins before its spool is up
                f"The broker at {self._login.url} does not take guaranteed messages from this "
                "user. Ask its administrator to allow them in the client profile."
            )

    async def _disconnect(self) -> None:
        self._mark_offline()
        self._publisher.requeue_unconfirmed()
        session, self._session = self._session, None
        if session:
            await asyncio.wait([asyncio.wrap_future(session.close())], timeout=1)

    async def _use_token(self, token: str) -> None:
        if self._session:
            with contextlib.suppress(ClientError):  # A new session asks for the token itself.
                await self._session.call(self._session.modify, {ACCESS_TOKEN: token})

    def _mark_offline(self) -> None:
        self._offline.set()
        self._outages += 1
        self._publisher.suspend()
        for receiver in self._receivers:
            receiver.suspend()

    def _on_event(
        self, session: Session, event: int, number: int | None, error: ClientError | None
    ) -> None:
        if session is not self._session or not self._logged_in:
            return
        match event:
            case SessionEvent.ACKNOWLEDGEMENT | SessionEvent.REJECTED_MSG_ERROR if number:
                self._publisher.settle(number, error)
            case SessionEvent.CAN_SEND if self._online:
                self._publisher.resume(session.handle)
            case SessionEvent.UP_NOTICE | SessionEvent.RECONNECTED_NOTICE:
                log.info("Connected to %s", self._login.url)
                self._offline.clear()
                self._publisher.resume(session.handle)
                self._changed.set()
                if not self._logged_in.done():
                    self._logged_in.set_result(None)
            case SessionEvent.RECONNECTING_NOTICE if error:
                log.warning(
                    "Lost the connection to %s (%s). Reconnecting.", self._login.url, error.code
                )
                self._mark_offline()
            case (
                SessionEvent.DOWN_ERROR
                | SessionEvent.CONNECT_FAILED_ERROR
                | SessionEvent.ASSURED_DELIVERY_DOWN
            ) if error:
                self._mark_offline()
                self._session_is_dead = True
                self._changed.set()
                if not self._logged_in.done():
                    self._logged_in.set_result(error)
            case SessionEvent.REJECTED_MSG_ERROR | SessionEvent.SUBSCRIPTION_ERROR:
                log.warning("The broker refused a direct message or a subscription: %s", error)

    async def _supervise(self) -> None:
        """After each change, replaces a dead session and attaches receivers that are not ready."""
        try:
            while True:
                await self._changed.wait()
                self._changed.clear()
                if self._session_is_dead:
                    await self._replace_session()
                self._receivers = [each for each in self._receivers if not each.closed]
                await asyncio.gather(*map(self._restore, self._receivers))
        except Exception as error:
            self._failure = error
            self._has_failed.set()

    async def _follow_rotations(self) -> None:
        """Replaces an offline session whose secrets have changed: it would retry the old ones."""
        while True:
            await self._offline.wait()
            if self._login.is_outdated():
                self._session_is_dead = True
                self._changed.set()
            await asyncio.sleep(RETRY_SECONDS)

    async def _replace_session(self) -> None:
        """Opens new sessions until one logs in, after the client has stopped reconnecting."""
        last_problem = ""
        while True:
            await self._disconnect()
            await asyncio.sleep(RETRY_SECONDS)
            try:
                return await self._connect()
            except SetupError as error:
                if last_problem != (last_problem := without_numbers(error)):
                    log.warning("%s Trying again.", error)

    async def _restore(self, receiver: Receiver) -> None:
        began, pause, outages = time.monotonic(), 0.05, self._outages
        while self._online and outages == self._outages:
            try:
                if receiver.ready or receiver.closed or await self._attach(receiver):
                    return
            except SetupError as error:
                if time.monotonic() - began > GIVE_UP_SECONDS:
                    raise
                if pause < RETRY_SECONDS <= pause * 2:
                    log.warning("%s Trying again.", error)
            await asyncio.sleep(pause)
            pause = min(pause * 2, RETRY_SECONDS)

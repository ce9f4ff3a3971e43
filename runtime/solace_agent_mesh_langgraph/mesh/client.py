"""Calls any agent on the mesh."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from .. import clock
from ..engine.channel import Event
from ..errors import SetupError, TaskError
from ..protocol.jsonrpc import write_call
from ..protocol.parts import write_parts
from ..tasks import Outcome
from .common import Topics, publishable
from .directory import SLOWEST_ROUND_SECONDS, Directory
from .pending_call import OutgoingCall, PendingCall, new_id
from .solace import Connection, Message, PublishError, QueueSpec

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 10_000_000  # SAM's own limit
GRACE_SECONDS = 3.0  # for an agent that is restarting, or whose card we have not heard yet


class UnknownAgent(TaskError):
    def __init__(self, agent: str, known: list[str]) -> None:
        super().__init__(f"There is no agent named {agent!r} on the mesh.")
        self.known = known


class MeshClient:
    def __init__(self, connection: Connection, namespace: str, name: str) -> None:
        self.directory = Directory()
        self._connection, self._topics = connection, Topics(namespace)
        # A topic level of its own, so that replies come to the replica that asked.
        self._address = f"{name}/{new_id()[:12]}"
        self._pending: dict[str, PendingCall] = {}
        self._starting: asyncio.Task[None] | None = None

    async def started(self) -> Self:
        """Binds the reply queue and listens for cards, the first time that it is asked to."""
        earlier = self._starting
        if not earlier or (earlier.done() and (earlier.cancelled() or earlier.exception())):
            self._starting = earlier = asyncio.create_task(self._start())
        await asyncio.shield(earlier)
        return self

    async def _start(self) -> None:
        topics = [self._topic("response", ">"), self._topic("status", ">")]
        await self._connection.consume(QueueSpec(None, shared=False), topics, self._on_reply)
        self.directory = Directory()  # its age counts from here
        await self._connection.subscribe([self._topics.cards], self._on_card)
        await self._ask_for_cards()

    async def _ask_for_cards(self) -> None:
        """SAM 2's gateways answer with the cards that they hold. SAM 1.28 does not answer."""
        reply_to = f"{self._topics.card_requests}/reply/{new_id()}"
        try:
            await self._connection.subscribe([reply_to], self._on_card_report)
        except SetupError as error:
            log.info("Waiting for cards instead of asking for them: %s", error)
        else:
            self._connection.broadcast(self._topics.card_requests, b"", {"reply-to": reply_to})

    async def resolve(self, name: str, wait: float | None = None) -> str:
        """The agent's name, given that or its display name. Raises `TaskError` if it is ambiguous.

        A name outranks a display name, so this waits, at most `wait`, for all cards to be here.
        """
        if wait is None and not self._is_callable(name):
            wait = 1  # Most likely a mistake. A gateway reports display names within this time.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait):
                await self.directory.wait_until_complete(name)
        names = self.directory.names_for(name)
        if len(names) > 1:
            raise TaskError(
                f"Several agents have the display name {name!r}. Call one by its name: "
                f"{', '.join(map(repr, names))}."
            )
        return names[0] if names else name

    async def call(
        self, outgoing: OutgoingCall, on_event: Callable[[Event], None], wait: float | None = None
    ) -> Outcome:
        """Waits for the outcome, however long. Raises `TaskError` or `PublishError`.

        `wait` is how long to wait for the agent's card; by default, the rest of one round of cards.
        """
        deadline = time.monotonic() + (GRACE_SECONDS if wait is None else wait)
        outgoing = replace(outgoing, agent=await self.resolve(outgoing.agent, wait))
        payload = _request(outgoing)
        has_card = await self._find(outgoing, deadline - time.monotonic())
        pending = self._pending[outgoing.task_id] = PendingCall(outgoing, on_event)
        try:
            topic = self._topics.request(outgoing.agent)
            await self._connection.deliver(topic, payload, self._properties(outgoing))
            if not has_card:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(pending.heard.wait(), GRACE_SECONDS)
                if not pending.heard.is_set():
                    self.cancel(outgoing)  # it may lie in the durable queue of an absent agent
                    raise self._unknown(outgoing)
            return await pending.outcome
        except PublishError as error:
            raise self._unknown(outgoing) if error.unmatched else error from None
        finally:
            if self._pending.get(outgoing.task_id) is pending:
                del self._pending[outgoing.task_id]

    def cancel(self, outgoing: OutgoingCall) -> None:
        """Gets no answer of its own: the call ends as canceled."""
        if len(names := self.directory.names_for(outgoing.agent)) == 1:
            outgoing = replace(outgoing, agent=names[0])
        if self._is_callable(outgoing.agent):
            body = write_call(new_id(), "tasks/cancel", {"id": outgoing.task_id})
            properties = outgoing.properties | {"userId": outgoing.user_id}
            self._connection.publish(self._topics.request(outgoing.agent), body, properties)

    async def _find(self, outgoing: OutgoingCall, wait: float) -> bool:
        """False if there is no card, but SAM 2 sends them too seldom to be sure."""
        if not self._is_callable(outgoing.agent):
            raise TaskError(f"{outgoing.agent[:200]!r} cannot be the name of an agent on the mesh.")
        if await self.directory.find(outgoing.agent, wait):
            return True
        if self.directory.age > SLOWEST_ROUND_SECONDS:
            raise self._unknown(outgoing)
        return False

    def _is_callable(self, agent: str) -> bool:
        one_level = re.fullmatch(r"[^/*>]+", agent)
        return bool(one_level and publishable(self._topics.request(agent)))

    def _unknown(self, outgoing: OutgoingCall) -> UnknownAgent:
        return UnknownAgent(outgoing.agent, [card["name"] for card in self.directory.cards()])

    def _properties(self, outgoing: OutgoingCall) -> dict[str, Any]:
        return outgoing.properties | {
            "userId": outgoing.user_id,
            "replyTo": self._topic("response", outgoing.task_id),
            "a2aStatusTopic": self._topic("status", outgoing.task_id),
            "timestamp": int(clock.now() * 1000),
        }

    def _topic(self, kind: str, last_level: str) -> str:
        return f"{self._topics.base}/agent/{kind}/{self._address}/{last_level}"

    def _on_reply(self, message: Message) -> None:
        message.ack()
        task_id = message.topic.rpartition("/")[2]
        if pending := self._pending.get(task_id):
            pending.receive(
                message.payload, final=message.topic == self._topic("response", task_id)
            )

    def _on_card(self, message: Message) -> None:
        self.directory.hear(message.payload, message.properties)

    def _on_card_report(self, message: Message) -> None:
        self.directory.hear_report(message.payload)


def _request(outgoing: OutgoingCall) -> bytes:
    message = {
        "kind": "message",
        "role": "user",
        "messageId": outgoing.message_id,
        "contextId": outgoing.context_id,
        "parts": write_parts(outgoing.content),
        "metadata": {"agent_name": outgoing.agent, **outgoing.metadata},
    }
    if outgoing.paused_task_id:
        message["taskId"] = outgoing.paused_task_id
    method = "message/stream" if outgoing.streams else "message/send"
    payload = write_call(outgoing.task_id, method, {"message": message})
    if len(payload) > MAX_REQUEST_BYTES:
        raise TaskError(
            f"The message for {outgoing.agent} is larger than the {MAX_REQUEST_BYTES:,} bytes "
            "that the mesh carries."
        )
    return payload

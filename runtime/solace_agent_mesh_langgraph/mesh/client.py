"""Calls any agent on the mesh."""

import asyncio
import contextlib
import re
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from .. import jsontext
from ..engine.events import Event
from ..errors import TaskError
from ..tasks import Content, Outcome
from .client_inbox import Inbox
from .directory import SLOWEST_ROUND_SECONDS, USUAL_ROUND_SECONDS, Directory
from .parts import text_part, write_parts
from .solace import Connection, Message, QueueSpec
from .topics import Topics, publishable

MAX_REQUEST_BYTES = 10_000_000  # SAM's own limit
GRACE_SECONDS = 3.0  # for an agent that is restarting, or whose card we have not heard yet


def _new_id() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Errand:
    """One message to one agent. Sent twice, it is a repeat and not a second message."""

    agent: str
    content: Content
    context_id: str
    user_id: str
    task_id: str = field(default_factory=_new_id)
    message_id: str = field(default_factory=_new_id)
    paused_task_id: str | None = None  # the task whose question this answers
    streams: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    properties: dict[str, Any] = field(default_factory=dict, repr=False)


class UnknownAgent(TaskError):
    def __init__(self, agent: str, known: list[str]) -> None:
        super().__init__(f"There is no agent named {agent!r} on the mesh.")
        self.known = known


class MeshClient:
    def __init__(self, connection: Connection, namespace: str, name: str) -> None:
        self.directory = Directory()
        self._connection, self._topics = connection, Topics(namespace)
        # A level of its own, so that replies come to the replica that asked.
        self._address = f"{name}/{_new_id()[:12]}"
        self._inboxes: dict[str, Inbox] = {}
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

    async def call(
        self, errand: Errand, on_event: Callable[[Event], None], wait: float | None = None
    ) -> Outcome:
        """Waits for the outcome, however long. Raises `TaskError` or `PublishError`.

        `wait` is how long to wait for the agent's card; by default, the rest of one round of cards.
        """
        payload = _request(errand)
        has_card = await self._find(errand, wait)
        inbox = self._inboxes[errand.task_id] = Inbox(errand, on_event)
        try:
            topic = self._topics.request(errand.agent)
            await self._connection.deliver(topic, payload, self._properties(errand))
            if not has_card:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(inbox.heard.wait(), GRACE_SECONDS)
                if not inbox.heard.is_set():
                    self.cancel(errand)  # it may lie in the durable queue of an absent agent
                    raise self._unknown(errand)
            return await inbox.outcome
        finally:
            if self._inboxes.get(errand.task_id) is inbox:
                del self._inboxes[errand.task_id]

    def cancel(self, errand: Errand) -> None:
        """Gets no answer of its own: the call ends as canceled."""
        if self._is_callable(errand):
            body = _rpc(_new_id(), "tasks/cancel", {"id": errand.task_id})
            properties = errand.properties | {"userId": errand.user_id}
            self._connection.publish(self._topics.request(errand.agent), body, properties)

    async def _find(self, errand: Errand, wait: float | None) -> bool:
        """False if there is no card, but SAM 2 sends them too seldom to be sure."""
        if not self._is_callable(errand):
            raise TaskError(f"{errand.agent[:200]!r} cannot be the name of an agent on the mesh.")
        if wait is None:
            wait = max(USUAL_ROUND_SECONDS - self.directory.age, GRACE_SECONDS)
        if await self.directory.find(errand.agent, wait):
            return True
        if self.directory.age > SLOWEST_ROUND_SECONDS:
            raise self._unknown(errand)
        return False

    def _is_callable(self, errand: Errand) -> bool:
        one_level = re.fullmatch(r"[^/*>]+", errand.agent)
        return bool(one_level and publishable(self._topics.request(errand.agent)))

    def _unknown(self, errand: Errand) -> UnknownAgent:
        return UnknownAgent(errand.agent, [card["name"] for card in self.directory.cards()])

    def _properties(self, errand: Errand) -> dict[str, Any]:
        return errand.properties | {
            "userId": errand.user_id,
            "replyTo": self._topic("response", errand.task_id),
            "a2aStatusTopic": self._topic("status", errand.task_id),
            "timestamp": int(time.time() * 1000),
        }

    def _topic(self, kind: str, last_level: str) -> str:
        return f"{self._topics.base}/agent/{kind}/{self._address}/{last_level}"

    def _on_reply(self, message: Message) -> None:
        message.ack()
        task_id = message.topic.rpartition("/")[2]
        if inbox := self._inboxes.get(task_id):
            inbox.receive(message.payload, final=message.topic == self._topic("response", task_id))

    def _on_card(self, message: Message) -> None:
        self.directory.hear(message.payload, message.properties)


def _request(errand: Errand) -> bytes:
    message = {
        "kind": "message",
        "role": "user",
        "messageId": errand.message_id,
        "contextId": errand.context_id,
        "parts": write_parts(errand.content) or [text_part("")],
        "metadata": {"agent_name": errand.agent, **errand.metadata},
    }
    if errand.paused_task_id:
        message["taskId"] = errand.paused_task_id
    method = "message/stream" if errand.streams else "message/send"
    payload = _rpc(errand.task_id, method, {"message": message})
    if len(payload) > MAX_REQUEST_BYTES:
        raise TaskError(
            f"The message for {errand.agent} is larger than the {MAX_REQUEST_BYTES:,} bytes "
            "that the mesh carries."
        )
    return payload


def _rpc(rpc_id: str, method: str, params: dict[str, Any]) -> bytes:
    return jsontext.encode({"jsonrpc": "2.0", "id": rpc_id, "method": method, "params": params})

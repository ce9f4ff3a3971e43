"""Calls any agent on the mesh.

`MeshClient` sends a call, `PendingCall` reads what comes back, and `Directory` keeps the cards by
which the agents announce themselves.
"""

import asyncio
import contextlib
import logging
import re
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast, get_args

from .. import clock, jsontext
from ..engine.channel import Delta, Event, SignIn, Status, ToolCall, ToolResult
from ..errors import SetupError, TaskError
from ..files.names import format_uri, parse_version
from ..protocol.decoder import Refused, RemoteTask, listed, read_reply
from ..protocol.jsonrpc import write_call
from ..protocol.media_types import type_of
from ..protocol.parts import read_parts, read_questions, write_parts
from ..tasks import Content, File, Outcome, State
from .common import Topics, publishable
from .solace import Connection, Message, PublishError, QueueSpec

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 10_000_000  # SAM's own limit
GRACE_SECONDS = 3.0  # for an agent that is restarting, or whose card we have not heard yet

# SAM 1.28 repeats a card every 10 seconds and SAM 2 every 60.
USUAL_ROUND_SECONDS = 12.0
SLOWEST_ROUND_SECONDS = 65.0
EXPIRY_SECONDS = 125.0
# Gateways answer a request for cards in several messages, and none is marked as the last.
REPORT_SECONDS = 0.5
MAX_CARD_BYTES = 1 << 20
MAX_REPLICAS = 10_000  # of all agents together


class UnknownAgent(TaskError):
    def __init__(self, agent: str, known: list[str]) -> None:
        super().__init__(f"There is no agent named {agent!r} on the mesh.")
        self.known = known


def new_id() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class OutgoingCall:
    """One message to one agent. Sent twice, it is a repeat and not a second message."""

    agent: str
    content: Content
    context_id: str
    user_id: str
    task_id: str = field(default_factory=new_id)
    message_id: str = field(default_factory=new_id)
    paused_task_id: str | None = None  # the task whose question this answers
    streams: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    properties: dict[str, Any] = field(default_factory=dict, repr=False)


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
        """Gives the agent's name for a name or display name. Raises `TaskError` if several match.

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
        """A cancel gets no reply of its own. The call that it names ends as canceled."""
        if len(names := self.directory.names_for(outgoing.agent)) == 1:
            outgoing = replace(outgoing, agent=names[0])
        if self._is_callable(outgoing.agent):
            body = write_call(new_id(), "tasks/cancel", {"id": outgoing.task_id})
            properties = outgoing.properties | {"userId": outgoing.user_id}
            self._connection.publish(self._topics.request(outgoing.agent), body, properties)

    async def _find(self, outgoing: OutgoingCall, wait: float) -> bool:
        """Gives False if the agent has no card yet but may exist: SAM 2 sends cards seldom."""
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


class PendingCall:
    """Passes on the updates of one call, and makes an outcome of its reply."""

    def __init__(self, outgoing: OutgoingCall, on_event: Callable[[Event], None]) -> None:
        self.heard = asyncio.Event()
        self.outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._outgoing, self._on_event = outgoing, on_event
        self._files: list[File] = []

    def receive(self, payload: bytes, *, final: bool) -> None:
        self.heard.set()
        if self.outcome.done():  # after a crash, a reply can come twice
            return
        try:
            result = read_reply(payload).get("result")
            if final:
                self.outcome.set_result(self._ending(result))
            else:
                self._update(result)
        except Refused as error:
            if final:
                self.outcome.set_result(_failed(f"The agent answered with an error: {error}"))
        except ValueError as error:
            if final:
                self.outcome.set_result(_failed(f"The agent's reply is not valid A2A: {error}."))
        except Exception as error:  # raised by `on_event`, so the caller gets it
            self.outcome.set_exception(error)

    def _update(self, result: Any) -> None:
        match result:
            case {"status": {"message": {"parts": parts}}}:
                content = read_parts(parts)
                self._files += content.files
                if content.text:
                    self._on_event(Delta(content.text))
                for event in filter(None, map(_event, content.data)):
                    self._on_event(event)

    def _ending(self, result: Any) -> Outcome:
        """SAM's answer is the status's message. Its files may also have come in the updates."""
        task = RemoteTask()
        if isinstance(result, dict):
            task.update(result)
        if not task.state:
            raise ValueError("it is neither a task nor an error")
        said, *made = map(read_parts, (task.parts, *task.artifacts.values()))
        text = said.text or "\n\n".join(filter(None, (each.text for each in made)))
        if task.state not in get_args(State):
            return _failed(f"The agent ended the task as {task.state!r}. {text}")
        values = [value for each in (said, *made) for value in each.data]
        data = [value for value in values if not read_questions(value)]
        questions = [question for value in values for question in read_questions(value)]
        files = [*self._files, *(file for each in (said, *made) for file in each.files)]
        names = {file.name for file in files}
        files += [file for file in self._produced(result) if file.name not in names]
        content = Content(text, data, list(dict.fromkeys(files)))
        return Outcome(cast(State, task.state), content, questions)

    def _produced(self, task: dict[str, Any]) -> list[File]:
        """A native agent names its files only in metadata."""
        outgoing, files = self._outgoing, []
        for each in listed(task.get("metadata"), "produced_artifacts"):
            match each:
                case {"filename": str(name)}:
                    with contextlib.suppress(TaskError):
                        version = parse_version(each.get("version"))
                        place = outgoing.agent, outgoing.user_id, outgoing.context_id, name
                        uri = format_uri(*place, version or 0)
                        uri = uri.rpartition("?")[0] if version is None else uri
                        files.append(File(name, type_of(name), uri=uri))
        return files


def _event(signal: Any) -> Event | None:
    match signal:
        case {"type": "agent_progress_update", "status_text": str(text)}:
            return Status(text)
        case {"type": "authentication_required"}:
            return SignIn(signal)
        case {"type": "tool_invocation_start", "tool_name": str(name)}:
            call_id, args = str(signal.get("function_call_id")), signal.get("tool_args")
            return ToolCall(call_id, name, args if isinstance(args, dict) else {})
        case {"type": "tool_result", "tool_name": str(name)}:
            return ToolResult(str(signal.get("function_call_id")), name, signal.get("result_data"))
    return None


def _failed(text: str) -> Outcome:
    return Outcome("failed", Content(text.strip()))


@dataclass
class _Entry:
    card: dict[str, Any]
    heard: dict[str, float] = field(default_factory=dict)  # by replica


class Directory:
    """The agents on the mesh, as their cards announce them."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._began = self._swept = time.monotonic()
        self._complete_at = self._began + USUAL_ROUND_SECONDS
        self._replicas = 0
        self._news = asyncio.Event()

    @property
    def age(self) -> float:
        """The seconds for which the directory has listened."""
        return time.monotonic() - self._began

    def cards(self) -> list[dict[str, Any]]:
        return [card for name in sorted(self._entries) if (card := self.get(name))]

    def get(self, name: str) -> dict[str, Any] | None:
        entry = self._entries.get(name)
        fresh = entry and time.monotonic() - max(entry.heard.values()) < EXPIRY_SECONDS
        return entry.card if entry and fresh else None

    async def find(self, name: str, wait: float) -> dict[str, Any] | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait):
                while not self.get(name):
                    await self._news.wait()
        return self.get(name)

    async def wait_until_complete(self, expecting: str = "") -> None:
        """Returns when the expected agent's card is here, or when all cards should be."""
        while not self.get(expecting) and (left := self._complete_at - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), left)

    def names_for(self, name: str) -> list[str]:
        """The agent of that name, or else the agents with that display name."""
        if self.get(name):
            return [name]
        visible = (card for card in self.cards() if not is_internal(card))
        return [card["name"] for card in visible if display_name(card) == name]

    def hear(self, payload: bytes, properties: dict[str, Any]) -> None:
        """Takes a card that an agent has published."""
        card = _parsed(payload, MAX_CARD_BYTES)
        if not (isinstance(card, dict) and isinstance(name := card.get("name"), str)):
            return
        replica = str(properties.get("instance_id") or "")
        self._sweep()
        self._drop(name, replica)
        if str(properties.get("removed")).lower() != "true":
            self._add(card, replica, time.monotonic())

    def hear_report(self, payload: bytes) -> None:
        """Takes the cards with which a SAM 2 gateway answers a request for them."""
        match _parsed(payload, 2 * MAX_CARD_BYTES):
            case {"cards": [*reports]}:
                self._complete_at = min(self._complete_at, time.monotonic() + REPORT_SECONDS)
                for report in reports:
                    self._add_reported(report)
                self._wake()

    def _add_reported(self, report: Any) -> None:
        match report:
            case {"card": {"name": str(name)} as card, "last_seen_ms": int(seen_ms)}:
                age_ms = max(int(time.time() * 1000) - seen_ms, 0)
                replica, entry = str(report.get("instance_id") or ""), self._entries.get(name)
                if age_ms >= EXPIRY_SECONDS * 1000:
                    return
                heard = time.monotonic() - age_ms / 1000
                if not entry or replica not in entry.heard or entry.heard[replica] < heard:
                    self._drop(name, replica)
                    self._add(dict(card), replica, heard)

    def _add(self, card: dict[str, Any], replica: str, heard: float) -> None:
        if self._replicas < MAX_REPLICAS:
            entry = self._entries.setdefault(card["name"], _Entry(card))
            entry.heard[replica] = heard
            if heard >= max(entry.heard.values()):
                entry.card = card
            self._replicas += 1
            self._wake()

    def _wake(self) -> None:
        self._news.set()
        self._news.clear()

    def _drop(self, name: str, replica: str) -> None:
        entry = self._entries.get(name)
        if entry and replica in entry.heard:
            del entry.heard[replica]
            self._replicas -= 1
            if not entry.heard:
                del self._entries[name]

    def _sweep(self) -> None:
        now = time.monotonic()
        if now - self._swept < USUAL_ROUND_SECONDS:
            return
        self._swept = now
        for name, entry in list(self._entries.items()):
            for replica, heard in list(entry.heard.items()):
                if now - heard >= EXPIRY_SECONDS:
                    self._drop(name, replica)


def skill_names(card: dict[str, Any]) -> list[str]:
    skills = listed(card, "skills")
    return [str(each["name"]) for each in skills if isinstance(each, dict) and "name" in each]


def display_name(card: dict[str, Any]) -> str:
    """What people call the agent. SAM 2's platform names the agents that it deploys by UUID."""
    shown = _extension(card, "display-name").get("display_name")
    return shown if isinstance(shown, str) and shown else str(card["name"])


def is_internal(card: dict[str, Any]) -> bool:
    """SAM 2's mark on an agent that is hidden from its peers."""
    return _extension(card, "sam/internal").get("internal") is True


def is_workflow(card: dict[str, Any]) -> bool:
    return _extension(card, "agent-type").get("type") == "workflow"


def _extension(card: dict[str, Any], name: str) -> dict[str, Any]:
    """The parameters of one of SAM's card extensions, if the card has it."""
    for extension in listed(card.get("capabilities"), "extensions"):
        match extension:
            case {"uri": str(uri), "params": dict(params)} if uri.endswith(f"/{name}"):
                return params
    return {}


def _parsed(payload: bytes, max_bytes: int) -> Any:
    with contextlib.suppress(ValueError):
        return jsontext.parse(payload) if len(payload) <= max_bytes else None
    return None

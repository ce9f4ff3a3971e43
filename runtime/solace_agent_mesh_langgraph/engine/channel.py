"""The way back to whoever sent a request, and the events that travel along it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..auth.user import User
from ..tasks import Content, Outcome, Request, Usage


@dataclass(frozen=True)
class Began:
    """The turn has its lease, and its graph is about to run."""


@dataclass(frozen=True)
class Delta:
    """The next piece of the text that the user sees."""

    text: str


@dataclass(frozen=True)
class Status:
    text: str


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    args: dict[str, Any]


@dataclass(frozen=True)
class ToolResult:
    id: str
    name: str
    result: Any


@dataclass(frozen=True)
class ModelCall:
    model: str
    prompt: str  # the last message only, or a long chat would cost its length at every call


@dataclass(frozen=True)
class ModelResult:
    model: str
    text: str
    tool_calls: list[ToolCall]
    usage: Usage | None


@dataclass(frozen=True)
class SignIn:
    """A peer waits for the user to sign in somewhere. The data is secret, and is never stored."""

    data: dict[str, Any] = field(repr=False)
    peer: str = ""
    tool_call_id: str | None = None


Event = Began | Delta | Status | ToolCall | ToolResult | ModelCall | ModelResult | SignIn


class ReplyChannel:
    """Transports subclass this. The base class sends nothing, for a caller who has gone away.

    The engine calls the methods in the order in which they stand here.
    """

    address: str | None = None  # where the reply goes; a repeat to a new address is answered too
    streams = False  # whether the caller wants the text piece by piece
    resumable = False  # whether another replica will take up a turn that shutdown leaves unfinished
    can_give_back = False  # whether closing it unanswered puts the request back on a shared queue
    queued_after = 0.0  # a time at which the request was not yet on its queue
    call_depth = 0  # how many agents have called one another on the way here
    shows_sign_in = False  # whether a `SignIn` event can reach the user
    expects_redelivery = False  # whether a turn from storage should wait for its queue's copy
    went_elsewhere = False  # whether the queue has given it to a copy with records of its own
    was_accepted = False  # whether the service has promised to run it, even during a drain
    properties: Mapping[str, Any] = {}  # what came with the request and is never stored
    user: User | None = None  # as a project's `authenticate` gave it; never stored either

    def open(self) -> None:
        """The request has been taken in."""

    async def introduce(self, request: Request) -> Request:
        """Gives the request as it should be stored, with its user as the graph should know them."""
        return request

    async def fetch(self, content: Content) -> Content:
        """Gives the message as the graph should see it, with the files that it refers to."""
        return content

    def emit(self, event: Event) -> None:
        """Passes an event on without waiting."""

    def note_error(self, error: BaseException) -> None:
        """The graph has raised this, and the turn will fail."""

    async def prepare(self, outcome: Outcome) -> Outcome:
        """Gives the outcome as it should be stored, with its files where the caller gets them."""
        return outcome

    async def deliver(self, outcome: Outcome, *, repeated: bool) -> None:
        """Sends the stored outcome. It is `repeated` if it was reached by an earlier delivery."""

    def close(self, *, answered: bool) -> None:
        """Always called. A request that was not `answered` is left for another replica."""

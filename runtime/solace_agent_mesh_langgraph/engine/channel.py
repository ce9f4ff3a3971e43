"""The way back to whoever sent a request."""

from collections.abc import Mapping
from typing import Any

from ..auth.user import User
from ..tasks import Content, Outcome
from .events import Event


class ReplyChannel:
    """Transports subclass this. The base class sends nothing, for a caller who has gone away.

    The engine calls the methods in the order in which they stand here.
    """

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

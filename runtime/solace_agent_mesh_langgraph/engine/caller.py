"""The engine's view of whoever sent a request."""

from ..tasks import Content, Outcome
from .events import Event


class Caller:
    """Transports subclass this. As it stands, it is a caller who has gone away."""

    streams = False  # whether it wants the text piece by piece
    comes_back = False  # whether a turn left unfinished at shutdown will be taken up again

    def emit(self, event: Event) -> None:
        """Passes an event on without waiting."""

    async def fetch(self, content: Content) -> Content:
        """Gives the message as the graph should see it, with the files that it refers to."""
        return content

    async def pack(self, outcome: Outcome) -> Outcome:
        """Gives the outcome as it should be stored, and so repeated."""
        return outcome

    async def deliver(self, outcome: Outcome, *, repeated: bool) -> None:
        """Sends the stored outcome. It is `repeated` if another run reached it."""

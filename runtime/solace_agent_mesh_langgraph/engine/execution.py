"""What the engine needs from whatever runs the graph. `graph/` provides it."""

from typing import Protocol

from ..storage.contract import Lease
from ..tasks import Outcome, State, Steps, Usage
from .turn import ActiveTurn


class Execution(Protocol):
    """One attempt at one turn."""

    steps: Steps  # known after `stop`

    @property
    def usage(self) -> dict[str, Usage]: ...

    async def run(self) -> Outcome:
        """Begins, answers or resumes, as the thread's last checkpoint demands."""

    def stop(self) -> None:
        """Sends the text that is still held back, and refuses the graph's later writes."""

    async def abandon(self, state: State) -> None:
        """Drops the steps and questions still open, so that the next turn starts afresh."""

    def stream_rest(self, text: str) -> None:
        """Streams the part of the final text that the caller has not seen."""


class Executor(Protocol):
    def execution(self, turn: ActiveTurn, lease: Lease) -> Execution: ...

    async def delete_thread(self, thread: str) -> None:
        """Deletes a thread from the graph's own checkpointer, which storage cannot reach."""

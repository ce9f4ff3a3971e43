"""The outcomes of turns that give no answer."""

import re

from ..tasks import Content, Outcome

UNEXPLAINED = "It ran into an error; its log has the details."


def failed(reason: str) -> Outcome:
    """A calling model sees only the text, so the text itself says that the agent failed."""
    # SAM's Web UI swaps any text that holds "task failed" for a stock sentence.
    reason = re.sub(r"(?i)(task) (failed)", r"\1 has \2", reason)
    return Outcome("failed", Content(f"The agent failed. {reason}"))


def canceled(reason: str = "The task was canceled.") -> Outcome:
    return Outcome("canceled", Content(reason))


def rejected(reason: str) -> Outcome:
    return Outcome("rejected", Content(reason))


def shut_down() -> Outcome:
    return failed("It shut down before it could finish. Please send the request again.")

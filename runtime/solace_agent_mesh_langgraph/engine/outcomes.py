"""The outcomes of turns that give no answer."""

import re
from dataclasses import dataclass
from typing import Literal

from ..tasks import Content, Outcome

UNEXPLAINED = (
    "It ran into an error of its own, so trying again may not help. Its log has the details."
)

RefusalReason = Literal["busy", "unavailable", "denied", "invalid", "expired", "too-deep"]


@dataclass(frozen=True)
class RefusedOutcome(Outcome):
    """The failure of a request that was never run. Its reason is counted, and not stored."""

    reason: RefusalReason = "invalid"


def failed(reason: str) -> Outcome:
    """A calling model sees only the text, so the text itself says that the agent failed."""
    # SAM's Web UI swaps any text that holds "task failed" for a stock sentence.
    reason = re.sub(r"(?i)(task) (failed)", r"\1 has \2", reason)
    return Outcome("failed", Content(f"The agent failed. {reason}"))


def refused(reason: RefusalReason, explanation: str) -> Outcome:
    return RefusedOutcome("failed", failed(explanation).content, reason=reason)


def timed_out(seconds: float) -> Outcome:
    return failed(f"It timed out after {seconds:g} seconds.")


def canceled(reason: str = "The task was canceled.") -> Outcome:
    return Outcome("canceled", Content(reason))


def rejected(reason: str) -> Outcome:
    return Outcome("rejected", Content(reason))


def shut_down() -> Outcome:
    return failed("It shut down before it could finish. Please send the request again.")

"""SAM's topics."""

import re
from dataclasses import dataclass
from typing import Any

MAX_TOPIC_BYTES = 250


@dataclass(frozen=True)
class Topics:
    namespace: str  # as the user wrote it: SAM trims it differently for each purpose

    @property
    def base(self) -> str:
        return f"{self.namespace.rstrip('/')}/a2a/v1"

    @property
    def cards(self) -> str:
        return f"{self.base}/discovery/agentcards"

    def request(self, agent: str) -> str:
        return f"{self.base}/agent/request/{agent}"

    def client_response(self, client_id: str) -> str:
        return f"{self.base}/client/response/{client_id}"

    def session_event(self, action: str) -> str:
        return f"{self.namespace.rstrip('/')}/sam/events/session/{action}"

    @property
    def card_requests(self) -> str:
        return f"{self.namespace.rstrip('/')}/sam/v1/discovery/agentcards/request"


def publishable(topic: Any) -> str | None:
    """A topic that a caller named, or None if no broker would take it."""
    if isinstance(topic, str) and re.fullmatch(r"[^\x00-\x1f\ud800-\udfff]+", topic):
        return topic if len(topic.encode()) <= MAX_TOPIC_BYTES else None
    return None

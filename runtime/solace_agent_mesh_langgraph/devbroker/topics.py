"""Topic subscriptions and their wildcards."""

import re

from .options import MAX_SUBSCRIPTIONS, MAX_TOPIC
from .wire import Refused

SHARE_PREFIX = re.compile(rb"^#share/[^/]+/")


class Subscriptions:
    def __init__(self) -> None:
        self._patterns: dict[bytes, re.Pattern[bytes]] = {}

    def __contains__(self, subscription: bytes) -> bool:
        return subscription in self._patterns

    def add(self, subscription: bytes) -> None:
        if subscription in self._patterns:
            raise Refused(400, "Subscription Already Exists")
        if len(self._patterns) >= MAX_SUBSCRIPTIONS:
            raise Refused(400, "Max Num Subscriptions Exceeded")
        self._patterns[subscription] = _compile(subscription)

    def remove(self, subscription: bytes) -> None:
        if self._patterns.pop(subscription, None) is None:
            raise Refused(400, "Subscription Not Found")

    def matching(self, topic: bytes) -> list[bytes]:
        return [text for text, pattern in self._patterns.items() if pattern.fullmatch(topic)]


def _compile(subscription: bytes) -> re.Pattern[bytes]:
    """A `*` that ends a level matches the rest of it; a last level `>` matches one or more."""
    levels = SHARE_PREFIX.sub(b"", subscription).split(b"/")
    if not all(levels) or len(subscription) > MAX_TOPIC:
        raise Refused(400, "Topic Parse Error")
    parts = [
        re.escape(level[:-1]) + b"[^/]*" if level.endswith(b"*") else re.escape(level)
        for level in levels
    ]
    if levels[-1] == b">":
        parts[-1] = b".+"
    spare_inboxes = b"(?!#P2P/)" if levels[0] in (b"*", b">") else b""
    return re.compile(spare_inboxes + b"/".join(parts), re.DOTALL)

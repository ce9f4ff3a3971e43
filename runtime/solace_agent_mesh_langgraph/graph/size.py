"""How much memory a thread's state takes. Most of a large one is earlier uploads."""

from typing import Any

from ..jsontext import footprint
from .history import stored_messages

# Up to this, a conversation does not count against the budget, so plain chats never wait for it.
SMALL_STATE_BYTES = 1_000_000


def size_of_state(values: Any) -> int:
    """Counts the messages, and text or bytes under a key of their own."""
    fields = values.values() if isinstance(values, dict) else ()
    held = [value for value in fields if isinstance(value, str | bytes)]
    held += [getattr(message, "content", message) for message in stored_messages(values)]
    return footprint(held)

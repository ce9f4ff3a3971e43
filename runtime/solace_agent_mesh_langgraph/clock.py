"""The time by which messages and questions are ordered.

With Postgres it is the database's, so that replicas agree on it however their own clocks are set.
"""

import time

_offset: float | None = None  # of the database's clock from `time.monotonic()`


def now() -> float:
    return time.time() if _offset is None else time.monotonic() + _offset


def follow(reading: float, asked_at: float) -> None:
    """Corrects the clock by a `reading` of the database's, asked for at the monotonic `asked_at`.

    The clock moves only as far as the reading proves it wrong, so a slow reply does no harm.
    """
    global _offset
    answered_at = time.monotonic()
    known = time.time() - answered_at if _offset is None else _offset
    _offset = min(max(known, reading - answered_at), reading - asked_at)

"""Bounds the calls that one request leads to, however many agents make them.

Each call names the first request, and how many calls each process is known to have made for it.
A process keeps the highest counts that it has seen, so agents need no round trip to agree.
"""

import secrets
from collections import Counter, OrderedDict
from typing import Any

from ..tasks import Request

KEY = "callBudget"  # in a message's metadata
REMEMBERED_REQUESTS = 2000
MAX_PROCESSES = 64
MAX_NAME_LENGTH = 32

_THIS_PROCESS = secrets.token_hex(4)
_calls: OrderedDict[str, Counter[str]] = OrderedDict()  # by request, then by process


def spend(request: Request, limit: int) -> dict[str, Any] | None:
    """Counts one call. Gives its metadata, or None if the budget is used up. 0 is no limit."""
    root, known = _inherited(request)
    calls = _calls[root] = _calls.pop(root, Counter()) | known
    if len(_calls) > REMEMBERED_REQUESTS:
        _calls.popitem(last=False)
    if 0 < limit <= calls.total():
        return None
    calls[_THIS_PROCESS] += 1
    return {KEY: {"root": root, "calls": dict(calls.most_common(MAX_PROCESSES))}}


def _inherited(request: Request) -> tuple[str, Counter[str]]:
    match request.metadata.get(KEY):
        case {"root": str(root), "calls": dict(calls)} if len(calls) <= MAX_PROCESSES:
            # The A2A SDK carries every number as a float.
            counts = {
                k[:MAX_NAME_LENGTH]: int(n) for k, n in calls.items() if isinstance(n, int | float)
            }
            return root[:MAX_NAME_LENGTH], Counter(counts)
    return request.turn_id, Counter()

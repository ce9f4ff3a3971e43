"""What a call inherits from the task that makes it."""

import sys
from collections.abc import Mapping
from typing import Any

from ..engine.turn import ActiveTurn


def properties(turn: ActiveTurn | None) -> Mapping[str, Any]:
    """The request's user properties, if it came over the mesh."""
    if turn is None:
        return {}
    # A turn that was taken up from storage has them once the queue delivers its message again.
    channels = turn.channel, *turn.duplicates
    return next((each for each in channels if not each.expects_redelivery), channels[0]).properties


def trace_context(turn: ActiveTurn | None) -> dict[str, str]:
    """Our own span if tracing is on, or else the caller's."""
    given = properties(turn)
    context = {k: given[k] for k in ("traceparent", "tracestate") if isinstance(given.get(k), str)}
    if tracing := sys.modules.get("opentelemetry.trace.propagation.tracecontext"):
        tracing.TraceContextTextMapPropagator().inject(context)
    return {key: text for key, text in context.items() if text.isascii() and text.isprintable()}

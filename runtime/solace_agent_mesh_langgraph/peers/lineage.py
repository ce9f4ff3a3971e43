"""What a call inherits from the task that makes it."""

import sys
from collections.abc import Mapping
from typing import Any

from ..engine.run import Run


def properties(run: Run | None) -> Mapping[str, Any]:
    """The request's user properties, if it came over the mesh."""
    return getattr(run.caller, "properties", {}) if run else {}


def depth(run: Run | None) -> int:
    """HTTP has no property for it, so there it travels in the message's metadata."""
    given = properties(run).get("callDepth") or (run and run.request.metadata.get("callDepth"))
    try:
        return max(0, int(given or 0))
    except (TypeError, ValueError, OverflowError):
        return 0


def trace_context(run: Run | None) -> dict[str, str]:
    """Our own span if tracing is on, or else the caller's."""
    given = properties(run)
    context = {k: given[k] for k in ("traceparent", "tracestate") if isinstance(given.get(k), str)}
    if tracing := sys.modules.get("opentelemetry.trace.propagation.tracecontext"):
        tracing.TraceContextTextMapPropagator().inject(context)
    return {key: text for key, text in context.items() if text.isascii() and text.isprintable()}


def goes_on_elsewhere(run: Run | None) -> bool:
    """Whether another run will repeat this call, and so needs the peer's task left alone."""
    if run is None:
        return False
    return run.stop_reason == "lost" or (run.stop_reason == "shutdown" and run.caller.comes_back)

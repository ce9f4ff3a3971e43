"""One OpenTelemetry span for each turn. OpenTelemetry is imported only if it is wanted."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from ..engine.scheduler import Observer
from ..engine.turn import ActiveTurn
from ..errors import SetupError, install_command
from ..settings.environment import env_str

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Span, Tracer

ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
PROTOCOLS = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


def tracing_observers(agent_name: str, *, hosted: bool = False) -> list[Observer]:
    """Empty unless the user's code has installed a provider, or an OTLP endpoint is set."""
    endpoint = None if _switched_off() else next(filter(env_str, ENDPOINTS), None)
    if not (_has_provider() or endpoint):
        return []
    provider = None if _has_provider() else _make_provider(agent_name, str(endpoint))
    from opentelemetry import trace

    if provider and not hosted:  # a guest leaves the global one to its host
        trace.set_tracer_provider(provider)
    tracer = trace.get_tracer("solace_agent_mesh_langgraph", tracer_provider=provider)
    return [partial(_span, tracer, agent_name)]


def _has_provider() -> bool:
    trace = sys.modules.get("opentelemetry.trace")
    return bool(trace and not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider))


def _switched_off() -> bool:
    disabled = env_str("OTEL_SDK_DISABLED", "").lower() == "true"
    return disabled or env_str("OTEL_TRACES_EXPORTER") == "none"


def _make_provider(agent_name: str, endpoint: str) -> "TracerProvider":
    """The provider flushes its spans when the process exits."""
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise SetupError(
            f"{endpoint} is set, but OpenTelemetry is not installed. Run "
            f"`{install_command('tracing')}`, or set OTEL_SDK_DISABLED=true."
        ) from None
    protocol = next(filter(env_str, PROTOCOLS), None)
    if protocol and env_str(protocol) != "http/protobuf":
        raise SetupError(
            f"{protocol} must be http/protobuf, with the collector's HTTP port (usually 4318) in "
            f"{endpoint}. For another protocol, install a tracer provider in the agent's code."
        )
    resource = Resource.create({"service.name": agent_name}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


@contextmanager
def _span(tracer: "Tracer", agent_name: str, turn: ActiveTurn) -> Iterator[None]:
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    request = turn.request
    with tracer.start_as_current_span(
        f"invoke_agent {agent_name}",
        TraceContextTextMapPropagator().extract(request.route.get("trace", {})),
        SpanKind.SERVER,
        {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": agent_name,
            # Replace lone surrogates, which would make the exporter drop the whole batch.
            "gen_ai.conversation.id": request.context_id.encode(errors="replace").decode(),
            "sam.task.id": request.task_id.encode(errors="replace").decode(),
            "sam.transport": request.origin,
        },
        record_exception=False,  # its text may quote the message
        set_status_on_exception=False,
    ) as span:
        try:
            yield
        finally:
            _describe_ending(span, turn)


def _describe_ending(span: "Span", turn: ActiveTurn) -> None:
    from opentelemetry.trace import StatusCode

    state = turn.outcome.state if turn.outcome else "handed-back"
    span.set_attributes(
        {"sam.outcome": state, "sam.attempt": turn.attempt, "sam.repeated": turn.repeated}
    )
    if state == "failed":
        span.set_status(StatusCode.ERROR)
        span.set_attribute("error.type", "_OTHER")  # the conventions' word for no known class
    if turn.outcome and not turn.repeated and (spent := turn.outcome.usage.values()):
        span.set_attribute("gen_ai.usage.input_tokens", sum(each.input_tokens for each in spent))
        span.set_attribute("gen_ai.usage.output_tokens", sum(each.output_tokens for each in spent))
        cached = sum(each.cached_input_tokens for each in spent)
        span.set_attribute("gen_ai.usage.cache_read.input_tokens", cached)

"""An agent whose own code sets up OpenTelemetry."""

import os

from langgraph.graph import START, MessagesState, StateGraph
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(os.environ["OWN_COLLECTOR"])))
trace.set_tracer_provider(provider)


def look_up(state):
    with trace.get_tracer("agent").start_as_current_span("look up"):
        return {"messages": [("ai", "found")]}


graph = StateGraph(MessagesState).add_node(look_up).add_edge(START, "look_up").compile()

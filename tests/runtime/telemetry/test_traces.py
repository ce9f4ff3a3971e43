import re
import sys
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.telemetry.tracing import tracing_observers
from tests.support.broker import free_port
from tests.support.python import environment, run_python

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"
SAM2_TRACE = "0198c1de-7a31-7c55-9d0a-3f6b2a41e8c7"
# Spans then arrive only if the agent flushes them as it exits.
NO_TIMER = {"OTEL_BSP_SCHEDULE_DELAY": 600_000}


def batches(collector):
    requests = (ExportTraceServiceRequest.FromString(each.body) for each in collector.uploads)
    return [batch for request in requests for batch in request.resource_spans]


def spans(collector):
    return [s for batch in batches(collector) for scope in batch.scope_spans for s in scope.spans]


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


async def test_spans_continue_the_callers_trace_and_are_flushed_at_exit(site, mesh, collector):
    agent = site.start("tools.py:graph", OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, **NO_TIMER)
    w3c = {"traceparent": TRACEPARENT, "tracestate": "vendor=1"}
    asked = [
        await mesh.ask("private words", properties=w3c | {"traceId": SAM2_TRACE}),
        await mesh.ask("hi", metadata=w3c),
        await mesh.ask("hi", properties={"traceId": SAM2_TRACE}),
        await mesh.ask("hi", properties={"traceId": "not hex"}),
        await mesh.ask("hi", properties={"traceId": "not hex"}),
        await mesh.ask("hi", metadata={"traceparent": {"not": "text"}}, context="odd \ud800"),
        await mesh.ask('[["explode", {}]]'),
    ]
    assert agent.stop() == 0
    by_task = {attributes(span)["sam.task.id"]: span for span in spans(collector)}
    properties, metadata, sam2, named, same_name, garbled, failed = (
        by_task[each.task_id] for each in asked
    )
    for span in (properties, metadata):
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
        assert span.trace_state == "vendor=1"
    assert sam2.trace_id.hex() == SAM2_TRACE.replace("-", "")
    assert named.trace_id == same_name.trace_id != sam2.trace_id
    assert not garbled.parent_span_id
    assert attributes(garbled)["sam.outcome"] == "completed"
    assert failed.status.code == failed.status.STATUS_CODE_ERROR
    assert attributes(failed)["error.type"] == "_OTHER"
    assert properties.name == "invoke_agent Tester"
    assert attributes(properties) == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "Tester",
        "gen_ai.conversation.id": asked[0].context_id,
        "gen_ai.usage.input_tokens": 7,
        "gen_ai.usage.output_tokens": 3,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "sam.task.id": asked[0].task_id,
        "sam.transport": "mesh",
        "sam.outcome": "completed",
        "sam.attempt": 1,
        "sam.repeated": False,
    }
    assert attributes(batches(collector)[0].resource)["service.name"] == "Tester"
    assert not any(re.search(b"private words|boom", each.body) for each in collector.uploads)


async def test_the_users_own_provider_is_used_and_a_nodes_span_is_a_child(site, mesh, collector):
    folder = Path(__file__).parent / "agents"
    agent = site.start("traced.py:graph", directory=folder, OWN_COLLECTOR=collector.url, **NO_TIMER)
    await mesh.ask("hi", properties={"traceparent": TRACEPARENT})
    assert agent.stop() == 0
    node, turn = spans(collector)
    assert (node.name, node.parent_span_id) == ("look up", turn.span_id)
    assert node.trace_id.hex() == TRACE


async def test_a_collector_that_is_away_costs_no_request_and_no_clean_exit(site, mesh):
    agent = site.start(
        OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"http://127.0.0.1:{free_port()}/v1/traces",
        OTEL_EXPORTER_OTLP_TIMEOUT=1,
    )
    assert (await mesh.ask("hi")).text == "echo: hi"
    assert agent.stop() == 0


ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


@pytest.mark.parametrize("env", [{}, ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}])
def test_nothing_is_imported_unless_tracing_is_on(env):
    source = (
        "import sys, solace_agent_mesh_langgraph.engine.lifecycle\n"
        "loaded = set(sys.modules)\n"
        "from solace_agent_mesh_langgraph.telemetry.tracing import tracing_observers\n"
        "observers = tracing_observers('A')\n"
        "print(len(observers), sum('opentelemetry' in m for m in set(sys.modules) - loaded))"
    )
    assert run_python(["-c", source], env=environment(**env), fresh=True).stdout == "0 0\n"


def refusal(monkeypatch, **env):
    for name, value in (ENDPOINT | env).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SetupError) as raised:
        tracing_observers("A", hosted=True)
    return str(raised.value)


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    error = refusal(monkeypatch)
    assert error.startswith("OTEL_EXPORTER_OTLP_ENDPOINT is set")
    assert 'pip install "opentelemetry-exporter-otlp-proto-http>=' in error
    assert '"opentelemetry-sdk>=' in error


def test_grpc_is_refused_rather_than_sent_http(monkeypatch):
    error = refusal(monkeypatch, OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
    assert error.startswith("OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf")

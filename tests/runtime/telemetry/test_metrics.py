import json
import re
import time
from types import SimpleNamespace

from solace_agent_mesh_langgraph.tasks import Content, Outcome, Steps, Usage
from solace_agent_mesh_langgraph.telemetry.metrics import MAX_MODELS, MAX_TOOLS, Metrics
from tests.runtime.storage.tools import until
from tests.runtime.telemetry.watching import Probe
from tests.support import ROOT
from tests.support.broker import BrokerProcess
from tests.support.fixtures import Site
from tests.support.http import HttpCaller
from tests.support.postgres import PostgresServer

DASHBOARD = ROOT / "chart/files/dashboard.json"


async def test_metrics_count_what_callers_saw(site, mesh):
    probe = Probe(site.start("tools.py:graph", SAM_HTTP_PORT=0))
    before = await probe.metrics()
    assert before["sam_turns_total failed"] == 0
    first = await mesh.ask('[["add", {"a": 1, "b": 2}]]')
    await probe.idle_metrics()
    await mesh.ask("again", task_id=first.task_id, context=first.context_id)
    await mesh.ask('[["explode", {}]]')
    await mesh.ask('[["pay", {"amount": 5}]]')
    await probe.idle_metrics()
    waiting = await (await mesh.send('[["wait", {"seconds": 60}]]')).reached("waiting")
    assert (await probe.metrics())["sam_tasks_in_flight"] == 1
    await mesh.cancel(waiting.task_id)
    await waiting.ended()

    metrics = await probe.idle_metrics()
    for outcome in ("completed", "failed", "input-required", "canceled"):
        assert metrics[f"sam_turns_total {outcome}"] == 1
    assert metrics["sam_redeliveries_total repeated"] == 1
    assert metrics["sam_turn_duration_seconds_count"] == 4
    assert metrics["sam_first_token_seconds_count"] == 2  # the answer and the question
    assert 0 < metrics["sam_first_token_seconds_sum"] < metrics["sam_turn_duration_seconds_sum"]
    assert metrics["sam_tokens_total input ToolUser"] == 5 * 7
    assert metrics["sam_tokens_total output ToolUser"] == 5 * 3
    assert metrics["sam_tasks_paused Tester"] == 1
    assert metrics["sam_broker_connected"] == 1
    assert not any("database" in name for name in metrics)
    assert metrics["process_resident_memory_bytes"] > 10_000_000
    for tool, outcome in [("add", "done"), ("explode", "failed"), ("wait", "stopped")]:
        assert metrics[f"sam_tool_calls_total {outcome} {tool}"] == 1
        assert metrics[f"sam_tool_duration_seconds_count {tool}"] == 1
    assert metrics["sam_tool_calls_total failed add"] == 0
    new = metrics.keys() - before.keys()
    assert all(name.startswith(("sam_tokens", "sam_tool_")) for name in new)


async def test_metrics_show_waiting_refusals_and_outages_and_feed_the_dashboard():
    queues = {"q": ["*/a2a/v1/agent/request/Tester"]}
    with (
        PostgresServer() as database,
        BrokerProcess(queues=queues) as broker,
        Site(broker.url) as site,
    ):
        async with site.caller() as mesh:
            await mesh.send("hi", properties={"timestamp": int((time.time() - 4000) * 1000)})
        agent = site.start(
            SAM_TRANSPORTS="solace,http",
            SAM_HTTP_PORT=0,
            SAM_HTTP_TOKEN="token",
            SAM_HTTP_USER="ada",  # as on the mesh, since another user would be let in when busy
            SAM_DATABASE_URL=database.new_database(),
            SAM_MAX_CONCURRENT_REQUESTS=1,
            SAM_QUEUE_NAME="q",
        )
        agent.wait_for_log("speaks A2A at")
        probe = Probe(agent)

        async def reaches(name, value):
            async def has_it():
                return (await probe.metrics())[name] == value

            await until(has_it)

        async with (
            site.caller() as mesh,
            HttpCaller(probe.url, "token") as http,
            HttpCaller(probe.url) as stranger,
        ):
            await mesh.ask("ask")
            await mesh.ask("hi", properties={"callDepth": 11})
            await (await mesh.raw(b"{")).ended()
            await http.call("no/method", {})
            await stranger.ask("hi")
            running = await (await mesh.send("sleep 60")).reached("sleeping")
            waiting = await mesh.send("hi", user="bob")  # ada's would stay on the broker
            await reaches("sam_turns_waiting Tester", 1)
            began = time.monotonic()
            assert (await http.ask("hi")).response.status_code == 503
            waited = time.monotonic() - began
            await mesh.cancel(running.task_id)
            await waiting.ended()
            metrics = await probe.idle_metrics()
            page = (await probe.get("/metrics")).text

            refused = {"expired": 1, "too-deep": 1, "invalid": 2, "denied": 1, "busy": 1}
            assert {why: metrics[f"sam_refusals_total Tester {why}"] for why in refused} == refused
            assert metrics["sam_turns_waiting Tester"] == 0
            assert metrics["sam_tasks_paused Tester"] == 1
            assert metrics["sam_queue_wait_seconds_count Tester"] == 3
            assert waited < metrics["sam_queue_wait_seconds_sum Tester"] < 120
            assert metrics["sam_database_connections idle"] >= 1
            assert metrics["sam_broker_connected"] == metrics["sam_database_connected"] == 1

            database.stop()
            await reaches("sam_database_connected", 0)
            await http.ask("hi")
            metrics = await probe.metrics()
            assert metrics["sam_refusals_total Tester unavailable"] == 1
            assert metrics["sam_tasks_paused Tester"] == metrics["sam_broker_connected"] == 1
        broker.stop()
        await reaches("sam_broker_connected", 0)

    dashboard = json.loads(DASHBOARD.read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [variable["query"] for variable in dashboard["templating"]["list"]]
    queried = set(re.findall(r"\b(?:sam|process)_\w+", " ".join(queries)))
    exported = set(re.findall(r"^(?:# TYPE )?(\w+)", page, re.M))
    assert len(queried) > 10
    assert queried <= exported


def test_names_of_models_and_tools_cannot_grow_the_labels_or_break_the_page():
    metrics = Metrics(lambda: 0, lambda: 0)
    usage = {f'"model"\n\ud800 {number}': Usage(1) for number in range(MAX_MODELS + 30)}
    steps = Steps(tool_calls=[(f"\ud800{number}", "done", 1) for number in range(MAX_TOOLS + 7)])
    outcome = Outcome("completed", Content(), usage=usage, steps=steps)
    run = SimpleNamespace(
        outcome=outcome, repeated=False, attempt=1, received_at=0, first_token_at=None
    )
    with metrics.observe(run):
        pass
    lines = metrics.render()[0].decode().splitlines()
    inputs = [line for line in lines if line.startswith('sam_tokens_total{kind="input"')]
    assert len(inputs) == MAX_MODELS + 1
    assert inputs[-1].endswith('model="other"} 30.0')
    assert 'sam_tool_calls_total{outcome="done",tool="other"} 7.0' in lines

from types import SimpleNamespace

from solace_agent_mesh_langgraph.tasks import Content, Outcome, Usage
from solace_agent_mesh_langgraph.telemetry.metrics import MAX_MODELS, Metrics
from tests.telemetry.watching import Probe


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
    assert metrics["process_resident_memory_bytes"] > 10_000_000
    assert all(name.startswith("sam_tokens") for name in metrics.keys() - before.keys())


def test_model_names_cannot_grow_the_labels_or_break_the_page():
    metrics = Metrics(lambda: 0, lambda: 0)
    usage = {f'"model"\n\ud800 {number}': Usage(1) for number in range(MAX_MODELS + 30)}
    outcome = Outcome("completed", Content(), usage=usage)
    run = SimpleNamespace(
        outcome=outcome, repeated=False, attempt=1, received_at=0, first_token_at=None
    )
    with metrics.observe(run):
        pass
    lines = metrics.render()[0].decode().splitlines()
    inputs = [line for line in lines if line.startswith('sam_tokens_total{kind="input"')]
    assert len(inputs) == MAX_MODELS + 1
    assert inputs[-1].endswith('model="other"} 30.0')

"""Threads that never end, and calls that multiply."""

import asyncio
import json

from tests.faults.limits.tools import AGENT, journal
from tests.runtime.telemetry.watching import Probe
from tests.support.broker import free_port
from tests.support.exchange import until


async def test_stuck_threads_fail_the_probes_and_at_last_end_the_agent(site, mesh, tmp_path):
    fewer = "from solace_agent_mesh_langgraph.app import node_threads as n; "
    fewer += "n.UNHEALTHY_STUCK, n.FATAL_STUCK = 3, 4"
    command = ["-c", f"{fewer}; from solace_agent_mesh_langgraph.cli import main; main()", "run"]
    settings = {"AGENT_DIR": AGENT, "FOLDER": tmp_path, "SAM_HTTP_PORT": 0}
    agent = site.start(None, directory=AGENT, command=command, **settings)
    probe = Probe(agent)

    async def leave_behind(count):
        before = len(journal(tmp_path))
        task = await mesh.send(f"fan {count}")
        await until(lambda: len(journal(tmp_path)) == before + min(count, 64), 60)
        await mesh.cancel(task.task_id)
        assert (await task.ended()).state == "canceled"

    await leave_behind(1100)
    await leave_behind(3)
    assert (await probe.idle_metrics())["sam_stuck_threads"] == 64 + 3
    assert "A sync node runs on after its task" in agent.log
    assert await probe.status("/healthz") == 200
    await leave_behind(1)
    assert [await probe.status(path) for path in ("/healthz", "/readyz")] == [503, 503]
    assert (await mesh.ask("weigh 0")).state == "completed"
    (tmp_path / "gate").touch()
    await until_healthy_and_idle(probe)
    assert len(journal(tmp_path)) == 64 + 3 + 1
    (tmp_path / "gate").unlink()
    for _ in range(4):
        await leave_behind(1)
    assert await asyncio.to_thread(agent.wait) == 1
    assert "4 tasks have left threads stuck" in agent.log


async def until_healthy_and_idle(probe):
    await probe.becomes("/healthz", 200)
    while (await probe.metrics())["sam_stuck_threads"]:
        await asyncio.sleep(0.05)


async def test_agents_in_a_cycle_share_one_budget_of_calls(site, mesh, tmp_path):
    """One is called by name and the other by URL. Unbounded, they would run 2,047 times."""
    port = free_port()
    (tmp_path / "card.json").write_text(json.dumps({"name": "Other", "description": "d"}))
    shared = {"FOLDER": tmp_path, "SAM_MAX_PEER_CALLS": 20, "SAM_DISCOVERY_INTERVAL_SECONDS": 0.1}
    other = {"SAM_TRANSPORTS": "solace,http", "SAM_HTTP_PORT": port, "NEXT": "Tester"}
    site.start(None, directory=AGENT, AGENT_CARD=tmp_path / "card.json", **shared, **other)
    site.start(None, directory=AGENT, NEXT=f"http://127.0.0.1:{port}", **shared)
    for _ in range(2):  # the next request has a budget of its own
        assert "SAM_MAX_PEER_CALLS" in (await mesh.ask("cycle")).text
        assert 15 < len(journal(tmp_path)) <= 36  # counted apart, they would come to 41
        (tmp_path / "journal").unlink()

import signal
from pathlib import Path

import httpx
import pytest

from tests.runtime.telemetry.watching import Probe
from tests.support.exchange import until


async def test_a_drain_fails_readiness_but_not_liveness(site, mesh):
    agent = site.start(SAM_HTTP_PORT=0)
    probe = Probe(agent)
    running = await (await mesh.send("sleep 60")).reached("sleeping")
    assert await probe.status("/readyz") == 200
    agent.signal(signal.SIGTERM)
    await probe.becomes("/readyz", 503)
    assert await probe.status("/healthz") == 200
    assert not running.replies


async def test_a_blocked_loop_fails_liveness_but_a_busy_thread_does_not(site, mesh, tmp_path):
    agent = site.start(
        "stuck.py:graph", directory=Path(__file__).parent / "agents", SAM_HTTP_PORT=0
    )
    probe, flag = Probe(agent), tmp_path / "blocking"
    blocked = await mesh.send(f"in_thread {flag}")
    await until(flag.exists)
    assert await probe.status("/healthz") == 200
    flag.unlink()
    await blocked.ended()

    await mesh.send(f"on_loop {flag}")
    await until(flag.exists)
    with pytest.raises(httpx.TimeoutException):
        await probe.get("/healthz", timeout=1)
    flag.unlink()
    assert await probe.status("/healthz") == 200

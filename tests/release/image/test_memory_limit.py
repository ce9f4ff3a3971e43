"""The agent under a real memory limit, which the kernel enforces by killing it."""

import asyncio

import httpx
import pytest

from tests.faults.limits.tools import AGENT, upload
from tests.release.image.containers import started
from tests.support.broker import BrokerProcess, free_port
from tests.support.http import HttpCaller
from tests.support.mesh import MeshCaller

pytestmark = pytest.mark.timeout(240)


async def test_a_burst_of_uploads_on_both_transports_fits_in_400_mb():
    """Run all at once, as the limit on their number allows, they would need twice as much."""
    port, files = free_port(), upload(5_000_000)
    with BrokerProcess() as broker:
        settings = {
            "SOLACE_BROKER_URL": broker.url,
            "SAM_TRANSPORTS": "solace,http",
            "SAM_HTTP_HOST": "127.0.0.1",
            "SAM_HTTP_PORT": port,
        }
        flags = [f"--env={name}={value}" for name, value in settings.items()]
        flags += ["--memory=400m", "--memory-swap=400m", "--network=host"]
        with started(flags=[*flags, f"--volume={AGENT}:/agent:ro"]) as container:
            container.wait_until(lambda: "speaks A2A at" in container.log)
            http = HttpCaller(f"http://127.0.0.1:{port}")
            async with MeshCaller(broker.url, "sam-demo") as mesh, http:

                async def post():
                    while True:
                        sent = await http.send("weigh 1", files=files)
                        if sent.response.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                            return sent

                sent = [await mesh.send("weigh 1", files=files) for _ in range(14)]
                sent += await asyncio.gather(*(post() for _ in range(14)))
                together = [int((await each.ended(90)).text) for each in sent]
    assert 5_000_000 < max(together) <= 400 * 2**20 / 16

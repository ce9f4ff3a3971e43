"""How much of its queue a replica takes: enough to be fair to users, and no more than fits."""

import asyncio
from collections import Counter

import pytest

from tests.faults.limits.tools import AGENT, journal, memory_mb, upload
from tests.runtime.telemetry.watching import Probe
from tests.support.exchange import until


@pytest.fixture
def start(site, tmp_path):
    common = {"directory": AGENT, "FOLDER": tmp_path, "SAM_HTTP_PORT": 0}
    return lambda **settings: asyncio.to_thread(site.start, None, **common, **settings)


async def in_flight(agent):
    return (await Probe(agent).metrics())["sam_tasks_in_flight"]


async def test_on_a_copy_that_works_alone_another_user_passes_a_flood(start, mesh, tmp_path):
    await start(SAM_MAX_CONCURRENT_REQUESTS=2)
    await asyncio.gather(*(mesh.send("wait 0", user="busy") for _ in range(300)))
    other = await mesh.send("wait 0", user="other")
    await until(lambda: other.updates)
    (tmp_path / "gate").touch()
    await other.ended()
    assert [user for _, user in journal(tmp_path)].index("other") <= 4


async def test_replicas_leave_a_flood_on_the_queue_until_another_user_is_behind_it(
    start, mesh, postgres_server, tmp_path
):
    settings = {
        "SAM_MAX_CONCURRENT_REQUESTS": 2,
        "SAM_DATABASE_URL": postgres_server.new_database(),
    }
    first = await start(**settings)
    flood = [await mesh.send("wait 0", user="busy") for _ in range(60)]
    second = await start(**settings)
    await until(lambda: len(journal(tmp_path)) == 4)
    assert [await in_flight(each) for each in (first, second)] == [2, 2]

    other = await mesh.send("wait 0", user="other")
    await until(lambda: other.updates)
    (tmp_path / "gate").touch()
    await asyncio.gather(*(each.ended() for each in [other, *flood]))
    [process] = [pid for pid, user in journal(tmp_path) if user == "other"]
    assert [user for pid, user in journal(tmp_path) if pid == process].index("other") <= 4
    assert len(Counter(pid for pid, _ in journal(tmp_path)[4:])) == 2


@pytest.mark.alone
async def test_large_requests_stay_on_the_broker_and_a_cancel_passes_them(start, mesh, tmp_path):
    agent = await start(SAM_REQUEST_BUDGET_MB=4)
    idle, files = memory_mb(agent), upload(2_000_000)
    sent = [await mesh.send("wait 0", files=files) for _ in range(30)]
    assert await in_flight(agent) <= 5
    await mesh.cancel(sent[0].task_id)
    assert (await sent[0].ended()).state == "canceled"
    assert memory_mb(agent, "VmHWM") - idle < 60  # of the 80 MB that were sent
    (tmp_path / "gate").touch()
    assert {(await each.ended()).state for each in sent[1:]} == {"completed"}


async def test_a_cancel_passes_a_backlog_longer_than_the_look_ahead(start, mesh, tmp_path):
    await start(SAM_MAX_CONCURRENT_REQUESTS=1)
    sent = []
    for _ in range(11):
        sent += await asyncio.gather(*(mesh.send("wait 0", stream=False) for _ in range(100)))
    await mesh.cancel(sent[-1].task_id)
    assert (await sent[-1].ended()).state == "canceled"

"""Memory follows the bytes of the work in hand, on both transports."""

import asyncio
import json

import pytest

from solace_agent_mesh_langgraph.files import make_artifacts
from solace_agent_mesh_langgraph.settings.storage import FileSettings
from solace_agent_mesh_langgraph.tasks import File
from tests.faults.limits.tools import AGENT, memory_mb, upload
from tests.support.fixtures import Site
from tests.support.http import HttpAgent

BUDGET = {"SAM_REQUEST_BUDGET_MB": 2.5, "SAM_MAX_FILE_BYTES": 1_000_000}


async def weights(sending):
    return [int((await each.ended(60)).text) for each in await asyncio.gather(*sending)]


@pytest.fixture(scope="module")
def small(broker_url, tmp_path_factory):
    """An agent that has memory for two files of 1 MB, and runs one task of a user at a time."""
    with Site(broker_url) as site:
        site.store = tmp_path_factory.mktemp("store")
        settings = {"SAM_ARTIFACT_DIR": site.store, "SAM_MAX_CONCURRENT_PER_USER": 1} | BUDGET
        site.start(None, directory=AGENT, SAM_DISCOVERY_INTERVAL_SECONDS=0.1, **settings)
        yield site


async def stored(site, user, count):
    artifacts = make_artifacts(FileSettings(directory=site.store), site.namespace)
    file = await artifacts.write(File("a.pdf", "application/pdf", bytes(10**6)), user, "chat")
    return [(file.name, file.mime_type, file.uri)] * count


@pytest.mark.alone
async def test_memory_is_given_back_after_each_upload(site, mesh, postgres_server):
    agent = site.start(None, directory=AGENT, SAM_DATABASE_URL=postgres_server.new_database())
    idle, files = memory_mb(agent), upload(3_000_000)
    for _ in range(15):  # which leave about 10 MB each in cycles
        assert (await mesh.ask("weigh 0", files=files)).text == "3000000"
    assert memory_mb(agent, "VmHWM") - idle < 70


async def test_uploads_run_as_far_as_the_budget_goes(small):
    async with small.caller() as mesh:
        sending = (mesh.send("weigh 0.2", files=upload(10**6), user=f"u{n}") for n in range(8))
        assert max(await weights(sending)) == 2_000_000
        assert (await mesh.ask("weigh 0", files=upload(6 * 10**6))).text == "6000000"


async def test_files_from_the_store_count_too(small):
    files = {user: await stored(small, user, 2) for user in "abcde"}
    async with small.caller() as mesh:
        sending = (mesh.send("weigh 0.1", files=files[user], user=user) for user in files)
        assert await weights(sending) == [2_000_000] * 5
        refused = await mesh.ask("weigh 0", files=files["a"] * 4, user="a")
    assert refused.state == "failed" and "SAM_REQUEST_BUDGET_MB" in refused.text


async def test_so_do_the_uploads_of_earlier_turns(small):
    async with small.caller() as mesh:
        for user in "abcd":
            await mesh.ask("weigh 0", files=upload(1_200_000), context="old", user=user)
        together = await weights(mesh.send("recall", context="old", user=user) for user in "abcd")
    assert all(1_600_000 < each < 1_700_000 for each in together)  # one whole history, in base64


async def test_a_call_back_is_held_up_neither_by_memory_nor_by_its_users_limit(small):
    async with small.caller() as mesh:
        sending = (mesh.send("relay", files=upload(2 * 10**6)) for _ in range(3))
        assert await weights(sending) == [2_000_000] * 3


async def test_the_graphs_of_one_process_share_the_budget(site, tmp_path):
    (tmp_path / "agent.py").write_text((AGENT / "agent.py").read_text())
    graphs = dict.fromkeys(["One", "Two"], "./agent.py:graph")
    (tmp_path / "langgraph.json").write_text(json.dumps({"graphs": graphs}))
    site.start("*", directory=tmp_path, **BUDGET).wait_for_log("is on the mesh", times=2)
    async with site.caller("One") as one, site.caller("Two") as two:
        sending = (mesh.send("weigh 0.2", files=upload(10**6)) for mesh in (one, two) * 3)
        assert max(await weights(sending)) == 2_000_000


async def test_uploads_over_http_wait_for_memory():
    with HttpAgent("agent.py:graph", directory=AGENT, **BUDGET) as agent:
        async with agent.caller() as http:
            sending = (http.send("weigh 0.2", files=upload(10**6)) for _ in range(12))
            assert max(await weights(sending)) == 2_000_000

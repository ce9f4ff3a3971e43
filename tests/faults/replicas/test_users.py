"""A task that is resumed after a crash keeps its user, though no token is stored."""

import asyncio
import json

import pytest

from tests.runtime.auth.stored import everything_in
from tests.runtime.auth.test_mesh_trust import AGENT, ANY_PEER, REFUSED, TRUST, milliseconds_ago
from tests.support.exchange import until
from tests.support.http import HttpAgent, HttpCaller
from tests.support.signing import Gateway, oidc_provider


@pytest.fixture
def settings(postgres_server, tmp_path):
    database = postgres_server.new_database()
    return {"SAM_DATABASE_URL": database, "SAM_LEASE_SECONDS": 5, "ATTEMPTS_DIR": tmp_path}


async def test_a_task_keeps_its_user_through_a_crash_but_not_their_secrets(settings, tmp_path):
    with HttpAgent("", directory=AGENT / "project", **settings) as agent:
        async with HttpCaller(agent.url, "ada/red/write") as ada:
            task = await ada.send("crash user", stream=False, blocking=False)
            await until((tmp_path / "user").exists)
        agent.kill()
        assert "pr1v4te" not in agent.log
        await asyncio.to_thread(agent.start)
        async with HttpCaller(agent.url, "ada/red") as ada:
            resumed = await (await ada.resubscribe(task.task_id)).ended()
    assert json.loads(resumed.text) == ["ada", ["write"], None, "ada"]
    stored = everything_in(settings["SAM_DATABASE_URL"])
    assert "crash user" in stored and "pr1v4te" not in stored and "red/write" not in stored


@pytest.fixture
def provider():
    with oidc_provider() as provider:
        yield provider


@pytest.fixture
def agent(site, provider, settings):
    """Serves the mesh with trust on, and HTTP."""
    with HttpAgent(
        "",
        directory=AGENT,
        SAM_TRANSPORTS="solace,http",
        SOLACE_BROKER_URL=site.url,
        SAM_NAMESPACE=site.namespace,
        SAM_QUEUE_TTL_MS=0,
        SAM_TRUSTED_GATEWAYS="web",
        SAM_HTTP_OIDC_ISSUER=provider.url,
        SAM_HTTP_OIDC_AUDIENCE="tester",
        **TRUST | settings,
    ) as agent:
        agent.wait_for_log("is on the mesh")
        yield agent


async def test_a_request_outlives_a_crash_and_its_token(agent, mesh, provider, settings, tmp_path):
    gateway, unlisted = Gateway(mesh, "web"), Gateway(mesh)
    async with (
        gateway.announcing(),
        unlisted.announcing(),
        HttpCaller(agent.url, provider.token()) as http,
    ):
        assert (await unlisted.ask("echo hi")).error["message"] == REFUSED
        config = {"a2aUserConfig": {"note": "c0nf1g"}}
        crashed = await gateway.send("crash call Tester who", claims=ANY_PEER, properties=config)
        swept = await http.send("crash echo swept", stream=False, blocking=False)
        await until(lambda: len([*tmp_path.iterdir()]) == 2)
        agent.kill()
    old = {"iat": -7200, "exp": -3600}
    queued = await gateway.send("echo queued", claims=old, properties=milliseconds_ago(7000))
    late = await gateway.send("echo late", claims=old)
    await asyncio.to_thread(agent.start)

    # The sweep resumes the HTTP task. It must leave the mesh's task, which would have no token.
    async with HttpCaller(agent.url, provider.token()) as http:
        assert (await (await http.resubscribe(swept.task_id)).ended()).text == "swept"
    await mesh.ask("echo unsigned")  # refused at once, and behind the others in the queue
    assert not (crashed.replies or late.replies)

    async with gateway.announcing():
        assert "ada" in json.loads((await crashed.ended()).text)[1]
        assert (await queued.ended()).text == "queued"
        assert (await late.ended()).error["message"] == REFUSED
        backdated = await gateway.ask("echo hi", claims=old, properties=milliseconds_ago(7000))
        assert backdated.error["message"] == REFUSED
    stored = everything_in(settings["SAM_DATABASE_URL"])
    assert "crash call" in stored and "eyJ" not in stored and "c0nf1g" not in stored

"""Pods that start before their servers do."""

import asyncio

import pytest

from tests.support.mesh import new_id

WAIT_SECONDS = 20  # long enough for a pod that gives up to be restarted


@pytest.fixture
async def values(namespace, image, ledger, broker, database):
    await namespace.set_secret("agent", url=database.url)
    return {
        "image": {"repository": f"{image}:current"},
        "broker": {"url": broker.relay.url},
        "database": {"existingSecret": "agent"},
        "env": {"LEDGER": ledger.address},
    }


@pytest.mark.timeout(600)
async def test_a_pod_waits_for_the_database_and_the_broker(
    values, namespace, broker, database, mesh
):
    broker.relay.refuse()
    await asyncio.to_thread(database.server.stop)
    await namespace.install(values)
    for bring_back in (database.server.start, broker.relay.accept):
        await asyncio.sleep(WAIT_SECONDS)
        [pod] = await namespace.pods()
        assert not pod.ready
        await asyncio.to_thread(bring_back)
    [pod] = await namespace.settled(1)
    assert pod.restarts == 0
    assert (await mesh.ask("hello")).text == "hello after 1"


@pytest.mark.timeout(600)
async def test_a_wrong_password_ends_the_pod_and_shows_in_its_status(values, namespace, broker):
    broker.set_password(new_id())
    await namespace.install(values)
    async with asyncio.timeout(120):  # less than it would wait for a broker that is away
        while not any(pod.restarts for pod in await namespace.pods()):
            await asyncio.sleep(2)
    assert "refused the login" in await namespace.kubectl("describe", "pods")

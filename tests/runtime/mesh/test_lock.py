"""The lock that lets one copy work, against a broker that changes under it."""

import asyncio
from unittest.mock import AsyncMock

from solace_agent_mesh_langgraph.mesh.lock import AgentLock
from solace_agent_mesh_langgraph.settings.serving import MeshSettings
from tests.support.broker import BrokerProcess
from tests.support.exchange import until
from tests.support.fixtures import Site

NAMES = MeshSettings(namespace="n" * 100).queues_for("A" * 100)


def lock_on(caller, *, is_replica=False):
    return AgentLock(caller.connection, NAMES, is_replica=is_replica, create=True)


async def test_a_broker_that_comes_back_refusing_is_waited_for_and_gives_no_lock():
    with BrokerProcess() as broker:
        async with Site(broker.url).caller() as caller, Site(broker.url).caller() as other:
            lock = lock_on(caller)
            assert await lock.try_acquire() is None
            broker.restart(forbid_queues="durable")
            await lock.lost()
            lock.try_acquire = AsyncMock(wraps=lock.try_acquire)
            acquiring = asyncio.create_task(lock.acquire(None))
            await until(lambda: lock.try_acquire.call_count > 1)
            assert not (acquiring.done() or lock.is_held)
            broker.restart(forbid_queues=None)
            await acquiring
            assert "Another copy" in await lock_on(other).try_acquire()


async def test_a_lock_that_is_deleted_is_lost_and_can_be_taken_again(site):
    async with site.caller() as caller, site.caller() as administrator:
        await (lock := lock_on(caller)).acquire(None)
        await administrator.connection.delete_queue(NAMES.lock)
        await lock.lost()
        assert not lock.is_held
        await lock.acquire(None)
        assert "Another copy" in await lock_on(administrator).try_acquire()


async def test_where_no_queue_may_be_created_there_is_no_lock_to_wait_for():
    with BrokerProcess() as broker:
        async with Site(broker.url).caller() as caller:
            broker.restart(forbid_queues="all")
            lock = lock_on(caller)
            assert await lock.try_acquire() is None
            assert not lock.is_durable


async def test_a_copy_that_has_its_lock_back_announces_no_card_until_it_has_its_queue():
    with BrokerProcess() as broker, Site(broker.url) as site:
        agent = site.start(SAM_DISCOVERY_INTERVAL_SECONDS=0.05)
        only_the_lock = {f"{site.namespace}/q/a2a/Tester/lock": ["nothing"]}
        broker.restart(queues=only_the_lock, exclusive_queues=True, forbid_queues="durable")
        async with site.caller() as mesh:
            await mesh.connection.subscribe([f"{mesh.base}/discovery/>"], mesh.cards.append)
            await until(lambda: "The broker refuses the queue" in agent.log)
            assert not mesh.cards

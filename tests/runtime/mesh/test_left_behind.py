"""A durable queue whose agent has gone, and the command that removes it."""

import asyncio

import pytest

from solace_agent_mesh_langgraph.mesh.solace import QueueMissing, QueueSpec
from tests.support.broker import BrokerProcess
from tests.support.exchange import until
from tests.support.fixtures import AGENTS, Site
from tests.support.python import RUNTIME, environment, run_python


async def remove(site, *words):
    """Gives the command's exit code and all that it printed."""
    env = environment(
        SOLACE_BROKER_URL=site.url,
        SAM_NAMESPACE=site.namespace,
        SAM_DISCOVERY_INTERVAL_SECONDS=0.2,
        AGENT_GRAPH="tester.py:graph",
    )
    ended = await asyncio.to_thread(run_python, [*RUNTIME, "queue", "remove", *words], env=env)
    return ended.returncode, ended.stdout + ended.stderr


async def test_a_full_queue_refuses_no_publisher_and_starves_no_other_queue():
    with BrokerProcess(queue_quota=20_000) as broker, Site(broker.url) as site:
        assert site.start().stop() == 0
        async with site.caller() as mesh:
            sent = [await mesh.send("x" * 1000, stream=False) for _ in range(40)]
            events, topic = [], f"{site.namespace}/sam/events/session/deleted"
            await mesh.connection.consume(QueueSpec(None), [topic], events.append)
            await mesh.session_event("deleted", session_id="s" * 5000, user_id="ada")
            await until(lambda: events)

            agent = site.start()
            assert (await sent[0].ended()).state == "completed"
            assert await asyncio.to_thread(agent.stop) == 0
            assert not sent[-1].replies


async def test_remove_spares_a_running_agent_and_waiting_requests(site, mesh):
    agent = site.start()
    code, output = await remove(site, "--agent", "Tester", "--force")
    assert code == 1 and "Tester is running" in output
    assert (await mesh.ask("hi")).text == "echo: hi"
    assert await asyncio.to_thread(agent.stop) == 0

    waiting = await mesh.send("waited")
    code, output = await remove(site, "--agent", "Tester")
    assert code == 1 and "at least 1 requests" in output and "--force" in output
    agent = site.start()
    assert (await waiting.ended()).text == "echo: waited"
    assert await asyncio.to_thread(agent.stop) == 0

    code, output = await remove(site, str(AGENTS))
    assert code == 0 and output.count("Removed") == 2
    for name in ("Tester", "Tester/lock"):
        queue = QueueSpec(f"{site.namespace}/q/a2a/{name}", shared=True, create=False)
        with pytest.raises(QueueMissing):
            await mesh.connection.consume(queue, [], print)


async def test_remove_spares_an_agent_that_holds_no_lock_and_discards_only_by_force(site, mesh):
    queue = QueueSpec(f"{site.namespace}/q/a2a/Tester", shared=True)
    consumer = await mesh.connection.consume(queue, [f"{mesh.base}/agent/request/Tester"], id)
    await mesh.send("waits")
    removing = asyncio.create_task(remove(site, "--agent", "Tester", "--force"))
    while not removing.done():
        mesh.connection.broadcast(f"{mesh.base}/discovery/agentcards", b'{"name": "Tester"}')
        await asyncio.sleep(0.05)
    assert removing.result()[0] == 1

    await consumer.close()
    assert await remove(site, "--agent", "Tester", "--force") == (
        0,
        f"Removed the queue {queue.name!r}.\n",
    )
    assert "has no queue" in (await remove(site, "--agent", "Tester"))[1]

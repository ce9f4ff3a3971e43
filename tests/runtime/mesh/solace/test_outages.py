"""Cuts, restarts and frozen brokers."""

import asyncio
import signal

import pytest

from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.mesh.solace import PublishError, QueueSpec, publisher
from solace_agent_mesh_langgraph.mesh.solace import connection as connecting
from tests.support.broker import Relay, free_port

GIVES_UP = {"transport.reconnection-attempts": 0}
either_reconnect = pytest.mark.parametrize("extra", [{}, GIVES_UP], ids=["resumed", "new session"])


async def listen_in_every_way(connection, topic, new_inbox):
    queues = QueueSpec(None, False), QueueSpec(f"{topic}/a", False), QueueSpec(f"{topic}/b", True)
    inboxes = [new_inbox() for _ in range(4)]
    for queue, inbox in zip(queues, inboxes, strict=False):
        await connection.consume(queue, [topic], inbox)
    await connection.subscribe([topic], inboxes[-1])
    return inboxes


async def test_a_cut_loses_and_repeats_nothing(broker, relay, connect, topic, inbox, until):
    await (await connect(broker.url)).consume(QueueSpec(None, False), [topic], inbox)
    connection = await connect(relay.url)
    relay.withhold_replies()
    connection.publish(topic, b"unconfirmed")
    await inbox.holds(1)
    relay.cut(refuse_for=float("inf"))
    await until(lambda: not connection.connected)
    connection.broadcast(topic, b"card")
    connection.publish(topic, b"update")
    reply = asyncio.create_task(connection.deliver(topic, b"reply"))
    await asyncio.sleep(0.5)
    assert not reply.done()
    relay.accept()
    await reply
    assert await inbox.holds(3) == [b"unconfirmed", b"update", b"reply"]


async def test_queues_keep_what_came_during_a_cut(broker, relay, connect, topic, new_inbox, until):
    connection, other = await connect(relay.url), await connect(broker.url)
    *queues, direct = await listen_in_every_way(connection, topic, new_inbox)
    relay.cut(refuse_for=float("inf"))
    await until(lambda: not connection.connected)
    await other.deliver(topic, b"during")
    relay.accept()
    await until(lambda: connection.connected)
    await other.deliver(topic, b"after")
    for inbox in queues:
        assert await inbox.holds(2) == [b"during", b"after"]
    assert await direct.holds(1) == [b"after"]


@either_reconnect
async def test_everything_listens_again_after_restarts(
    start_broker, connect, new_inbox, until, extra
):
    broker = start_broker()
    connection = await connect(broker.url, extra)
    inboxes = await listen_in_every_way(connection, "t", new_inbox)
    for count in (1, 2):
        broker.stop()
        await until(lambda: not connection.connected)
        await asyncio.to_thread(broker.start)
        await until(lambda: connection.connected)
        await connection.deliver("t", b"x")
        for inbox in inboxes:
            assert await inbox.holds(count) == [b"x"] * count


@either_reconnect
async def test_an_unconfirmed_message_outlives_the_broker(start_broker, connect, extra):
    broker = start_broker()
    connection = await connect(broker.url, extra)
    broker.process.send_signal(signal.SIGSTOP)
    reply = asyncio.create_task(connection.deliver("t", b"x"))
    await asyncio.to_thread(broker.restart, refuse_publish=["t"])
    with pytest.raises(PublishError):  # Only the second broker can have refused it.
        await reply


async def test_the_window_and_a_pause_outlive_a_restart(
    start_broker, connect, inbox, new_inbox, until, catch_up
):
    broker = start_broker()
    connection = await connect(broker.url)
    (await connection.consume(QueueSpec("q", True), ["t"], inbox, window=9)).set_window(2)
    (await connection.consume(QueueSpec("p", True), ["t"], paused := new_inbox())).pause()
    await connection.deliver("t", b"old")
    await inbox.holds(1)
    broker.stop()
    await until(lambda: not connection.connected)
    await asyncio.to_thread(broker.start)
    await until(lambda: connection.connected)
    await asyncio.gather(*(connection.deliver("t", b"new") for _ in range(5)))
    await inbox.holds(3)
    inbox[0].ack()  # Its number may now be another message's.
    await catch_up(connection)
    assert (len(inbox), paused) == (3, [])


async def test_a_queue_that_cannot_be_had_again_is_a_failure(
    start_broker, connect, inbox, monkeypatch
):
    monkeypatch.setattr(connecting, "GIVE_UP_SECONDS", 0.3)
    broker = start_broker()
    connection = await connect(broker.url)
    await connection.consume(QueueSpec("q", True), ["t"], inbox)
    await asyncio.to_thread(broker.restart, forbid_queues="all")
    with pytest.raises(SetupError, match="queue 'q'"):
        await connection.failed()
    assert not connection.connected


async def test_consume_waits_out_an_outage(relay, connect, topic, inbox):
    connection = await connect(relay.url)
    relay.withhold_replies()
    consuming = asyncio.create_task(connection.consume(QueueSpec(topic, True), [topic], inbox))
    await asyncio.sleep(0.2)
    relay.cut(refuse_for=0.5)
    await consuming
    await connection.deliver(topic, b"x")
    assert await inbox.holds(1) == [b"x"]


async def test_updates_are_bounded_in_an_outage_and_replies_are_not_dropped(
    broker, relay, connect, topic, inbox, until, monkeypatch
):
    monkeypatch.setattr(publisher, "MAX_WAITING_MESSAGES", 2)
    await (await connect(broker.url)).consume(QueueSpec(None, False), [topic], inbox)
    connection = await connect(relay.url)
    relay.cut(refuse_for=float("inf"))
    await until(lambda: not connection.connected)
    for payload in (b"1", b"2", b"3"):
        connection.publish(topic, payload)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(connection.deliver(topic, b"withdrawn"), 0.05)
    relay.accept()
    await connection.deliver(topic, b"reply")
    assert await inbox.holds(3) == [b"1", b"2", b"reply"]


async def test_a_list_of_brokers_fails_over(start_broker, connect, new_inbox, until):
    first, second = start_broker(), start_broker()
    connection = await connect(f"tcp://127.0.0.1:{free_port()},{first.url},{second.url}")
    inboxes = await listen_in_every_way(connection, "t", new_inbox)
    first.stop()
    other = await connect(second.url)
    async with asyncio.timeout(30):
        while not all(inboxes):
            await other.deliver("t", b"x")
            await asyncio.sleep(0.05)
    await until(lambda: connection.connected)


async def test_a_frozen_broker_holds_up_nothing(start_broker, connect, inbox):
    """Each of these calls would wait 9 s or more if it waited for the broker at all."""
    broker = start_broker()
    connection = await connect(broker.url)
    consumer = await connection.consume(QueueSpec("q", True), ["t"], inbox, window=1)
    connection.publish("t", b"x")
    await inbox.holds(1)
    broker.process.send_signal(signal.SIGSTOP)
    async with asyncio.timeout(7):
        reply = asyncio.create_task(connection.deliver("t", b"x"))
        for _ in range(20):
            connection.publish("t", b"x" * 1_000_000)
        connection.broadcast("t", b"card")
        inbox[0].ack()
        consumer.set_window(5)
        consumer.pause()
        await consumer.close()
        await connection.close(0.2)
    with pytest.raises(PublishError, match="closed"):
        await reply


async def test_a_silent_line_is_noticed(relay, connect, until):
    connection = await connect(relay.url, {"transport.keep-alive-interval": 200})
    relay.withhold_replies()
    await until(lambda: not connection.connected)
    relay.release_replies()
    await until(lambda: connection.connected)


async def test_open_can_be_cancelled(broker, connect, until):
    with Relay(broker.port) as relay:
        relay.withhold_replies()
        opening = asyncio.create_task(connect(relay.url))
        await until(lambda: relay.connections)
        opening.cancel()
        with pytest.raises(asyncio.CancelledError):
            await opening

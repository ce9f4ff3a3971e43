"""Publishing and receiving while the broker is well."""

import asyncio
import os
import threading
import time

import pytest

from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.mesh.solace import (
    ByteLimit,
    PublishError,
    QueueSpec,
    QueueTaken,
    receivers,
)

ANONYMOUS = QueueSpec(None, shared=False)
PROPERTIES = {
    "text": "hé ☃",
    "empty": "",
    "none": None,
    "numbers": [0, -1, 2**63 - 1, -(2**63), 2**64 - 1, 1.5],
    "flags": {"yes": True, "no": False},
    "nested": {"a": [{"b": None}, [], {}], "long": "x" * 70_000},
    "bytes": b"\0\xff",
}


def numbers(count):
    return [b"%d" % number for number in range(count)]


@pytest.mark.parametrize("scheme", ["tcp", "ws"])
async def test_a_message_arrives_as_it_was_sent(broker, connect, topic, inbox, scheme):
    connection = await connect(broker.url.replace("tcp", scheme))
    await connection.consume(ANONYMOUS, [f"{topic}/>"], inbox)
    payloads = [os.urandom(2_000_000), b"", b"{}"]
    await connection.deliver(f"{topic}/é", payloads[0], PROPERTIES)
    for payload in payloads[1:]:
        connection.publish(f"{topic}/x", payload)
    assert await inbox.holds(3) == payloads
    first, second, _ = inbox
    assert (first.topic, first.redelivered) == (f"{topic}/é", False)
    assert repr(first.properties) == repr(PROPERTIES)  # True == 1, but their reprs differ.
    assert first.sent_at == pytest.approx(time.time(), abs=60)
    assert second.properties == {}


async def test_publish_and_deliver_keep_their_order_beyond_the_window(
    broker, connect, topic, inbox
):
    connection = await connect(broker.url)
    await connection.consume(ANONYMOUS, [topic], inbox)
    for payload in numbers(1000):
        connection.publish(topic, payload)
    await connection.deliver(topic, b"last")
    assert await inbox.holds(1001) == [*numbers(1000), b"last"]


async def test_close_waits_for_receipts(broker, connect, topic, inbox):
    await (await connect(broker.url)).consume(ANONYMOUS, [topic], inbox)
    sender = await connect(broker.url)
    for payload in numbers(1000):
        sender.publish(topic, payload)
    await sender.close(30)
    assert await inbox.holds(1000) == numbers(1000)
    assert not sender.connected
    with pytest.raises(PublishError, match="closed"):
        await sender.deliver(topic, b"late")


@pytest.mark.parametrize(
    ("address", "size", "properties"),
    [
        ("t", 3_100_000, None),
        ("", 1, None),
        ("t" * 300, 1, None),
        ("a\0b", 1, None),
        ("\ud800", 1, None),
        ("t", 1, {"nested": {"big": 2**64}}),
        ("t", 1, {"set": {1}}),
        ("t", 1, {"": 1}),
    ],
    ids=["large", "no topic", "long topic", "NUL", "surrogate", "big number", "set", "no name"],
)
async def test_what_can_never_be_sent_fails_for_good(broker, connect, address, size, properties):
    connection = await connect(broker.url)
    with pytest.raises(PublishError) as refusal:
        await connection.deliver(address, b"x" * size, properties)
    assert refusal.value.permanent
    await connection.deliver("t", b"the next one goes")


async def test_a_refusal_reaches_only_its_own_sender(start_broker, connect, caplog):
    connection = await connect(start_broker(refuse_publish=["no"], refuse_count=2).url)
    connection.publish("no", b"private")
    outcomes = await asyncio.gather(
        *(connection.deliver(topic, b"x") for topic in ("yes", "no", "yes")), return_exceptions=True
    )
    assert [type(each) for each in outcomes] == [type(None), PublishError, type(None)]
    assert not outcomes[1].permanent
    assert "Dropped a message to 'no'" in caplog.text
    assert "private" not in caplog.text
    await connection.deliver("no", b"again")


async def test_the_window_bounds_unacknowledged_messages(broker, connect, topic, inbox, catch_up):
    connection = await connect(broker.url)
    consumer = await connection.consume(QueueSpec(topic, shared=True), [topic], inbox, window=2)
    await asyncio.gather(*(connection.deliver(topic, payload) for payload in numbers(400)))

    async def settles_at(count):
        await inbox.holds(count)
        await catch_up(connection)
        assert len(inbox) == count

    await settles_at(2)
    inbox[0].ack()
    inbox[0].ack()
    await settles_at(3)
    consumer.set_window(5)
    await settles_at(6)
    consumer.set_window(1)
    for message in inbox[:5]:
        message.ack()
    await settles_at(6)
    inbox[5].ack()
    await settles_at(7)
    consumer.set_window(0)
    await settles_at(400)


async def test_the_flow_stops_by_bytes_and_knows_which_messages_may_have_waited(
    broker, connect, topic, inbox, catch_up
):
    connection, room = await connect(broker.url), [2500]

    def take(message):
        room[0] -= len(message.payload)
        inbox(message)

    limit = ByteLimit(lambda: room[0], in_transit=2)
    consumer = await connection.consume(ANONYMOUS, [topic], take, byte_limit=limit)
    payloads = [b"%1000d" % number for number in range(40)]
    await asyncio.gather(*(connection.deliver(topic, payload) for payload in payloads))
    await inbox.holds(3)
    await catch_up(connection)
    assert len(inbox) == 3 and len(consumer._inbox) <= 2
    room[0] = 10**6
    consumer.set_window(0)
    await inbox.holds(40)
    assert [message.payload for message in inbox] == payloads
    assert all(message.may_have_waited for message in inbox[3:])
    await asyncio.sleep(0.3)
    await connection.deliver(topic, b"fresh")
    await inbox.holds(41)
    assert not inbox[-1].may_have_waited


async def test_taking_the_rest_lifts_the_window_for_good(broker, connect, topic, inbox):
    connection = await connect(broker.url)
    consumer = await connection.consume(ANONYMOUS, [topic], inbox, window=1)
    await asyncio.gather(*(connection.deliver(topic, payload) for payload in numbers(400)))
    await inbox.holds(1)
    consumer.take_the_rest()
    consumer.set_window(1)
    assert await inbox.holds(400) == numbers(400)
    await consumer.wait_for_the_rest()


async def test_a_closed_subscriber_leaves_the_topic_to_the_next(broker, connect, topic, new_inbox):
    connection, first, second = await connect(broker.url), new_inbox(), new_inbox()
    await (await connection.subscribe([topic], first)).close()
    await connection.deliver(topic, b"unheard")
    await connection.subscribe([topic], second)
    await connection.deliver(topic, b"heard")
    await second.holds(1)
    assert not first and [message.payload for message in second] == [b"heard"]


async def test_a_closed_consumer_gives_back_only_what_it_did_not_acknowledge(
    broker, connect, topic, inbox, new_inbox
):
    connection, queue = await connect(broker.url), QueueSpec(topic, shared=True)
    consumer = await connection.consume(queue, [topic], inbox)
    for payload in (b"done", b"unfinished"):
        connection.publish(topic, payload)
    await inbox.holds(2)
    consumer.pause()
    await connection.deliver(topic, b"later")
    inbox[0].ack()
    await consumer.close()
    inbox[1].ack()
    assert connection.connected
    await connection.consume(queue, [topic], heir := new_inbox())
    assert await heir.holds(2) == [b"unfinished", b"later"]
    assert heir[0].redelivered
    assert len(inbox) == 2


async def test_what_a_paused_consumer_gives_back_comes_again_in_order(
    broker, connect, topic, inbox
):
    connection = await connect(broker.url)
    consumer = await connection.consume(QueueSpec(topic, shared=True), [topic], inbox, window=3)
    for payload in (b"kept", b"1", b"2", b"3"):
        await connection.deliver(topic, payload)
    await inbox.holds(3)
    consumer.pause()
    for message in inbox[1:]:
        message.give_back()
    await connection.deliver(topic, b"4")
    assert len(inbox) == 3
    consumer.resume()
    assert (await inbox.holds(5))[3:] == [b"1", b"2"]
    inbox[3].ack()
    assert (await inbox.holds(6))[5] == b"3"
    assert inbox[3].redelivered and inbox[3].may_have_waited


async def test_closing_the_connection_sends_pending_acknowledgements(
    broker, connect, topic, inbox, new_inbox
):
    first, second = await connect(broker.url), await connect(broker.url)
    await first.consume(queue := QueueSpec(topic, shared=True), [topic], inbox)
    for payload in (b"done", b"unfinished"):
        second.publish(topic, payload)
    await inbox.holds(2)
    inbox[0].ack()
    await first.close()
    inbox[1].ack()
    await second.consume(queue, [topic], heir := new_inbox())
    assert await heir.holds(1) == [b"unfinished"]


async def test_a_failing_callback_does_not_stop_the_flow(broker, connect, topic, inbox, caplog):
    def fragile(message):
        inbox(message)
        raise RuntimeError("oops")

    connection = await connect(broker.url)
    await connection.consume(ANONYMOUS, [topic], fragile)
    for payload in numbers(3):
        connection.publish(topic, payload)
    assert await inbox.holds(3) == numbers(3)
    assert "oops" in caplog.text


async def test_a_temporary_queue_has_one_holder(broker, connect, topic, inbox):
    queue = QueueSpec(topic, shared=False)
    holder = await (await connect(broker.url)).consume(queue, [topic], inbox)
    second = await connect(broker.url)
    with pytest.raises(QueueTaken, match=topic):
        await second.consume(queue, [topic], inbox)
    assert second.connected
    await holder.close()
    await second.consume(queue, [topic], inbox)


async def test_a_provisioned_queue_needs_no_other_right(start_broker, connect, inbox, caplog):
    connection = await connect(start_broker(queues={"q": ["t"]}, forbid_queues="all").url)
    await connection.consume(QueueSpec("q", shared=True), ["t"], inbox)
    connection.publish("t", b"x")
    assert await inbox.holds(1) == [b"x"]
    assert "May not subscribe the queue 'q' to 't'" in caplog.text
    for queue in (QueueSpec("missing", shared=True), ANONYMOUS):
        with pytest.raises(SetupError, match="SAM_QUEUE_NAME"):
            await connection.consume(queue, ["t"], inbox)


async def test_subscriptions_are_filtered_before_the_loop(broker, connect, topic, inbox, new_inbox):
    threads = set()

    def only(payload):
        threads.add(threading.current_thread())
        return payload != b"no"

    connection = await connect(broker.url)
    await connection.subscribe([f"{topic}/a", f"{topic}/a*"], inbox, only)
    await connection.subscribe([f"{topic}/b"], other := new_inbox())
    connection.broadcast(f"{topic}/b", b"card", {"n": 1})
    for payload in (b"no", b"one", b"two"):
        connection.publish(f"{topic}/a", payload)
    assert await inbox.holds(2) == [b"one", b"two"]
    assert await other.holds(1) == [b"card"]
    assert other[0].properties == {"n": 1}
    assert threading.current_thread() not in threads
    inbox[0].ack()


async def test_direct_messages_are_dropped_while_the_loop_lags(
    broker, connect, topic, inbox, monkeypatch
):
    monkeypatch.setattr(receivers, "MAX_DIRECT_BYTES", 5000)
    connection, arrived = await connect(broker.url), threading.Event()
    await connection.subscribe([topic], inbox, lambda data: data != b"end" or arrived.set())
    for payload in (*numbers(50), b"end"):
        connection.publish(topic, payload)
    assert arrived.wait(30)
    await inbox.holds(1)
    connection.publish(topic, b"after")
    assert await inbox.holds(4) == [*numbers(3), b"after"]

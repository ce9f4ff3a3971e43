"""Memory stays bounded, and a client that misbehaves harms only itself."""

import pytest
from solace.messaging.resources.queue import Queue
from solace.messaging.resources.topic import Topic

from solace_agent_mesh_langgraph.devbroker import clients, listener, queues, router
from solace_agent_mesh_langgraph.devbroker.wire import (
    FIXED,
    Arg,
    Kind,
    Op,
    control_frame,
    flow_frame,
    flow_params,
    param,
)
from tests.runtime.devbroker.lab import SHARED, TEMPORARY, Events, read, refused, send, take, until
from tests.runtime.devbroker.raw_client import (
    RawClient,
    direct_message,
    login,
    open_publisher,
    queue_request,
    subscribe,
)

MEGABYTE = bytes(1_000_000)
UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: x\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)
BAD_INPUT = {
    "noise": b"\xff" * 40,
    "plain HTTP": b"GET / HTTP/1.1\r\nHost: x\r\n\r\n",
    "endless HTTP header": b"GET / HTTP/1.1\r\nHost: " + b"x" * 70_000,
    "bad host": UPGRADE.replace(b"Host: x", b"Host: \xff"),
    "no login": subscribe(b"t"),
    "large frame before login": FIXED.pack(0x030C0001, 12, 70_000),
    "frame over the size limit": login() + FIXED.pack(0x030D0001, 12, 31_000_000),
    "large control frame": login() + subscribe(b"t" * 70_000),
    "header longer than frame": login() + FIXED.pack(0x030D0001, 99, 12),
    "unknown kind": login() + control_frame(1, body=bytes(6)),
    "empty control frame": login() + control_frame(Kind.FLOW),
    "parameter past the end": login() + control_frame(Kind.DATA, b"\x18\x40t"),
    "missing parameter": login() + flow_frame(Op.UNBIND, b""),
}


def logged_in(lab):
    client = lab.enter_context(RawClient(lab.port))
    assert client.ask(login()) == "OK"
    return client


def test_bad_input_drops_only_its_sender(lab):
    bystander = logged_in(lab)
    for name, data in BAD_INPUT.items():
        with RawClient(lab.port) as client:
            client.settimeout(5)  # less than the time allowed for a login
            client.sendall(data)
            assert client.is_dropped(), name
    assert bystander.ask(subscribe(b"t")) == "OK"


def test_a_bad_websocket_frame_drops_its_sender(lab):
    with RawClient(lab.port) as client:
        client.settimeout(5)
        client.sendall(UPGRADE)
        assert client.recv(1000).startswith(b"HTTP/1.1 101")
        client.sendall(b"\xff" * 40)
        assert client.is_dropped()


def test_a_connection_must_log_in_soon(lab, monkeypatch):
    monkeypatch.setattr(listener, "LOGIN_SECONDS", 0.05)
    with RawClient(lab.port) as idler:
        assert idler.is_dropped()


def test_a_newer_connection_takes_over_a_client_name(lab):
    with RawClient(lab.port) as old, RawClient(lab.port) as new:
        assert old.ask(login(b"name")) == new.ask(login(b"name")) == "OK"
        assert old.is_dropped()
        assert new.ask(subscribe(b"t")) == "OK"


def test_a_backlog_of_20_000_fits_and_drains_in_order(lab):
    lab.start(queues={"q": ["t"]})
    backlog = [b"%01000d" % number for number in range(20_000)]
    client = logged_in(lab)
    client.sendall(b"".join(direct_message(b"t", body) for body in backlog))
    assert client.ask(queue_request(Op.BIND, b"q")) == "OK"
    flow = param(Arg.FLOW, dict(flow_params(client.reply.body))[Arg.FLOW])
    everything = b"\xff" * 8
    ack = flow + param(Arg.LAST_ACKED, everything) + param(Arg.SETTLE, bytes(8) + everything)
    received = []
    while frames := client.catch_up():
        received += [frame.body for frame in frames]
        client.sendall(flow_frame(Op.ACK, b"", ack))
    assert received == backlog


def test_a_full_queue_rejects_until_messages_are_settled(lab):
    lab.start(queue_quota=25_000)
    receiver, watcher, publisher = lab.consumer(SHARED, "t"), lab.subscriber("t"), lab.publisher()
    send(publisher, "t", "a" * 10_000, "b" * 10_000)
    with refused("Spool Over Quota"):
        send(publisher, "t", "c" * 10_000)
    take(receiver, 2, ack=True)
    receiver.terminate(0)
    send(publisher, "t", "d" * 10_000, "e" * 10_000)
    assert [text[0] for text in read(watcher, 4)] == ["a", "b", "d", "e"]


def test_all_queues_share_a_quota_and_a_deleted_one_frees_its_part(lab):
    lab.start(total_quota=25_000)
    first, publisher = lab.consumer(TEMPORARY, "a"), lab.publisher()
    second = lab.consumer(Queue.non_durable_exclusive_queue(), "b")
    send(publisher, "a", "x" * 20_000)
    with refused("Spool Over Quota"):
        send(publisher, "b", "y" * 20_000)
    take(first)
    first.terminate(0)
    send(publisher, "b", "z" * 20_000)
    assert read(second) == ["z" * 20_000]


def test_empty_direct_messages_fill_a_queue_and_are_then_discarded(lab):
    lab.start(queues={"q": ["t"]}, queue_quota=4_100)
    client = logged_in(lab)
    client.sendall(direct_message(b"t", b"") * 100)
    assert client.ask(queue_request(Op.BIND, b"q")) == "OK"
    assert len(client.catch_up()) == 10


def test_the_message_size_limit_is_announced_and_enforced(lab):
    lab.start(max_message_size=2_000)
    watcher, publisher, events = lab.subscriber("t"), lab.publisher(), Events()
    publisher.set_message_publish_receipt_listener(events)
    publisher.publish("x" * 3_000, Topic.of("t"))
    until(lambda: events.receipts)
    assert events.receipts[0].exception
    careless = logged_in(lab)
    careless.sendall(direct_message(b"t", bytes(3_000)))
    careless.catch_up()
    publisher.publish("x" * 1_000, Topic.of("t"))
    assert read(watcher) == ["x" * 1_000]


def test_a_slow_subscriber_misses_messages_and_then_recovers(lab):
    slow, publisher = logged_in(lab), logged_in(lab)
    slow.ask(subscribe(b"t"))
    for _ in range(60):
        publisher.sendall(direct_message(b"t", MEGABYTE))
    publisher.catch_up()
    assert 16 <= len(slow.catch_up()) < 40
    publisher.sendall(direct_message(b"t", b"again"))
    assert slow.next_frame().body == b"again"


def test_a_slow_consumer_misses_nothing(lab):
    lab.start(queues={"q": ["t"]})
    slow, publisher = logged_in(lab), logged_in(lab)
    slow.ask(queue_request(Op.BIND, b"q"))
    for _ in range(60):
        publisher.sendall(direct_message(b"t", MEGABYTE))
    publisher.catch_up()
    assert all(slow.next_frame().body == MEGABYTE for _ in range(60))


def test_a_client_that_never_reads_its_replies_is_dropped(lab, caplog):
    lab.start(max_message_size=1_000)
    client = logged_in(lab)
    with pytest.raises(ConnectionError):
        for _ in range(1_500):
            client.sendall(subscribe(b"t" * 60_000))  # the refusal repeats the request
    assert "does not read" in caplog.text


def test_topics_have_at_most_250_bytes(lab):
    client = logged_in(lab)
    assert client.ask(subscribe(b"t" * 251)) == "Topic Parse Error"
    assert client.ask(subscribe(b"t" * 249 + b"*")) == "OK"
    client.sendall(direct_message(b"t" * 251, b"long") + direct_message(b"t" * 250, b"fits"))
    assert [frame.body for frame in client.catch_up()] == [b"fits"]


@pytest.mark.parametrize(
    ("module", "limit", "make_request"),
    [
        (queues, "MAX_SUBSCRIPTIONS", subscribe),
        (router, "MAX_QUEUES", lambda name: queue_request(Op.CREATE_QUEUE, name)),
        (clients, "MAX_CONSUMERS", lambda name: queue_request(Op.BIND, b"#P2P/QTMP/" + name)),
    ],
)
def test_counts_are_limited(lab, monkeypatch, module, limit, make_request):
    monkeypatch.setattr(module, limit, 2)
    client = logged_in(lab)
    accepted = [client.ask(make_request(name)) == "OK" for name in (b"a", b"b", b"c")]
    assert accepted == [True, True, False]


def test_connections_are_limited(lab, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 1)
    first = logged_in(lab)
    with pytest.raises(ConnectionError):
        logged_in(lab)
    assert first.ask(subscribe(b"t")) == "OK"


def test_the_oldest_publisher_flow_is_forgotten(lab, monkeypatch):
    monkeypatch.setattr(clients, "MAX_PUBLISHER_FLOWS", 2)
    client, names = logged_in(lab), []
    for _ in range(3):
        client.ask(open_publisher())
        names.append(dict(flow_params(client.reply.body))[Arg.FLOW_NAME])
    assert [client.ask(open_publisher(name)) for name in names] == ["Unknown Flow Name", "OK", "OK"]

"""Cut lines, silent peers and restarts."""

import signal
import subprocess
import sys
import time

from solace.messaging.resources.queue import Queue
from solace.messaging.resources.topic_subscription import TopicSubscription

from tests.runtime.devbroker.lab import (
    KEEPALIVE_MS,
    SHARED,
    TEMPORARY,
    Events,
    is_quiet,
    numbers,
    read,
    refused,
    send,
    take,
    texts,
    until,
)
from tests.support import ROOT

CONSUMER = """
import sys
from tests.runtime.devbroker.lab import KEEPALIVE_MS, SHARED, Lab, read
lab = Lab(int(sys.argv[1]))
receiver = lab.consumer(SHARED, service=lab.connect(**{KEEPALIVE_MS: 1000}))
print(*read(receiver), flush=True)
sys.stdin.read()
"""


def watch(service):
    events = Events()
    service.add_reconnection_listener(events)
    return events.reconnected


def test_keepalives_are_answered(lab):
    relay = lab.relay()
    reconnected = watch(lab.connect(via=relay, **{KEEPALIVE_MS: 200}))
    assert not reconnected.wait(1.2)
    relay.withhold_replies()
    until(lambda: relay.connections > 1)
    relay.cut()


def test_a_frozen_consumer_is_dropped_while_a_busy_one_stays(lab, caplog):
    lab.start(queues={"q": ["t"]}, missed_keepalives=2)
    listener = lab.connect(**{KEEPALIVE_MS: 1000})
    lab.subscriber("chatter", listener)  # it only receives, so its keep-alives are all we hear
    publisher = lab.publisher()
    send(publisher, "t", "work")
    with subprocess.Popen(
        [sys.executable, "-c", CONSUMER, str(lab.port)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=ROOT,
    ) as frozen:
        try:
            assert frozen.stdout.readline() == b"work\n"
            frozen.send_signal(signal.SIGSTOP)
            heir = lab.consumer(SHARED)
            until(lambda: send(publisher, "chatter", "x") or heir.receiver_queue.qsize())
        finally:
            frozen.kill()
    (again,) = take(heir)
    assert texts([again]) == ["work"]
    assert again.is_redelivered()
    assert caplog.text.count("missed its keep-alives") == 1


def test_a_lost_consumers_messages_go_to_another(lab):
    relay = lab.relay()
    doomed = lab.consumer(SHARED, "t", lab.connect(via=relay))
    send(lab.publisher(), "t", *numbers(5))
    assert not any(message.is_redelivered() for message in take(doomed, 5))
    heir = lab.consumer(SHARED)
    relay.close()
    again = take(heir, 5)
    assert texts(again) == numbers(5)
    assert all(message.is_redelivered() for message in again)


def test_the_client_batches_acks_so_a_cut_can_lose_one(lab):
    relay, publisher = lab.relay(), lab.publisher()
    receiver = lab.consumer(SHARED, "t", lab.connect(via=relay))
    # Its timer flushes acks about once a second, and may fall between the ack and the cut.
    for attempt in numbers(5):
        send(publisher, "t", attempt)
        assert read(receiver, ack=True) == [attempt]
        relay.cut(refuse_for=60)
        other = lab.consumer(SHARED)
        if message := other.receive_message(2000):
            break
        other.terminate(0)
        relay.accept()
    assert texts([message]) == [attempt]


def test_a_temporary_queue_and_subscriptions_survive_a_cut(lab):
    relay = lab.relay()
    service = lab.connect(via=relay)
    reconnected, temporary = watch(service), lab.consumer(TEMPORARY, "t", service)
    direct, publisher = lab.subscriber("t", service), lab.publisher(service)
    send(publisher, "t", "before")
    (before,) = take(temporary)
    relay.cut(refuse_for=0.2)
    until(reconnected.is_set)
    temporary.ack(before)
    send(publisher, "t", "after")
    assert read(direct, 2) == ["before", "after"]
    assert read(temporary) == ["after"]


def test_a_temporary_queue_ends_when_its_client_stays_away(lab):
    lab.start(linger=0.05)
    relay, publisher = lab.relay(), lab.publisher()
    lab.consumer(TEMPORARY, service=lab.connect(via=relay))
    send(publisher, "#P2P/QTMP/v:local/q", "x")
    relay.close()
    with refused("Queue Not Found"):
        for _ in range(1000):
            send(publisher, "#P2P/QTMP/v:local/q", "x")
            time.sleep(0.02)


def test_a_shared_queue_redelivers_after_a_cut(lab):
    relay = lab.relay()
    service = lab.connect(via=relay)
    reconnected, receiver = watch(service), lab.consumer(SHARED, "t", service)
    send(lab.publisher(), "t", "x")
    (stale,) = take(receiver)
    relay.cut()
    until(reconnected.is_set)
    receiver.ack(stale)  # no error, and no effect
    assert take(receiver)[0].is_redelivered()


def test_after_a_restart_queues_are_lost_and_the_client_does_not_say(lab):
    service = lab.connect()
    reconnected, temporary = watch(service), lab.consumer(TEMPORARY, "t", service)
    durable = lab.consumer(Queue.durable_exclusive_queue("d"), "t", service)
    direct, publisher = lab.subscriber("t", service), lab.publisher(service)
    send(publisher, "t", "before")
    assert [read(each) for each in (temporary, durable, direct)] == [["before"]] * 3
    lab.start()
    until(reconnected.is_set)
    send(publisher, "t", "after")
    assert read(direct) == ["after"]

    subscription = TopicSubscription.of("t")
    temporary.add_subscription(subscription)  # the client thinks it has it, and sends nothing
    send(publisher, "t", "lost")
    temporary.remove_subscription(subscription)
    temporary.add_subscription(subscription)
    send(publisher, "t", "again")
    assert read(temporary) == ["again"]

    assert durable.is_running()
    assert is_quiet(durable)
    with refused("UNKNOWN_QUEUE_NAME"):
        durable.add_subscription(TopicSubscription.of("z"))

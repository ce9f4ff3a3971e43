"""Topics, direct messages, and what a publisher hears back."""

import os

from solace.messaging.resources.topic import Topic
from solace.messaging.resources.topic_subscription import TopicSubscription

from tests.runtime.devbroker.lab import (
    TEMPORARY,
    Events,
    is_quiet,
    numbers,
    read,
    refused,
    send,
    take,
    until,
)


def test_wildcards(lab):
    topics = ["a", "a/b", "a/bc", "a/b/c", "a/x/c", "z/b", "a.b"]
    expected = {
        "a/*": ["a/b", "a/bc"],
        "a/b*": ["a/b", "a/bc"],
        "a/*/c": ["a/b/c", "a/x/c"],
        "a/>": ["a/b", "a/bc", "a/b/c", "a/x/c"],
        "a.b": ["a.b"],
        ">": topics,
    }
    receivers = {pattern: lab.subscriber(pattern) for pattern in expected}
    publisher = lab.direct_publisher()
    for topic in topics:
        publisher.publish(topic, Topic.of(topic))
    for pattern, receiver in receivers.items():
        messages = take(receiver, len(expected[pattern]))
        assert [message.get_destination_name() for message in messages] == expected[pattern]
    receivers[">"].remove_subscription(TopicSubscription.of(">"))
    publisher.publish("x", Topic.of("q"))
    assert all(map(is_quiet, receivers.values()))


def test_properties_and_binary_payloads_arrive_unchanged(lab):
    receivers = lab.subscriber("p"), lab.consumer(TEMPORARY, "p")
    payload = bytearray(range(256)) * 5
    properties = {"s": "hé", "n": 7, "f": 1.5, "b": True, "d": {"x": {"y": ["z", 1]}, "e": None}}
    for publisher in (lab.direct_publisher(), lab.publisher()):
        publisher.publish(payload, Topic.of("p"), additional_message_properties=properties)
        for receiver in receivers:
            (message,) = take(receiver)
            assert message.get_payload_as_bytes() == payload
            assert message.get_properties() == properties


def test_a_shared_subscription_takes_turns(lab):
    receivers = [lab.subscriber("s/>", share="g") for _ in range(2)]
    send(lab.publisher(), "s/1", *numbers(10))
    assert [read(receiver, 5) for receiver in receivers] == [numbers(10)[::2], numbers(10)[1::2]]


def test_receipts_come_in_order_beyond_the_window(lab):
    receiver, publisher, events = lab.consumer(TEMPORARY, "r"), lab.publisher(), Events()
    publisher.set_message_publish_receipt_listener(events)
    for text in numbers(600):
        publisher.publish(text, Topic.of("r"), user_context=text)
    until(lambda: len(events.receipts) == 600)
    assert [each.user_context for each in events.receipts if not each.exception] == numbers(600)
    assert read(receiver, 600, ack=True) == numbers(600)


def test_a_missing_queue_rejects_but_an_unheard_topic_does_not(lab):
    publisher = lab.publisher()
    with refused("Queue Not Found"):
        send(publisher, "#P2P/QUE/missing", "x")
    send(publisher, "nobody/listens", "x")


def test_a_publisher_resumes_after_a_cut_without_loss_or_repeat(lab):
    relay, watcher = lab.relay(), lab.subscriber("w")
    publisher = lab.publisher(lab.connect(via=relay))
    relay.withhold_replies()
    for text in numbers(400):
        publisher.publish(text, Topic.of("w"))
    assert read(watcher, 255) == numbers(255)
    assert is_quiet(watcher)
    relay.cut()
    assert read(watcher, 145) == numbers(400)[255:]


def test_the_largest_messages(lab):
    lab.start(max_message_size=30_000_000)
    receiver, publisher, events = lab.consumer(TEMPORARY, "t"), lab.publisher(), Events()
    payload = bytearray(os.urandom(25_000_000))
    send(publisher, "t", payload, "next")
    assert take(receiver)[0].get_payload_as_bytes() == payload
    assert read(receiver) == ["next"]
    publisher.set_message_publish_receipt_listener(events)
    publisher.publish(bytearray(31_000_000), Topic.of("t"))
    until(lambda: events.receipts)
    assert events.receipts[0].exception


def test_a_topic_can_be_refused(lab):
    lab.start(refuse_publish=["no/>"])
    watcher, publisher = lab.subscriber(">"), lab.publisher()
    for _ in range(3):
        with refused("Publish ACL Denied"):
            send(publisher, "no/way", "x")
    send(publisher, "yes", "passed")
    assert read(watcher) == ["passed"]


def test_refusing_the_first_few_fails_just_their_receipts(lab):
    lab.start(refuse_publish=["no"], refuse_count=2)
    watcher, publisher, events = lab.subscriber(">"), lab.publisher(), Events()
    publisher.set_message_publish_receipt_listener(events)
    for number, topic in enumerate(["yes", "no", "yes", "no", "no", "yes"]):
        publisher.publish(str(number), Topic.of(topic), user_context=str(number))
    until(lambda: len(events.receipts) == 6)
    assert [each.user_context for each in events.receipts if each.exception] == ["1", "3"]
    assert read(watcher, 4) == ["0", "2", "4", "5"]

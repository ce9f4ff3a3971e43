"""Temporary and durable queues: delivery, settlement and rights."""

import contextlib
import time

import pytest
from solace.messaging.config.message_acknowledgement_configuration import Outcome
from solace.messaging.config.solace_properties.message_properties import PERSISTENT_TIME_TO_LIVE
from solace.messaging.resources.queue import Queue
from solace.messaging.resources.topic import Topic
from solace.messaging.resources.topic_subscription import TopicSubscription

from tests.runtime.devbroker.lab import (
    EXCLUSIVE,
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


@pytest.mark.parametrize("name", ["named/q", None])
def test_a_temporary_queue_follows_its_subscriptions(lab, name):
    receiver = lab.consumer(Queue.non_durable_exclusive_queue(name), "t/*")
    receiver.add_subscription(TopicSubscription.of("t/*"))  # twice is no error
    publisher = lab.publisher()
    send(publisher, "t/1", "persistent")
    lab.direct_publisher().publish("direct", Topic.of("t/2"))
    assert read(receiver, 2, ack=True) == ["persistent", "direct"]
    receiver.remove_subscription(TopicSubscription.of("t/*"))
    send(publisher, "t/1", "unheard")
    assert is_quiet(receiver)


def test_a_temporary_queue_has_one_receiver_and_ends_with_it(lab):
    first = lab.consumer(TEMPORARY, "t")
    with refused("MAX_CLIENTS_FOR_QUEUE"):
        lab.consumer(TEMPORARY)
    first.terminate(0)
    second = lab.consumer(TEMPORARY)
    send(lab.publisher(), "t", "x")
    assert is_quiet(second)


def test_only_unacknowledged_messages_come_again(lab):
    publisher = lab.publisher()
    auto = lab.consumer(EXCLUSIVE, "t", configure=lambda b: b.with_message_auto_acknowledgement())
    send(publisher, "t", "a", "b")
    assert read(auto, 2) == ["a", "b"]
    auto.terminate(0)
    manual = lab.consumer(EXCLUSIVE)
    send(publisher, "t", "c", "d", "e")
    c, _, e = take(manual, 3)
    manual.ack(e)
    manual.ack(c)
    manual.terminate(0)
    send(publisher, "t", "f")
    again = take(lab.consumer(EXCLUSIVE), 2)
    assert texts(again) == ["d", "f"]
    assert [message.is_redelivered() for message in again] == [True, False]


def test_a_missing_queue_cannot_be_bound(lab):
    with refused("UNKNOWN_QUEUE_NAME"):
        lab.consumer(EXCLUSIVE, create=False)


def test_an_exclusive_queue_fails_over(lab):
    events, first = Events(), lab.consumer(EXCLUSIVE, "t")
    second = lab.consumer(
        EXCLUSIVE, configure=lambda builder: builder.with_activation_passivation_support(events)
    )
    send(lab.publisher(), "t", *numbers(4))
    assert read(first, 4) == numbers(4)
    assert is_quiet(second)
    assert not events.states
    first.terminate(0)
    assert read(second, 4) == numbers(4)
    until(lambda: events.states == ["ACTIVE"])


def test_a_shared_queue_deals_to_all_its_consumers(lab):
    receivers = [lab.consumer(SHARED, "t") for _ in range(3)]
    publisher = lab.publisher()
    send(publisher, "t", *numbers(30))
    shares = [text for receiver in receivers for text in read(receiver, 10)]
    assert sorted(shares, key=int) == numbers(30)


def test_failed_comes_back_up_to_the_limit_and_rejected_does_not(lab):
    receiver, publisher = lab.consumer(SHARED, "t", ENDPOINT_MAXMSG_REDELIVERY="2"), lab.publisher()
    send(publisher, "t", "reject", "fail")
    rejected, failed = take(receiver, 2)
    receiver.settle(rejected, Outcome.REJECTED)
    for _ in range(2):
        receiver.settle(failed, Outcome.FAILED)
        (failed,) = take(receiver)
        assert texts([failed]) == ["fail"]
        assert failed.is_redelivered()
    receiver.settle(failed, Outcome.FAILED)
    receiver.terminate(0)
    send(publisher, "t", "next")
    assert read(lab.consumer(SHARED)) == ["next"]


def test_a_paused_receiver_closes_its_window_and_loses_nothing(lab):
    receiver = lab.consumer(SHARED, "t")
    receiver.pause()
    send(lab.publisher(), "t", *numbers(600))
    until(lambda: receiver.receiver_queue.qsize() >= 50)
    assert is_quiet(receiver)
    assert receiver.receiver_queue.qsize() < 400
    receiver.resume()
    assert read(receiver, 600) == numbers(600)


@pytest.mark.parametrize("side", ["client", "broker"])
def test_unacknowledged_messages_can_be_bounded(lab, side):
    lab.start(max_unacked=4 if side == "broker" else 10_000)
    flow = {"FLOW_MAX_UNACKED_MESSAGES": "4"} if side == "client" else None
    slow = lab.consumer(SHARED, "t", flow=flow)
    send(lab.publisher(), "t", *numbers(9))
    held = take(slow, 4)
    assert is_quiet(slow)
    slow.ack(held[0])
    assert read(slow) == ["4"]
    assert is_quiet(slow)
    assert read(lab.consumer(SHARED, flow=flow), 4) == numbers(9)[5:]


@pytest.mark.parametrize(
    ("queue_respects", "broker_respects", "expected"),
    [("0", False, ["short", "long"]), ("1", False, ["long"]), ("0", True, ["long"])],
)
def test_time_to_live(lab, queue_respects, broker_respects, expected):
    lab.start(respect_ttl=broker_respects)
    lab.consumer(EXCLUSIVE, "t", ENDPOINT_RESPECTS_MSG_TTL=queue_respects).terminate(0)
    publisher = lab.publisher()
    for text, ttl in (("short", 10), ("long", 600_000)):
        send(publisher, "t", text, additional_message_properties={PERSISTENT_TIME_TO_LIVE: ttl})
    time.sleep(0.02)
    assert read(lab.consumer(EXCLUSIVE), len(expected)) == expected


def test_a_provisioned_queue_works_without_other_rights(lab):
    lab.start(queues={"q": ["a/>", "b"]}, forbid_queues="durable")
    publisher = lab.publisher()
    send(publisher, "a/1", "first")
    send(publisher, "b", "second")
    with refused("PERMISSION_NOT_ALLOWED"):
        lab.consumer(Queue.durable_non_exclusive_queue("other"))
    receiver = lab.consumer(SHARED, create=False)
    assert read(receiver, 2) == ["first", "second"]
    with refused("PERMISSION_NOT_ALLOWED"):
        receiver.add_subscription(TopicSubscription.of("c"))
    temporary = lab.consumer(TEMPORARY, "c")
    send(publisher, "c", "third")
    assert read(temporary) == ["third"]


def test_temporary_queues_can_be_forbidden_too(lab):
    lab.start(forbid_queues="all")
    with refused("PERMISSION_NOT_ALLOWED"):
        lab.consumer(TEMPORARY)


@pytest.mark.parametrize(("permission", "may_subscribe"), [("c", False), ("m", True)])
def test_other_users_have_the_permission_that_the_creator_gave(lab, permission, may_subscribe):
    lab.consumer(SHARED, None, lab.connect(login=("ann", "x")), ENDPOINT_PERMISSION=permission)
    service = lab.connect(login=("bob", "x"))
    receiver = lab.consumer(SHARED, None, service, create=False)
    with contextlib.nullcontext() if may_subscribe else refused("Permission Not Allowed"):
        receiver.add_subscription(TopicSubscription.of("t"))

"""A broker in a thread, and real Solace clients for it."""

import asyncio
import contextlib
import sys
import threading
import time

import pytest
from solace.messaging.config.message_acknowledgement_configuration import Outcome
from solace.messaging.config.missing_resources_creation_configuration import (
    MissingResourcesCreationStrategy,
)
from solace.messaging.config.receiver_activation_passivation_configuration import (
    ReceiverStateChangeListener,
)
from solace.messaging.config.retry_strategy import RetryStrategy
from solace.messaging.config.transport_security_strategy import TLS
from solace.messaging.errors.pubsubplus_client_error import PubSubPlusClientError
from solace.messaging.messaging_service import MessagingService, ReconnectionListener
from solace.messaging.publisher.persistent_message_publisher import MessagePublishReceiptListener
from solace.messaging.resources.queue import Queue
from solace.messaging.resources.share_name import ShareName
from solace.messaging.resources.topic import Topic
from solace.messaging.resources.topic_subscription import TopicSubscription

from solace_agent_mesh_langgraph.devbroker import DevBroker
from tests.support.broker import Relay, free_port

PATIENCE_MS = 20_000
KEEPALIVE_MS = "solace.messaging.transport.keep-alive-interval"
SHARED = Queue.durable_non_exclusive_queue("q")
EXCLUSIVE = Queue.durable_exclusive_queue("q")
TEMPORARY = Queue.non_durable_exclusive_queue("q")


class Events(ReconnectionListener, MessagePublishReceiptListener, ReceiverStateChangeListener):
    def __init__(self):
        self.reconnected = threading.Event()
        self.receipts = []
        self.states = []

    def on_reconnected(self, service_event):
        self.reconnected.set()

    def on_publish_receipt(self, publish_receipt):
        self.receipts.append(publish_receipt)

    def on_change(self, old_state, new_state, change_time_stamp):
        self.states.append(new_state.name)


class Lab(contextlib.ExitStack):
    def __init__(self, port=None):
        super().__init__()
        self.port = port or free_port()
        self._broker = self.enter_context(contextlib.ExitStack())

    def start(self, **options):
        """Start the broker, in place of the one that runs."""
        self._broker.close()
        self._broker.enter_context(_in_thread(DevBroker(port=self.port, **options)))

    def relay(self):
        return self.enter_context(Relay(self.port))

    def connect(
        self, scheme="tcp", *, via=None, login=("default", "default"), trust=None, auth=None, **more
    ):
        properties = {
            "solace.messaging.transport.host": f"{scheme}://127.0.0.1:{(via or self).port}",
            "solace.messaging.service.vpn-name": "default",
            "solace.messaging.authentication.basic.username": login[0],
            "solace.messaging.authentication.basic.password": login[1],
        }
        builder = (
            MessagingService.builder()
            .from_properties(properties | more)
            .with_connection_retry_strategy(RetryStrategy.never_retry())
            .with_reconnection_retry_strategy(RetryStrategy.parametrized_retry(200, 100))
        )
        if trust:
            tls = TLS.create().with_certificate_validation(False, True, str(trust))
            builder.with_transport_security_strategy(tls)
        if auth:
            builder.with_authentication_strategy(auth)
        service = builder.build()
        service.connect()
        self.callback(_quietly, service.disconnect)
        return service

    def publisher(self, service=None):
        builder = (service or self.connect()).create_persistent_message_publisher_builder()
        return self._started(builder.build())

    def direct_publisher(self, service=None):
        builder = (service or self.connect()).create_direct_message_publisher_builder()
        return self._started(builder.build())

    def subscriber(self, topic, service=None, share=None):
        builder = (service or self.connect()).create_direct_message_receiver_builder()
        builder.with_subscriptions([TopicSubscription.of(topic)])
        return self._started(builder.build(ShareName.of(share)) if share else builder.build())

    def consumer(
        self, queue, topic=None, service=None, *, create=True, configure=None, flow=None, **endpoint
    ):
        builder = (service or self.connect()).create_persistent_message_receiver_builder()
        builder.with_required_message_outcome_support(Outcome.FAILED, Outcome.REJECTED)
        if create:
            strategy = MissingResourcesCreationStrategy.CREATE_ON_START
            builder.with_missing_resources_creation_strategy(strategy)
        receiver = (configure(builder) if configure else builder).build(queue)
        # The public API cannot set these. The copy also keeps one receiver's access type from
        # leaking into the next, as the client shares this dictionary among all of them.
        receiver._end_point_props = receiver._end_point_props | endpoint
        if flow:
            prepare_array = sys.modules[type(receiver).__module__].prepare_array
            receiver._flow_arr = prepare_array(receiver._config | flow)
        self._started(receiver)
        if topic:
            receiver.add_subscription(TopicSubscription.of(topic))
        return receiver

    def _started(self, part):
        part.start()
        self.callback(_quietly, part.terminate, 0)
        return part


@contextlib.contextmanager
def _in_thread(broker):
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        stop = asyncio.Event()
        runner.run(broker.__aenter__())
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_until_complete, args=(stop.wait(),))
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()
            runner.run(broker.__aexit__())


def _quietly(action, *arguments):
    with contextlib.suppress(PubSubPlusClientError):
        action(*arguments)


def refused(text):
    return pytest.raises(PubSubPlusClientError, match=text)


def until(condition):
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def send(publisher, topic, *payloads, **options):
    for payload in payloads:
        publisher.publish_await_acknowledgement(payload, Topic.of(topic), PATIENCE_MS, **options)


def take(receiver, count=1, *, ack=False):
    messages = []
    for _ in range(count):
        message = receiver.receive_message(PATIENCE_MS)
        assert message, f"only {len(messages)} of {count} messages came"
        messages.append(message)
        if ack:
            receiver.ack(message)
    return messages


def read(receiver, count=1, *, ack=False):
    return texts(take(receiver, count, ack=ack))


def is_quiet(receiver):
    return receiver.receive_message(100) is None


def texts(messages):
    return [message.get_payload_as_string() for message in messages]


def numbers(count):
    return [str(number) for number in range(count)]

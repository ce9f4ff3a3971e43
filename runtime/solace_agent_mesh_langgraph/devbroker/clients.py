"""Answers the frames of a client that has logged in, as it subscribes, publishes and consumes."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterable

from .queues import Consumer, Line, Message, Queue
from .router import Client, PublisherFlow, Router
from .wire import (
    ALL_PERMISSIONS,
    BODY_HEAD,
    BROWSER,
    DISCARD_SILENTLY,
    EXCLUSIVE,
    FAILED,
    GUARANTEED,
    MAY_CONSUME,
    MAY_DELETE,
    MAY_MODIFY_TOPIC,
    NON_EXCLUSIVE,
    NON_PERSISTENT,
    TEMPORARY_QUEUE_PREFIX,
    VERSION,
    Arg,
    Frame,
    Header,
    Kind,
    Op,
    Params,
    ProtocolError,
    Refused,
    control_frame,
    flow_frame,
    flow_params,
    header_params,
    login_frame,
    param,
    status,
)

MAX_CONSUMERS = 1_000  # on one connection
MAX_PUBLISHER_FLOWS = 10_000  # remembered for clients that may come back

SUBSCRIBE, UNSUBSCRIBE, SUBSCRIBE_QUEUE, UNSUBSCRIBE_QUEUE = range(4)
WANTS_REPLY = 8  # subscriptions that are replayed after a reconnect come without it
# These header parameters belong to one hop. All others go on to the receiver.
HOP_PARAMS = frozenset(
    {Header.PUBLISHER, Header.PUBLISHER_SEQUENCE, Header.ID, Header.PREVIOUS_ID}
    | {Header.REDELIVERED, Header.FLOW, Header.MODE, Header.TAG, Header.ACK_NOW}
)
# Every good ack carries this status, since without a status the client repeats the last error.
ACCEPTED = status()


class Session:
    def __init__(self, router: Router, client: Client) -> None:
        self.client = client
        self.publishing = Publishing(router, client.line)
        self.consuming = Consuming(router, client)
        self._router = router
        self._send = client.line.send
        self._flow_requests: dict[int, Callable[[Params], bytes]] = {
            Op.OPEN_PUBLISHER: self.publishing.open,
            Op.CLOSE_PUBLISHER: self.publishing.close,
            Op.CREATE_QUEUE: self.consuming.create_queue,
            Op.DELETE_QUEUE: self.consuming.delete_queue,
            Op.BIND: self.consuming.bind,
            Op.UNBIND: self.consuming.unbind,
        }
        if previous := router.clients.get(client.name):
            previous.line.drop("a newer connection has taken its name")
        router.clients[client.name] = client

    def close(self) -> None:
        del self._router.clients[self.client.name]
        self.consuming.close()

    def handle(self, frame: Frame) -> None:
        kind, body = frame.kind, frame.body
        if kind == Kind.DATA:
            self.publishing.publish(frame)
            return
        if len(body) < BODY_HEAD.size:
            raise ProtocolError("a control frame is cut short")
        tags = (value for each, value, _ in header_params(frame.params) if each == Header.TAG)
        tag = next(tags, None)
        if kind == Kind.FLOW:
            self._on_flow(body, tag)
        elif kind == Kind.SUBSCRIPTION:
            self._on_subscription(body, tag)
        elif kind == Kind.LOGIN:  # an update to the session
            self._send(login_frame(status(tag=tag), op=body[1]))
        else:
            raise ProtocolError(f"frames of kind {kind} are not supported")

    def _on_flow(self, body: bytes, tag: bytes | None) -> None:
        if body[0] & 0x3F != VERSION:
            raise ProtocolError(f"flow control version {body[0] & 0x3F} is not supported")
        op, pairs = body[1], list(flow_params(body))
        args = Params(pairs)
        if op == Op.ACK:
            self.consuming.acknowledge(args, (value for kind, value in pairs if kind == Arg.SETTLE))
            return
        if op == Op.FLOW_UPDATE:  # the client's answer to ours
            return
        try:
            if op not in self._flow_requests:
                raise Refused(400, "Not Supported")
            self._send(flow_frame(op, status(tag=tag), self._flow_requests[op](args)))
        except Refused as refusal:
            self._send(flow_frame(op, status(refusal.code, refusal.text, tag)))
        if op == Op.BIND:  # deliveries must follow the reply
            self.consuming.dispatch()

    def _on_subscription(self, body: bytes, tag: bytes | None) -> None:
        """The body is `u8 op | u32 length | u8 flags | rest`, and the reply repeats it."""
        try:
            self._change_subscription(body[0] & 0x7F, body[6 : int.from_bytes(body[1:5])])
        except Refused as refusal:
            outcome = status(refusal.code, refusal.text, tag)
        else:
            if not body[5] & WANTS_REPLY:
                return
            outcome = status(tag=tag)
        self._send(control_frame(Kind.SUBSCRIPTION, outcome, body))

    def _change_subscription(self, op: int, rest: bytes) -> None:
        if op in (SUBSCRIBE, UNSUBSCRIBE):
            subscriptions, topic = self.client.subscriptions, rest
        elif op in (SUBSCRIBE_QUEUE, UNSUBSCRIBE_QUEUE):  # u8 length | queue | u8 length | topic
            name_end = 1 + int.from_bytes(rest[:1])
            queue = self._router.queue(rest[1:name_end].rstrip(b"\0"))
            queue.require(MAY_MODIFY_TOPIC, self.client.user)
            subscriptions, topic = queue.subscriptions, rest[name_end + 1 :]
        else:
            raise Refused(400, "Not Supported")
        topic = topic.rstrip(b"\0")
        if op in (UNSUBSCRIBE, UNSUBSCRIBE_QUEUE):
            subscriptions.remove(topic)
        elif self._router.forbidden_subscriptions.matching(topic):
            raise Refused(403, "Subscription ACL Denied")
        else:
            subscriptions.add(topic)


class Publishing:
    """Takes the messages that the client publishes, and acknowledges the guaranteed ones."""

    def __init__(self, router: Router, line: Line) -> None:
        self._router = router
        self._line = line
        self._flow: PublisherFlow | None = None
        self._ack_due = False

    def open(self, args: Params) -> bytes:
        flows = self._router.publisher_flows
        if name := args.text(Arg.FLOW_NAME):
            flow = flows.pop(name, None)
            if flow is None:
                raise Refused(400, "Unknown Flow Name")
        else:
            flow = PublisherFlow(next(self._router.flow_ids), secrets.token_hex(8).encode())
        self._flow = flows[flow.name] = flow
        if len(flows) > MAX_PUBLISHER_FLOWS:
            del flows[next(iter(flows))]
        return (
            param(Arg.LAST_ACKED, flow.last_id.to_bytes(8))
            + param(Arg.WINDOW, args[Arg.WINDOW])
            + param(Arg.FLOW, flow.id.to_bytes(4))
            + param(Arg.FLOW_NAME, flow.name + b"\0")
            + param(Arg.PUBLISHER, flow.id.to_bytes(4))
        )

    def close(self, args: Params) -> bytes:
        self.acknowledge()
        if self._flow:
            self._router.publisher_flows.pop(self._flow.name, None)
            self._flow = None
        return param(Arg.FLOW, args.get(Arg.FLOW, bytes(4)))

    def publish(self, frame: Frame) -> None:
        header, message = _read_message(frame)
        flow = self._flow if frame.word & GUARANTEED else None
        if flow is None:
            self._route(header, message)
            return
        if len(header[Header.ID]) != 8:
            raise ProtocolError("bad message id")
        message_id = header.number(Header.ID)
        if message_id > flow.last_id:  # otherwise it is a repeat of one that we have
            if refusal := self._route(header, message):
                self.acknowledge()  # acks are cumulative, and this error is for one message
                flow.last_id = message_id
                self._send_ack(flow, status(refusal.code, refusal.text))
                return
            flow.last_id = message_id
        self._ack_due = True

    def acknowledge(self) -> None:
        """Confirm with one frame all that has come since the last call."""
        if self._ack_due and self._flow:
            self._ack_due = False
            self._send_ack(self._flow, ACCEPTED)

    def _route(self, header: Params, message: Message) -> Refused | None:
        try:
            self._router.route(header.text(Header.TOPIC), message)
        except Refused as refusal:
            return refusal
        return None

    def _send_ack(self, flow: PublisherFlow, outcome: bytes) -> None:
        args = param(Arg.LAST_ACKED, flow.last_id.to_bytes(8))
        self._line.send(flow_frame(Op.ACK, outcome, args + param(Arg.FLOW, flow.id.to_bytes(4))))


def _read_message(frame: Frame) -> tuple[Params, Message]:
    header, forwarded = Params(), []
    for kind, value, encoded in header_params(frame.params):
        header[kind] = value
        if kind not in HOP_PARAMS:
            forwarded.append(encoded)
    mode = header.get(Header.MODE, NON_PERSISTENT) if frame.word & GUARANTEED else NON_PERSISTENT
    if len(mode) != 1 or len(header.get(Header.TTL, b"")) > 8:
        raise ProtocolError("bad delivery mode or time to live")
    ttl_ms = header.number(Header.TTL)
    expires = time.monotonic() + ttl_ms / 1000 if ttl_ms else None
    return header, Message(frame.word, b"".join(forwarded), frame.body, mode, expires)


class Consuming:
    """The client's use of queues: creating them, binding to them and settling their messages."""

    def __init__(self, router: Router, client: Client) -> None:
        self._router = router
        self._client = client
        self._consumers: dict[int, Consumer] = {}

    def create_queue(self, args: Params) -> bytes:
        if self._router.options.forbid_queues:
            raise Refused(403, "Permission Not Allowed")
        if existing := self._router.queues.get(args.text(Arg.QUEUE)):
            same = existing.exclusive == (args.get(Arg.ACCESS) != NON_EXCLUSIVE)
            raise Refused(400, "Already Exists" if same else "Endpoint Property Mismatch")
        queue = self._add_queue(args, durable=True)
        queue.owner, queue.permissions = self._client.user, args.number(Arg.OTHERS_PERMISSIONS)
        queue.quota = min(queue.quota, args.number(Arg.QUOTA_MB) * 2**20 or queue.quota)
        queue.rejects_when_full = not args.number(Arg.FLAGS) & DISCARD_SILENTLY
        return b""

    def delete_queue(self, args: Params) -> bytes:
        queue = self._router.queue(args.text(Arg.QUEUE))
        queue.require(MAY_DELETE, self._client.user)
        if not queue.durable:
            raise Refused(403, "Permission Not Allowed")
        self._router.delete_queue(queue)
        return b""

    def bind(self, args: Params) -> bytes:
        if Arg.QUEUE not in args or Arg.SELECTOR in args or args.get(Arg.FLOW_TYPE) == BROWSER:
            raise Refused(400, "Not Supported")
        if len(self._consumers) >= MAX_CONSUMERS:
            raise Refused(503, "Max clients exceeded for queue")
        queue = self._queue_to_bind(args)
        consumer = Consumer(
            id=next(self._router.flow_ids),
            client_name=self._client.name,
            line=self._client.line,
            queue=queue,
            window=args.number(Arg.WIDE_WINDOW) or args.number(Arg.WINDOW),
            wants_updates=Arg.WANTS_UPDATES in args,
        )
        self._consumers[consumer.id] = consumer
        active = queue.attach(consumer, args.number(Arg.LAST_RECEIVED))
        return (
            param(Arg.FLOW, consumer.id.to_bytes(4))
            + param(Arg.LAST_ACKED, bytes(8))
            + param(Arg.ACCESS, EXCLUSIVE if queue.exclusive else NON_EXCLUSIVE)
            + param(Arg.ACTIVE, active.to_bytes())
            + param(Arg.PERMISSIONS, ALL_PERMISSIONS.to_bytes(4))
            + param(Arg.MAX_UNACKED, queue.max_unacked.to_bytes(4))
        )

    def unbind(self, args: Params) -> bytes:
        if consumer := self._consumers.get(args.number(Arg.FLOW)):
            self._release(consumer, linger=0)
        return param(Arg.FLOW, args[Arg.FLOW])

    def acknowledge(self, args: Params, settlements: Iterable[bytes]) -> None:
        """One frame confirms receipt, moves the window, and settles ranges of messages."""
        consumer = self._consumers.get(args.number(Arg.FLOW))
        if consumer is None:
            return
        consumer.confirm_receipt(args.number(Arg.LAST_ACKED))
        if window := args.get(Arg.WIDE_WINDOW) or args.get(Arg.WINDOW):
            consumer.window = int.from_bytes(window)
        for span in settlements:  # u64 low | u64 high | optional u8 outcome
            entries = consumer.take(int.from_bytes(span[:8]), int.from_bytes(span[8:16]))
            if int.from_bytes(span[16:]) == FAILED:
                consumer.queue.put_back(entries)
            else:
                consumer.queue.discard(entries)
        consumer.queue.dispatch()

    def dispatch(self) -> None:
        for consumer in self._consumers.values():
            consumer.queue.dispatch()

    def close(self) -> None:
        for consumer in self._consumers.values():
            consumer.window = 0  # so that one dying flow does not hand work to another
        for consumer in list(self._consumers.values()):
            self._release(consumer, self._router.options.linger)

    def _queue_to_bind(self, args: Params) -> Queue:
        name = args.text(Arg.QUEUE)
        if name.startswith(TEMPORARY_QUEUE_PREFIX) and name not in self._router.queues:
            if self._router.options.forbid_queues == "all":
                raise Refused(403, "Permission Not Allowed")
            return self._add_queue(args, durable=False)
        queue = self._router.queue(name)
        if not queue.durable and queue.consumers:
            raise Refused(503, "Max clients exceeded for queue")
        queue.require(MAY_CONSUME, self._client.user)
        if queue.deletion:
            queue.deletion.cancel()
        return queue

    def _add_queue(self, args: Params, *, durable: bool) -> Queue:
        return self._router.add_queue(
            args.text(Arg.QUEUE),
            durable=durable,
            exclusive=args.get(Arg.ACCESS) != NON_EXCLUSIVE,
            respects_ttl=bool(args.number(Arg.RESPECT_TTL)),
            max_redelivery=args.number(Arg.MAX_REDELIVERY),
        )

    def _release(self, consumer: Consumer, linger: float) -> None:
        del self._consumers[consumer.id]
        queue = consumer.queue
        queue.detach(consumer)
        if queue.durable:
            return
        if linger:
            loop = asyncio.get_running_loop()
            queue.deletion = loop.call_later(linger, self._router.delete_queue, queue)
        else:
            self._router.delete_queue(queue)

"""Answers the frames of one client that has logged in."""

from collections.abc import Callable

from .codes import MAY_MODIFY_TOPIC, Arg, Header, Kind, Op
from .consuming import Consuming
from .publishing import Publishing
from .router import Client, Router
from .wire import (
    BODY_HEAD,
    VERSION,
    Frame,
    Params,
    ProtocolError,
    Refused,
    control_frame,
    flow_frame,
    flow_params,
    header_params,
    login_frame,
    status,
)

SUBSCRIBE, UNSUBSCRIBE, SUBSCRIBE_QUEUE, UNSUBSCRIBE_QUEUE = range(4)
WANTS_REPLY = 8  # subscriptions that are replayed after a reconnect come without it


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

"""Takes the messages that one client publishes, and acknowledges the guaranteed ones."""

import secrets
import time

from .codes import GUARANTEED, NON_PERSISTENT, Arg, Header, Op
from .options import MAX_PUBLISHER_FLOWS
from .queues import Line, Message
from .router import PublisherFlow, Router
from .wire import Frame, Params, ProtocolError, Refused, flow_frame, header_params, param, status

# These belong to one hop. All other header parameters go on to the receiver.
HOP_PARAMS = frozenset(
    {Header.PUBLISHER, Header.PUBLISHER_SEQUENCE, Header.ID, Header.PREVIOUS_ID}
    | {Header.REDELIVERED, Header.FLOW, Header.MODE, Header.TAG, Header.ACK_NOW}
)
# Every good ack carries it: without a status the client repeats the last error.
ACCEPTED = status()


class Publishing:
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

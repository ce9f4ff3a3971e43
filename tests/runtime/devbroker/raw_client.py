"""A client made of bare frames, for what the real one would never do."""

import contextlib
import socket

from solace_agent_mesh_langgraph.devbroker import wire
from solace_agent_mesh_langgraph.devbroker.wire import Arg, Header, Kind, Login, Op

KEEPALIVE = wire.control_frame(Kind.KEEPALIVE)


def login(name=b""):
    return wire.login_frame(b"", wire.login_param(Login.CLIENT_NAME, name))


def subscribe(topic):
    body = b"\x80" + (len(topic) + 6).to_bytes(4) + b"\x08" + topic
    return wire.control_frame(Kind.SUBSCRIPTION, body=body)


def queue_request(op, name):
    return wire.flow_frame(op, b"", wire.param(Arg.QUEUE, name) + wire.param(Arg.WINDOW, b"\xff"))


def open_publisher(name=b""):
    args = wire.param(Arg.WINDOW, b"\xff") + wire.param(Arg.FLOW_NAME, name)
    return wire.flow_frame(Op.OPEN_PUBLISHER, b"", args)


def direct_message(topic, body):
    return wire.control_frame(Kind.DATA, wire.param(Header.TOPIC, topic), body)


class RawClient(socket.socket):
    def __init__(self, port):
        super().__init__()
        self.settimeout(20)
        self.connect(("127.0.0.1", port))
        self._buffer = bytearray()

    def next_frame(self):
        while not (frame := wire.take_frame(self._buffer, 2**32)):
            data = self.recv(1 << 20)
            if not data:
                raise ConnectionResetError
            self._buffer += data
        return frame

    def ask(self, request):
        """Send a request, and return the status text of the reply."""
        self.sendall(request)
        self.reply = self.next_frame()
        header = {kind: value for kind, value, _ in wire.header_params(self.reply.params)}
        return header[Header.STATUS][4:].decode()

    def catch_up(self):
        """Return all that the broker sends before its answer to a keep-alive."""
        self.sendall(KEEPALIVE)
        frames = []
        while (frame := self.next_frame()).kind != Kind.KEEPALIVE:
            frames.append(frame)
        return frames

    def is_dropped(self):
        try:
            with contextlib.suppress(ConnectionError):
                while self.recv(1 << 20):
                    pass
        except TimeoutError:
            return False
        return True

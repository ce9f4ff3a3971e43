"""Carries the SMF byte stream in binary WebSocket messages."""

import asyncio

from wsproto import WSConnection, events
from wsproto.connection import ConnectionState, ConnectionType
from wsproto.utilities import RemoteProtocolError

from .wire import ProtocolError


class WebSocket:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._protocol = WSConnection(ConnectionType.SERVER)

    def write(self, data: bytes) -> None:
        if self._protocol.state is ConnectionState.OPEN:
            self._send(events.BytesMessage(data))

    def feed(self, data: bytes) -> bytes:
        """Take bytes from the socket, and return the part of the stream that they hold."""
        try:
            self._protocol.receive_data(data)
        except (RemoteProtocolError, UnicodeError) as error:
            raise ProtocolError(f"not a WebSocket upgrade: {error}") from None
        stream = []
        for event in self._protocol.events():
            if isinstance(event, events.BytesMessage):
                stream.append(event.data)
            elif isinstance(event, events.Request):
                self._send(events.AcceptConnection(next(iter(event.subprotocols), None)))
            elif isinstance(event, events.Ping) and self._protocol.state is ConnectionState.OPEN:
                self._send(event.response())
            elif isinstance(event, events.CloseConnection):
                # The client's close frame is not masked. wsproto reports that fault as a close too.
                self._send(events.CloseConnection(1000))
                self._transport.close()
                break
        return b"".join(stream)

    def _send(self, event: events.Event) -> None:
        self._transport.write(self._protocol.send(event))

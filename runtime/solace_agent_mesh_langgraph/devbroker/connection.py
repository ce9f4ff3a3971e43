"""One socket: its framing, its login, and the end of a peer that is silent or does not read."""

import asyncio
import logging
import secrets
from typing import cast

from . import wire
from .codes import Header, Kind, Login
from .login import is_admitted, welcome
from .options import LOGIN_SECONDS, MAX_CONNECTIONS, MAX_CONTROL_FRAME, MAX_UNSENT
from .router import Client, Router
from .session import Session
from .websocket import WebSocket
from .wire import Frame, Params, ProtocolError

log = logging.getLogger(__name__)

KEEPALIVES = (Kind.KEEPALIVE, Kind.OLD_KEEPALIVE)


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport
    _timer: asyncio.TimerHandle

    def __init__(self, router: Router, connections: set["Connection"]) -> None:
        self._router = router
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._session: Session | None = None
        self._websocket: WebSocket | None = None
        self._max_frame = MAX_CONTROL_FRAME  # until the login
        self._heard_from = False
        self._silent_intervals = 0
        self._incoming = bytearray()
        self._outgoing = bytearray()
        self._writing_paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(MAX_UNSENT)
        self._timer = self._loop.call_later(LOGIN_SECONDS, self.drop, "it did not log in")
        self._connections.add(self)
        if len(self._connections) > MAX_CONNECTIONS:
            self.drop(f"there are {MAX_CONNECTIONS} connections already")

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._connections.discard(self)
        if session := self._session:
            log.info("%s left", self._label)
            self._session = None
            session.close()

    def abort(self) -> None:
        self._transport.abort()
        self.connection_lost(None)  # at once, since a successor may be waiting for its queues

    def drop(self, reason: str) -> None:
        log.warning("Dropping %s: %s", self._label, reason)
        self.abort()

    @property
    def _label(self) -> str:
        if self._session is None:
            return "a connection"
        return repr(self._session.client.name.decode(errors="replace"))

    def data_received(self, data: bytes) -> None:
        if not self._heard_from and data.startswith(b"G"):  # GET; no SMF frame starts so
            self._websocket = WebSocket(self._transport)
        self._heard_from, self._silent_intervals = True, 0
        try:
            self._incoming += self._websocket.feed(data) if self._websocket else data
            while frame := wire.take_frame(self._incoming, self._max_frame):
                self._on_frame(frame)
            self._check_it_reads()
        except ProtocolError as error:
            self.drop(str(error))
        if self._session:
            self._session.publishing.acknowledge()

    def _on_frame(self, frame: Frame) -> None:
        kind = frame.kind
        control_size = len(frame.params) + (0 if kind == Kind.DATA else len(frame.body))
        if control_size > MAX_CONTROL_FRAME:
            raise ProtocolError(f"a header or control frame is over {MAX_CONTROL_FRAME} bytes")
        if kind in KEEPALIVES:
            self.send(wire.frame(frame.word))
        elif self._session:
            self._session.handle(frame)
        elif kind == Kind.LOGIN:
            self._log_in(frame)
        else:
            raise ProtocolError("it sent traffic before a login")

    def _log_in(self, frame: Frame) -> None:
        header = Params((kind, value) for kind, value, _ in wire.header_params(frame.params))
        header.update(wire.extended_params(header.get(Header.EXTENDED, b"")))
        args, tag = Params(wire.login_params(frame.body)), header.get(Header.TAG)
        options, scheme = self._router.options, args.number(Login.SCHEME)
        has_certificate = bool(self._transport.get_extra_info("peercert"))
        if not is_admitted(options, header, scheme, has_certificate=has_certificate):
            log.warning("Refusing a login: its credentials are not the configured ones")
            self.send(wire.login_frame(wire.status(401, "Unauthorized", tag)))
            self._flush()
            self._incoming.clear()
            self._transport.close()
            return
        name = args.text(Login.CLIENT_NAME) or secrets.token_hex(8).encode()
        self._session = Session(self._router, Client(name, header.text(Header.USER), self))
        self._max_frame += options.max_message_size
        log.info("%s logged in", self._label)
        greeting = welcome(options, name, args.text(Login.VPN) or b"default")
        self.send(wire.login_frame(wire.status(tag=tag), greeting))
        self._timer.cancel()
        if options.missed_keepalives and (interval := args.number(Login.KEEPALIVE_SECONDS)):
            self._watch_silence(min(interval, 86_400))

    def _watch_silence(self, interval: int) -> None:
        # Counting intervals, not seconds, keeps a pause of the broker itself from dropping anyone.
        if self._silent_intervals > self._router.options.missed_keepalives:
            self.drop("it missed its keep-alives")
        else:
            self._silent_intervals += 1
            self._timer = self._loop.call_later(interval, self._watch_silence, interval)

    def _check_it_reads(self) -> None:
        """Messages stop for a slow reader, but the replies that it asks for would pile up."""
        limit = 2 * (MAX_UNSENT + self._max_frame)
        if self._writing_paused and self._transport.get_write_buffer_size() > limit:
            raise ProtocolError("it does not read its replies")

    @property
    def congested(self) -> bool:
        return self._writing_paused or len(self._outgoing) > MAX_UNSENT

    def send(self, data: bytes) -> None:
        """All frames of one turn of the event loop leave in one write."""
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing += data

    def _flush(self) -> None:
        data = bytes(self._outgoing)
        self._outgoing.clear()
        if data and not self._transport.is_closing():
            (self._websocket or self._transport).write(data)
        if len(data) > MAX_UNSENT:
            self._resume_deliveries()

    def pause_writing(self) -> None:
        self._writing_paused = True

    def resume_writing(self) -> None:
        self._writing_paused = False
        self._resume_deliveries()

    def _resume_deliveries(self) -> None:
        if self._session:
            self._session.consuming.dispatch()

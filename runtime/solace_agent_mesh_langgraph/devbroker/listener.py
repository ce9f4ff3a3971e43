"""The listening socket, and each connection to it up to its login."""

import asyncio
import base64
import errno
import hashlib
import hmac
import ipaddress
import logging
import secrets
import socket
import ssl
from typing import Any, Self, cast

from wsproto import WSConnection, events
from wsproto.connection import ConnectionState, ConnectionType
from wsproto.utilities import RemoteProtocolError

from ..errors import SetupError
from . import wire
from .clients import Session
from .router import Client, Options, Router
from .wire import Capability, Frame, Header, Kind, Login, Params, ProtocolError, Scheme, login_param

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1_000
MAX_CONTROL_FRAME = 65_536  # also the room for a message's header
MAX_UNSENT = 16_000_000  # past this, a reader is slow and gets no more messages
LOGIN_SECONDS = 10.0
KEEPALIVES = (Kind.KEEPALIVE, Kind.OLD_KEEPALIVE)
ROUTER_NAME = b"local"


class DevBroker:
    """Serves SMF and WebSocket on one port while its `async with` block runs.

    Port 0 takes a free port. The keyword arguments are the fields of `Options`.
    """

    def __init__(self, host: str = "127.0.0.1", port: int = 0, **options: Any) -> None:
        self.host, self.port = host, port
        self._options = Options(**options)
        self._connections: set[Connection] = set()

    @property
    def url(self) -> str:
        scheme = "tcps" if self._options.tls_cert else "tcp"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{scheme}://{host}:{self.port}"

    async def __aenter__(self) -> Self:
        router, tls = Router(self._options), _tls_context(self._options)
        listener = self._listen()
        address, self.port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            log.warning(
                "Other machines can reach %s. This broker is for development only, "
                "so use it on a network that you trust.",
                self.url,
            )
        self._server = await asyncio.get_running_loop().create_server(
            lambda: Connection(router, self._connections), sock=listener, ssl=tls
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._server.close()
        for connection in list(self._connections):
            connection.abort()
        await asyncio.sleep(0)  # aborted sockets close on the loop's next turn

    def _listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server((self.host, self.port), family=family)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise SetupError(
                    f"Port {self.port} on {self.host} is in use. "
                    "Stop the program that has it, or choose another port."
                ) from None
            raise SetupError(f"Cannot listen on {self.url}: {error.strerror}") from None
        # Accepted sockets inherit this; asyncio sets it only on sockets that it made itself.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener


def _tls_context(options: Options) -> ssl.SSLContext | None:
    if not options.tls_cert:
        if options.tls_key or options.tls_client_ca or options.tokens:
            raise SetupError(
                "A TLS key, client certificates and OAuth2 tokens work only over TLS. "
                "Give the broker a certificate with --tls-cert."
            )
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key)
    except OSError as error:
        raise SetupError(
            f"Cannot load the certificate {options.tls_cert} and its key: {error}. "
            "Give --tls-cert and --tls-key a matching pair of PEM files."
        ) from None
    if options.tls_client_ca:
        context.verify_mode = ssl.CERT_OPTIONAL  # a password or a token may be allowed as well
        try:
            context.load_verify_locations(options.tls_client_ca)
        except OSError as error:
            raise SetupError(
                f"Cannot load {options.tls_client_ca}: {error}. "
                "Give --tls-client-ca a PEM file of CA certificates."
            ) from None
    return context


class Connection(asyncio.Protocol):
    """One socket. It is dropped if its peer falls silent or does not read."""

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


def is_admitted(options: Options, header: Params, scheme: int, *, has_certificate: bool) -> bool:
    wants_password = options.user is not None or options.password is not None
    if not (wants_password or options.tokens or options.tls_client_ca):
        return True
    if scheme == Scheme.CLIENT_CERTIFICATE:
        return has_certificate  # the TLS handshake has verified it
    if scheme == Scheme.OAUTH2:
        token = header.text(Header.ACCESS_TOKEN) or header.text(Header.ID_TOKEN)
        return any(hmac.compare_digest(token, each.encode()) for each in options.tokens)
    return (
        scheme == Scheme.BASIC
        and wants_password
        and _matches(header.text(Header.USER), options.user)
        and _matches(header.text(Header.PASSWORD), options.password)
    )


def _matches(sent: bytes, wanted: str | None) -> bool:
    return wanted is None or hmac.compare_digest(sent, base64.b64encode(wanted.encode()))


def welcome(options: Options, client_name: bytes, vpn: bytes) -> bytes:
    """The parameters of the reply to a good login."""
    inbox = hashlib.sha256(client_name).hexdigest()[:16].encode()
    texts = {
        Login.VERSION: b"10.11.0.0",
        Login.DATE: b"Jan  1 2025 00:00:00",
        Login.PLATFORM: b"sam-langgraph development broker",
        Login.CLIENT_NAME: client_name,
        Login.VPN: vpn,
        Login.INBOX: b"#P2P/v:%s/%s" % (ROUTER_NAME, inbox),
        Login.VIRTUAL_ROUTER: b"v:" + ROUTER_NAME,
        Login.ROUTER_NAME: ROUTER_NAME,
    }
    # Both capability lists are `u8 bit count | bits | valued items`.
    # The client process crashes if a count is left out, even a zero one.
    bits = bytes((max(Capability) + 1,)) + sum(1 << 31 - bit for bit in Capability).to_bytes(4)
    size = options.max_message_size.to_bytes(4)
    guaranteed_and_direct_size = login_param(2, size) + login_param(3, size)
    flow_control_versions = login_param(4, bytes((3, 3)))
    return (
        b"".join(login_param(kind, text + b"\0") for kind, text in texts.items())
        + login_param(Login.CAPABILITIES, bits + guaranteed_and_direct_size)
        + login_param(Login.MORE_CAPABILITIES, b"\0" + flow_control_versions)
    )


class WebSocket:
    """Carries the SMF byte stream in binary WebSocket messages."""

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

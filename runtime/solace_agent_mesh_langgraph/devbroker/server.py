"""The listening socket."""

import asyncio
import errno
import ipaddress
import logging
import socket
import ssl
from typing import Any, Self

from ..errors import SetupError
from .connection import Connection
from .options import Options
from .router import Router

log = logging.getLogger(__name__)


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

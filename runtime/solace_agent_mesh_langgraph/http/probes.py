"""`/healthz`, `/readyz` and `/metrics`, and a listener for an agent that serves only these."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from http import HTTPStatus

from ..errors import SetupError

log = logging.getLogger(__name__)

TEXT = "text/plain; charset=utf-8"
PATIENCE_SECONDS = 10


@dataclass(frozen=True)
class Probes:
    ready: Callable[[], bool]
    healthy: Callable[[], bool]
    metrics: Callable[[], Awaitable[tuple[bytes, str]]]

    async def answer(self, path: str) -> tuple[int, bytes, str] | None:
        """Runs on the agent's own loop, so that a stuck loop fails the liveness probe."""
        match path:
            case "/healthz" | "/readyz" if not self.healthy():
                return 503, b"too many threads are stuck in sync nodes\n", TEXT
            case "/healthz":
                return 200, b"ok\n", TEXT
            case "/readyz":
                return (200, b"ready\n", TEXT) if self.ready() else (503, b"not ready\n", TEXT)
            case "/metrics":
                return 200, *await self.metrics()
        return None

    @asynccontextmanager
    async def listening(self, host: str, port: int) -> AsyncIterator[str]:
        listener = listen(host, port)
        with closing(await asyncio.start_server(self._serve, sock=listener)):
            log.info("Probes and metrics are at %s", url := url_of(host, listener))
            yield url

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        not_a_request = (OSError, EOFError, ValueError, asyncio.LimitOverrunError)
        # Python 3.11 logs a traceback for a connection that is still open when the loop ends.
        with closing(writer), suppress(*not_a_request, asyncio.CancelledError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                request = await reader.readuntil(b"\r\n\r\n")
                method, target, _ = request.decode("latin-1").split(" ", 2)
                writer.write(await self._response(method, target.partition("?")[0]))
                await writer.drain()

    async def _response(self, method: str, path: str) -> bytes:
        missing = b"Only probes and metrics are here. For A2A, add http to SAM_TRANSPORTS.\n"
        status, body, kind = await self.answer(path) or (404, missing, TEXT)
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
            f"content-type: {kind}\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == "HEAD" else body)


def listen(host: str, port: int) -> socket.socket:
    # Every address means IPv6's too: in some clusters a pod has no other.
    address = "::" if host == "0.0.0.0" and socket.has_dualstack_ipv6() else host
    six = ":" in address
    try:
        listener = socket.create_server(
            (address, port),
            family=socket.AF_INET6 if six else socket.AF_INET,
            dualstack_ipv6=six,
            backlog=2048,
        )
    except (OSError, ValueError) as error:
        raise SetupError(
            f"Cannot listen on {host}, port {port}: {error}. "
            "Change SAM_HTTP_HOST or SAM_HTTP_PORT, or stop the program that has the port."
        ) from None
    # Asyncio sets this only on sockets that it made, and without it each reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(host: str, listener: socket.socket) -> str:
    port = listener.getsockname()[1]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

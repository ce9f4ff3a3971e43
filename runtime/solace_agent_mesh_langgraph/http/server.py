"""Runs the ASGI app on uvicorn, inside the runtime's own loop and under its signals."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .app import BEFORE_DRAIN
from .probes import listen, url_of
from .slow_clients import WRITTEN, Stalls

# Longer than a load balancer's 60 s, or it would send requests down connections that just closed.
KEEP_ALIVE_SECONDS = 75
FLUSH_SECONDS = 2
QUIET_SECONDS = 1  # a client that has been silent for so long is not about to send
TICKS_BETWEEN_CHECKS = 3  # uvicorn ticks ten times a second
KERNEL_UNSENT_BYTES = 32_768


class AppListener(uvicorn.Server):
    def __init__(self, app: ASGIApp, max_unsent_bytes: int) -> None:
        config = uvicorn.Config(
            self._answer,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=FLUSH_SECONDS,
        )
        super().__init__(config)
        self._app, self._stalls = app, Stalls(max_unsent_bytes)
        self._earlier_clients: set[tuple[str, int] | None] | None = None  # None until the drain
        self._last_used = 0.0

    def stop_keeping_alive(self) -> None:
        """Each connection that is open now gets one more answer, which tells its client to leave.

        Closing it unasked would lose a request that is already on its way.
        """
        if self._earlier_clients is None:
            self._earlier_clients = {each.client for each in self._connections}

    @property
    def expects_requests(self) -> bool:
        """Whether a connection from before the drain is bringing a request, or is likely to."""
        earlier = self._earlier_clients or ()
        cycles = [each.cycle for each in self._connections if each.client in earlier]
        if any(cycle and cycle.more_body and not cycle.response_started for cycle in cycles):
            return True
        return bool(cycles) and time.monotonic() < self._last_used + QUIET_SECONDS

    @property
    def _connections(self) -> set[Any]:
        return self.server_state.connections

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_close(message: Message) -> None:
            if self._earlier_clients is not None and message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)
            scope[WRITTEN] = scope.get(WRITTEN, 0) + len(message.get("body", b""))

        is_earlier = self._earlier_clients is None or scope["client"] in self._earlier_clients
        scope[BEFORE_DRAIN] = is_earlier
        if is_earlier:
            self._last_used = time.monotonic()
        try:
            await self._app(scope, receive, send_and_close)
        finally:
            if is_earlier:
                self._last_used = time.monotonic()

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_BETWEEN_CHECKS == 0:
            self._stalls.check(self._connections)
        return await super().on_tick(counter)

    @asynccontextmanager
    async def listening(self, host: str, port: int) -> AsyncIterator[str]:
        listener = listen(host, port)
        # Keep the kernel's buffer small. With megabytes in it, a steady reader would look stalled.
        if option := getattr(socket, "TCP_NOTSENT_LOWAT", None):
            with suppress(OSError):  # a sandbox's kernel may lack it
                listener.setsockopt(socket.IPPROTO_TCP, option, KERNEL_UNSENT_BYTES)
        serving = asyncio.create_task(self.serve([listener]))
        try:
            yield url_of(host, listener)
        finally:
            self.should_exit = True
            await serving

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Keeps uvicorn from installing signal handlers, since the runtime has its own."""
        yield

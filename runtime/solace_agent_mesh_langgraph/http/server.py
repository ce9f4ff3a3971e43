"""Runs the ASGI app on uvicorn, inside the runtime's own loop and under its signals."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp

from .probes import listen, url_of
from .stalls import Stalls

# Longer than a load balancer's 60 s, or it would send requests down connections that just closed.
KEEP_ALIVE_SECONDS = 75
FLUSH_SECONDS = 2
TICKS_BETWEEN_CHECKS = 3  # uvicorn ticks ten times a second


class AppListener(uvicorn.Server):
    def __init__(self, app: ASGIApp, max_unsent_bytes: int) -> None:
        config = uvicorn.Config(
            app,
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
        self._stalls = Stalls(max_unsent_bytes)

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_BETWEEN_CHECKS == 0:
            self._stalls.check(self.server_state.connections)
        return await super().on_tick(counter)

    @asynccontextmanager
    async def listening(self, host: str, port: int) -> AsyncIterator[str]:
        listener = listen(host, port)
        serving = asyncio.create_task(self.serve([listener]))
        try:
            yield url_of(host, listener)
        finally:
            self.should_exit = True
            await serving

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

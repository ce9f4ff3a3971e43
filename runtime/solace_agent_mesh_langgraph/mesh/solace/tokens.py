"""Keeps the access token of a broker session fresh."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NoReturn

from ...auth.oauth import TokenEndpoint, TokenFile, TokenSource
from ...errors import SetupError
from ...settings.broker import AUTH, OAUTH, TOKEN_ENDPOINT_OPTIONS

log = logging.getLogger(__name__)

MAX_RETRY_SECONDS = 15.0


def token_source(properties: Mapping[str, Any]) -> TokenSource | None:
    """None if the login has a fixed token, or none."""
    options = {
        name: value if isinstance(value, str) else str(value)  # a `FileSecret` stays one
        for name in ("token_file", *TOKEN_ENDPOINT_OPTIONS)
        if (value := properties.get(OAUTH + name.replace("_", "-")))
    }
    if "token_file" in options:
        return TokenFile(AUTH, options["token_file"])
    return TokenEndpoint(AUTH, **options) if "token_url" in options else None


async def keep_fresh(
    tokens: TokenSource, use: Callable[[str], Awaitable[None]], offline: asyncio.Event
) -> NoReturn:
    """Passes a new token to `use` before the last one expires.

    It also does so repeatedly while `offline`, since a revoked token looks like any other outage.
    """
    last_problem, pause = "", 0.0
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(tokens.renew_at - time.monotonic()):
                await offline.wait()
        try:
            token = await tokens.renew()
        except SetupError as error:
            if last_problem != (last_problem := str(error)):
                log.warning("%s Trying again.", last_problem)
        else:
            last_problem = ""
            await use(token)
        await asyncio.sleep(pause := min(max(pause * 2, 0.5), MAX_RETRY_SECONDS))
        if not last_problem and not offline.is_set():
            pause = 0

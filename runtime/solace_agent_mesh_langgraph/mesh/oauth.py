"""Keeps an OAuth2 access token for the broker fresh."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote_plus, urlsplit

from ..errors import SetupError
from ..settings.broker import OAUTH

log = logging.getLogger(__name__)

JWT_BEARER = "urn:ietf:params:oauth:grant-type:jwt-bearer"
FILE_SECONDS = 30.0
UNSTATED_LIFETIME_SECONDS = 300.0
MAX_RETRY_SECONDS = 15.0


class Tokens:
    """Tokens from a file that something else rotates, or from an authorization server."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self._options = options
        self._token = ""
        self._renew_at = 0.0

    @classmethod
    def from_properties(cls, properties: Mapping[str, Any]) -> Self | None:
        options = {
            key.removeprefix(OAUTH): str(value)
            for key, value in properties.items()
            if key.startswith(OAUTH) and value
        }
        return cls(options) if options.keys() & {"token-file", "token-url"} else None

    async def current(self) -> str:
        if time.monotonic() >= self._renew_at:
            await self._renew()
        return self._token

    async def keep_fresh(
        self, use: Callable[[str], Awaitable[None]], offline: asyncio.Event
    ) -> None:
        """Hands over a new token before the last expires, and again and again while `offline`,
        since a withdrawn token looks like any other outage."""
        complaint, pause = "", 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._renew_at - time.monotonic()):
                    await offline.wait()
            try:
                await self._renew()
            except SetupError as error:
                if complaint != (complaint := str(error)):
                    log.warning("%s Trying again.", complaint)
            else:
                complaint = ""
                await use(self._token)
            await asyncio.sleep(pause := min(max(pause * 2, 0.5), MAX_RETRY_SECONDS))
            if not complaint and not offline.is_set():
                pause = 0

    async def _renew(self) -> None:
        if path := self._options.get("token-file"):
            self._token, keep = await _read(path, "TOKEN_FILE"), FILE_SECONDS
        else:
            self._token, lifetime = await self._request()
            keep = lifetime * 0.75
        self._renew_at = time.monotonic() + keep

    async def _request(self) -> tuple[str, float]:
        import httpx

        options = self._options
        url = options["token-url"]
        form = {"grant_type": "client_credentials"}
        form |= {name: options[name] for name in ("scope", "audience") if name in options}
        if path := options.get("assertion-file"):
            form |= {"grant_type": JWT_BEARER, "assertion": await _read(path, "ASSERTION_FILE")}
        client_id, secret = options.get("client-id", ""), options.get("client-secret")
        # RFC 6749 has both form-encoded before they are joined.
        auth = (quote_plus(client_id), quote_plus(secret)) if secret else None
        if client_id and not secret:
            form["client_id"] = client_id

        problem = f"No token from SOLACE_BROKER_AUTH_TOKEN_URL ({urlsplit(url).hostname})"
        try:
            # Making a client reads the CA bundle, which takes a while.
            async with await asyncio.to_thread(httpx.AsyncClient, auth=auth, timeout=5) as client:
                response = await client.post(url, data=form)
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise SetupError(f"{problem}: {str(error) or type(error).__name__}.") from None
        try:
            answer = response.json()
            if response.is_success and isinstance(token := answer["access_token"], str) and token:
                return token, float(answer.get("expires_in") or UNSTATED_LIFETIME_SECONDS)
            # Only the code: a description may repeat the secret.
            reason = repr(str(answer["error"])[:60])
        except (ValueError, KeyError, TypeError):
            reason = "no access token"
        raise SetupError(
            f"{problem}: it answered {response.status_code} with {reason}. "
            "Check the URL and the other SOLACE_BROKER_AUTH_* settings."
        )


async def _read(path: str, variable: str) -> str:
    try:
        text = await asyncio.to_thread(Path(path).read_text, "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"SOLACE_BROKER_AUTH_{variable}: cannot read {path!r}: {error}.") from None
    if not text.strip():
        raise SetupError(f"SOLACE_BROKER_AUTH_{variable}: {path!r} is empty.")
    return text.strip()

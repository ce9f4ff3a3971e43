"""Verifies the access tokens of one OpenID Connect provider, against the keys that it publishes."""

import asyncio
import hashlib
import logging
import math
import time
from typing import Any

import httpx

from ..settings.http import discovery_url, is_protected
from ..tasks import Identity
from . import tokens
from .tokens import InvalidToken, Keys, names_in

log = logging.getLogger(__name__)

SKEW_SECONDS = 60
FETCH_INTERVAL_SECONDS = 1  # so that tokens with made-up key ids cannot flood the provider
REFRESH_SECONDS = 300
STALE_SECONDS = 3600  # for how long keys serve while the provider is away
_ALGORITHMS = (
    *(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)),
    "EdDSA",
)


class KeysUnavailable(Exception):
    """The provider cannot be asked, so the token may be good or bad."""


class OidcVerifier:
    def __init__(self, issuer: str, audiences: tuple[str, ...]) -> None:
        self._issuer, self._audiences = issuer, audiences
        self._base = issuer.rstrip("/")
        # Two providers can give one subject to two people, and so can a provider and the mesh.
        self._prefix = f"oidc:{hashlib.sha256(self._base.encode()).hexdigest()[:8]}:"
        self._keys: Keys = {}
        self._fetched_at = self._tried_at = -math.inf
        self._fetching: asyncio.Task[bool] | None = None

    async def verify(self, token: str) -> Identity:
        """Raises `InvalidToken` or `KeysUnavailable`."""
        issuer, key_id = tokens.peek(token, _ALGORITHMS)
        if str(issuer).rstrip("/") != self._base:
            raise InvalidToken(f"the token's issuer is {issuer!r:.100}")
        key = await self._key(key_id)
        expected = {"issuer": self._issuer, "audience": self._audiences}
        claims = tokens.verify(token, key, _ALGORITHMS, leeway=SKEW_SECONDS, **expected)
        realm = claims.get("realm_access")  # where Keycloak has the roles
        return Identity(
            self._prefix + claims["sub"],
            claims["sub"],
            names_in(claims.get("scope") or claims.get("scp")),
            names_in(claims.get("roles") or (isinstance(realm, dict) and realm.get("roles"))),
            str(claims.get("name") or ""),
            str(claims.get("email") or ""),
        )

    def refresh(self) -> asyncio.Task[bool]:
        """Whether it got the keys. Callers that overlap share one request."""
        if not self._fetching or self._fetching.done():
            self._fetching = asyncio.create_task(self._fetch())
        return self._fetching

    def close(self) -> None:
        if self._fetching:
            self._fetching.cancel()

    async def _key(self, key_id: str | None) -> Any:
        age = time.monotonic() - self._fetched_at
        if age > STALE_SECONDS or not self._find(key_id):
            if not await asyncio.shield(self.refresh()):
                raise KeysUnavailable
        elif age > REFRESH_SECONDS:
            self.refresh()
        if key := self._find(key_id):
            return key
        raise InvalidToken(f"the issuer has no key {key_id!r:.100}")

    def _find(self, key_id: str | None) -> Any:
        if key_id is None and len(self._keys) == 1:  # a provider with one key need not name it
            [key_id] = self._keys
        return self._keys.get(key_id)

    async def _fetch(self) -> bool:
        await asyncio.sleep(max(self._tried_at + FETCH_INTERVAL_SECONDS - time.monotonic(), 0))
        try:
            # Making a client reads the CA bundle, which takes a while.
            async with await asyncio.to_thread(httpx.AsyncClient, timeout=5) as client:
                found = await _get(client, discovery_url(self._issuer))
                issuer, keys_url = str(found.get("issuer")), str(found.get("jwks_uri"))
                if issuer.rstrip("/") != self._base:
                    raise ValueError(f"it calls itself {issuer!r:.200}")
                if not is_protected(keys_url):
                    raise ValueError(f"its jwks_uri {keys_url!r:.200} is not HTTPS")
                keys = tokens.read_keys(await _get(client, keys_url), _ALGORITHMS)
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            log.warning("Cannot get the keys of SAM_HTTP_OIDC_ISSUER: %s", reason)
            return False
        finally:
            self._tried_at = time.monotonic()
        # Its own spelling counts: people leave out the slash at the end, or add one.
        self._issuer, self._keys, self._fetched_at = issuer, keys, time.monotonic()
        return True


async def _get(client: httpx.AsyncClient, url: str) -> dict[str, Any]:
    found = (await client.get(url)).raise_for_status().json()
    if not isinstance(found, dict):
        raise ValueError(f"{url} does not give a JSON object")
    return found

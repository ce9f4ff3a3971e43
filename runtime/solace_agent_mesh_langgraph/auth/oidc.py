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
from .tokens import Claims, InvalidToken, Keys, names_in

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


class NotAllowed(Exception):
    """The token is good, but SAM_HTTP_OIDC_ALLOW does not name its user."""


class OidcVerifier:
    def __init__(
        self, issuer: str, audiences: tuple[str, ...], allowed: tuple[str, ...] = ()
    ) -> None:
        self._issuer, self._audiences, self._allowed = issuer, audiences, allowed or ("*",)
        self._base = issuer.rstrip("/")
        # A user's id names the issuer: two providers, or the mesh, can give two people one subject.
        self._prefix = f"oidc:{hashlib.sha256(self._base.encode()).hexdigest()[:8]}:"
        self._keys: Keys = {}
        self._fetched_at = self._tried_at = -math.inf
        self._fetching: asyncio.Task[bool] | None = None

    async def verify(self, token: str) -> Identity:
        """Raises `InvalidToken`, `NotAllowed` or `KeysUnavailable`."""
        issuer, key_id = tokens.peek(token, _ALGORITHMS)
        if str(issuer).rstrip("/") != self._base:
            raise InvalidToken(f"the token's issuer is {issuer!r:.100}")
        key = await self._key(key_id)
        checks = {"issuer": self._issuer, "leeway": SKEW_SECONDS, "options": {"verify_aud": False}}
        claims = tokens.verify(token, key, _ALGORITHMS, **checks)
        if not any(audience in self._audiences for audience in _audiences(claims)):
            raise InvalidToken(f"the token's audience is {_audiences(claims)!r:.200}")
        subject, roles = claims["sub"], _roles(claims)
        if not any(_admits(entry, claims, roles) for entry in self._allowed):
            raise NotAllowed(f"SAM_HTTP_OIDC_ALLOW does not admit the subject {subject!r:.200}")
        # Entra's token for an application has no scopes, and lists its rights as roles.
        is_scoped = "scope" in claims or "scp" in claims
        scopes = claims.get("scope") or claims.get("scp") if is_scoped else claims.get("roles")
        name, email = (str(claims.get(field) or "") for field in ("name", "email"))
        return Identity(self._prefix + subject, subject, names_in(scopes), roles, name, email)

    def refresh(self) -> asyncio.Task[bool]:
        """Fetches the keys, and tells whether that worked. Callers that overlap share a request."""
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
        # Take the issuer's own spelling, since people leave out the slash at the end, or add it.
        self._issuer, self._keys, self._fetched_at = issuer, keys, time.monotonic()
        return True


def _audiences(claims: Claims) -> list[Any]:
    """Cognito's access token has no `aud`, and names its client instead."""
    is_cognitos = "aud" not in claims and claims.get("token_use") == "access"
    named = claims.get("client_id" if is_cognitos else "aud")
    return named if isinstance(named, list) else [named]


def _roles(claims: Claims) -> list[str]:
    realm = claims.get("realm_access")
    keycloaks = isinstance(realm, dict) and realm.get("roles")
    return names_in(claims.get("roles") or keycloaks or claims.get("cognito:groups"))


def _admits(entry: str, claims: Claims, roles: list[str]) -> bool:
    """Whether one entry of SAM_HTTP_OIDC_ALLOW names the token's user."""
    if entry.startswith("role:"):
        return entry.removeprefix("role:") in roles
    # Many issuers let a user type in any address, so only a verified one counts.
    is_verified = claims.get("email_verified") in (True, "true")
    email = str(claims.get("email") or "").lower() if is_verified else ""
    domain = email.rpartition("@")[2]
    if entry.startswith("@"):
        return bool(domain) and entry.lower() == f"@{domain}"
    return entry in ("*", claims["sub"], *roles) or entry.lower() in (email, domain)


async def _get(client: httpx.AsyncClient, url: str) -> dict[str, Any]:
    found = (await client.get(url)).raise_for_status().json()
    if not isinstance(found, dict):
        raise ValueError(f"{url} does not give a JSON object")
    return found

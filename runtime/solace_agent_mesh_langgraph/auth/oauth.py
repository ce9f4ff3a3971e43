"""OAuth2 access tokens that are renewed before they expire."""

import asyncio
import time
from abc import ABC, abstractmethod
from pathlib import Path
from urllib.parse import quote_plus, urlsplit

from ..errors import SetupError, Unreachable
from ..settings.group import latest

JWT_GRANT = "urn:ietf:params:oauth:grant-type:jwt-bearer"
JWT_CLIENT_ASSERTION = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
FILE_LIFETIME_SECONDS = 40.0
UNSTATED_LIFETIME_SECONDS = 300.0
RENEW_AFTER = 0.75  # of a token's life


class TokenSource(ABC):
    """Use it from one event loop. A token that cannot be had is a `SetupError`.

    `prefix` starts the names of the variables that configure it, such as `SOLACE_BROKER_AUTH_`.
    Errors name those variables, and never hold a secret.
    """

    def __init__(self, prefix: str) -> None:
        self.renew_at = 0.0  # by `time.monotonic`
        self._prefix = prefix
        self._token = ""
        self._expires_at = 0.0
        self._renewal: asyncio.Task[str] | None = None

    async def current(self) -> str:
        """Renews a token that is due. If that fails, the token serves until it expires."""
        if time.monotonic() >= self.renew_at:
            try:
                await self.renew()
            except SetupError:
                if time.monotonic() >= self._expires_at:
                    raise
        return self._token

    async def renew(self) -> str:
        """Gets a new token, as after a refusal. Callers that overlap share one request."""
        if not self._renewal or self._renewal.done():
            self._renewal = asyncio.create_task(self._renew())
            # Every caller may be cancelled, and asyncio logs an error that nobody has read.
            self._renewal.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._renewal)

    async def _renew(self) -> str:
        asked_at = time.monotonic()
        self._token, lifetime = await self._fetch()
        self.renew_at, self._expires_at = asked_at + lifetime * RENEW_AFTER, asked_at + lifetime
        return self._token

    @abstractmethod
    async def _fetch(self) -> tuple[str, float]:
        """A token, and the seconds for which it is valid."""

    async def _read(self, path: str, variable: str) -> str:
        try:
            text = await asyncio.to_thread(Path(path).read_text, "utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise SetupError(f"{self._prefix}{variable}: cannot read {path!r}: {error}.") from None
        if not text.strip():
            raise SetupError(f"{self._prefix}{variable}: {path!r} is empty.")
        return text.strip()


class TokenFile(TokenSource):
    """Tokens from a file that something else rotates."""

    def __init__(self, prefix: str, path: str) -> None:
        super().__init__(prefix)
        self._path = path

    async def _fetch(self) -> tuple[str, float]:
        return await self._read(self._path, "TOKEN_FILE"), FILE_LIFETIME_SECONDS


class TokenEndpoint(TokenSource):
    """Tokens from an authorization server, by the client credentials grant.

    The client proves who it is by its secret, or by the JWT in `client_assertion_file` (RFC 7523,
    section 2.2). With `assertion_file`, the JWT in that file is the grant instead (section 2.1).
    """

    def __init__(
        self,
        prefix: str,
        token_url: str,
        *,
        client_id: str | None = None,
        client_secret: str | None = None,
        client_assertion_file: str | None = None,
        assertion_file: str | None = None,
        scope: str | None = None,
        audience: str | None = None,
    ) -> None:
        super().__init__(prefix)
        self._url, self._assertion_file = token_url, assertion_file
        self._client_assertion_file = client_assertion_file
        fields = {"grant_type": "client_credentials", "scope": scope, "audience": audience}
        self._client_id, self._client_secret = client_id or "", client_secret
        if not client_secret:
            fields["client_id"] = client_id
        self._fields = {name: value for name, value in fields.items() if value}

    async def _form(self) -> dict[str, str]:
        """Files are read for each request, because the JWTs in them are short-lived."""
        form = dict(self._fields)
        if path := self._assertion_file:
            form |= {"grant_type": JWT_GRANT, "assertion": await self._read(path, "ASSERTION_FILE")}
        if path := self._client_assertion_file:
            form["client_assertion_type"] = JWT_CLIENT_ASSERTION
            form["client_assertion"] = await self._read(path, "CLIENT_ASSERTION_FILE")
        return form

    async def _fetch(self) -> tuple[str, float]:
        import httpx

        form, basic = await self._form(), None
        if self._client_secret:  # RFC 6749 has both form-encoded before they are joined
            basic = quote_plus(self._client_id), quote_plus(latest(self._client_secret))
        problem = f"No token from {self._prefix}TOKEN_URL ({urlsplit(self._url).hostname})"
        try:
            # Making a client reads the CA bundle, which takes a while.
            client = await asyncio.to_thread(httpx.AsyncClient, auth=basic, timeout=5)
            async with client:
                response = await client.post(self._url, data=form)
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise Unreachable(f"{problem}: {str(error) or type(error).__name__}.") from None
        try:
            answer = response.json()
            if response.is_success and isinstance(token := answer["access_token"], str) and token:
                return token, float(answer.get("expires_in") or UNSTATED_LIFETIME_SECONDS)
            # Only the code: a description may repeat the secret.
            reason = repr(str(answer["error"])[:60])
        except (ValueError, KeyError, TypeError):
            reason = "no access token"
        is_away = response.is_server_error or response.status_code == 429
        raise (Unreachable if is_away else SetupError)(
            f"{problem}: it answered {response.status_code} with {reason}. "
            f"Check the URL and the other {self._prefix}* settings."
        )

"""Sends a peer at a URL a token that is renewed."""

from collections.abc import AsyncGenerator

import httpx

from ..auth.oauth import TokenSource
from ..errors import SetupError
from .call import PeerError


class RenewingAuth(httpx.Auth):
    def __init__(self, tokens: TokenSource) -> None:
        self._tokens = tokens

    async def async_auth_flow(
        self, request: httpx.Request
    ) -> AsyncGenerator[httpx.Request, httpx.Response]:
        """A token that the peer refuses may have been revoked, so a new one gets one more try."""
        for get in (self._tokens.current, self._tokens.renew):
            try:
                request.headers["Authorization"] = f"Bearer {await get()}"
            except SetupError as error:
                raise PeerError(str(error)) from None
            if (yield request).status_code != 401:
                return

"""Finds out who sent an HTTP request."""

import hmac
import logging
import re
import traceback
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.types import Message

from .. import jsontext
from ..agent.definition import Agent
from ..auth import scopes
from ..auth.masking import MASK
from ..auth.user import AccessDenied, User
from ..errors import Unavailable
from ..settings.http import NEEDS_TOKEN, HttpSettings, is_loopback
from ..tasks import Identity
from ..user_ids import AUTH_PREFIX
from .access import Access

if TYPE_CHECKING:
    from ..auth.oidc import OidcVerifier

log = logging.getLogger(__name__)

_FORWARDING = ("forwarded", "x-forwarded-for", "x-real-ip")
_WORD = re.compile(r"[\w-]{6,}")


class Authenticator:
    """Its methods raise `AccessDenied`."""

    def __init__(self, agent: Agent, settings: HttpSettings) -> None:
        self._settings, self._handlers, self._required = settings, agent.auth, agent.required_scopes
        self.oidc: OidcVerifier | None = None
        if settings.issuer:
            from ..auth import oidc

            self.oidc = oidc.OidcVerifier(settings.issuer, settings.audiences, settings.allowed)

    async def check_token(self, request: Request) -> Identity | None:
        """What can be checked before the body is read."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        bearer = given.strip() if scheme.lower() == "bearer" else ""
        if self.oidc:
            return await _verified(self.oidc, bearer)
        if self._handlers:
            return None
        if tokens := self._settings.tokens:
            if not any(hmac.compare_digest(bearer.encode(), token.encode()) for token in tokens):
                reason = "Send the agent's token in the header Authorization: Bearer TOKEN."
                raise AccessDenied(401, reason)
        elif self._settings.loopback_only and not _is_local(request):
            raise AccessDenied(403, f"The agent takes requests from its own machine. {NEEDS_TOKEN}")
        return None

    async def access_for(self, request: Request, body: bytes, identity: Identity | None) -> Access:
        """`identity` is what `check_token` gave."""
        user_id, user = (identity.user_id, User.of(identity)) if identity else (None, None)
        if self._handlers:
            arguments = _arguments(request, body, user)
            try:
                user = await self._handlers.authenticate(arguments)
            except AccessDenied:
                raise
            except Exception as error:
                raise RuntimeError(_without_credentials(error, request)) from None
            held = list(map(str, user.permissions))
            roles = identity.roles if identity else []
            identity = Identity(user.identity, user.identity, held, roles, user.display_name)
            user_id = AUTH_PREFIX + user.identity
        if identity and (lacking := " ".join(scopes.missing(identity.scopes, self._required))):
            challenge = {"www-authenticate": 'Bearer error="insufficient_scope"'}
            raise AccessDenied(403, f"The agent requires these scopes too: {lacking}", challenge)
        return Access(user_id or self._settings.user, identity, user, self._handlers)

    @property
    def needs_body(self) -> bool:
        return bool(self._handlers and {"body", "request"} & {*self._handlers.parameters})


async def _verified(oidc: "OidcVerifier", bearer: str) -> Identity:
    from ..auth.oidc import KeysUnavailable, NotAllowed
    from ..auth.tokens import InvalidToken

    if not bearer:
        raise AccessDenied(401, "Send an access token in the header Authorization: Bearer TOKEN.")
    try:
        return await oidc.verify(bearer)
    except InvalidToken as error:
        log.info("Refused a request: %s", error)
        challenge = {"www-authenticate": 'Bearer error="invalid_token"'}
        raise AccessDenied(401, "Authentication failed", challenge) from None
    except NotAllowed as error:
        log.info("Refused a request: %s", error)
        raise AccessDenied(403, "This user may not call the agent.") from None
    except KeysUnavailable:
        raise Unavailable("The token's issuer is away. Send the request again.") from None


def _arguments(request: Request, body: bytes, user: User | None) -> dict[str, Any]:
    """All that `@auth.authenticate` can ask for. With OIDC, `user` is the token's."""

    async def replay() -> Message:
        return {"type": "http.request", "body": body}

    parsed = jsontext.json_or_text(body.decode(errors="replace")) if body else None
    return {
        "authorization": request.headers.get("authorization"),
        "body": parsed if isinstance(parsed, dict) else {},
        "headers": dict(request.headers.raw),
        "method": request.method,
        "path": request.scope["path"],
        "path_params": request.path_params,
        "query_params": request.query_params,
        "request": Request(request.scope, replay),
        "scope": request.scope,
        "scopes": user.permissions if user else [],
        "user": user,
    }


def _without_credentials(error: Exception, request: Request) -> str:
    """A traceback for the log. A `KeyError` would quote the token, in whichever header it came."""
    sent = set(_WORD.findall(" ".join([*request.headers.values(), *request.query_params.values()])))
    report = "".join(traceback.format_exception(error))
    masked = _WORD.sub(lambda word: MASK if word[0] in sent else word[0], report)
    return f"@auth.authenticate failed:\n{masked}"


def _is_local(request: Request) -> bool:
    """A proxy's requests come from this machine too, as do a web page's whose name points here."""
    if not request.client or any(name in request.headers for name in _FORWARDING):
        return False
    host = request.headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return is_loopback(request.client.host) and is_loopback(name)

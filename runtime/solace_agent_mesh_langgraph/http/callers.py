"""Who sent an HTTP request, and what that sender may do."""

import copy
import hmac
import logging
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal
from uuid import UUID

from starlette.requests import Request as HttpRequest
from starlette.types import Message

from .. import jsontext
from ..agent.definition import Agent
from ..auth import scopes
from ..auth.masking import MASK
from ..auth.user import AccessDenied, User
from ..engine.service import TaskService
from ..errors import Unavailable
from ..jsontext import jsonable
from ..protocol.methods import ListTasks
from ..settings.http import NEEDS_TOKEN, HttpSettings, is_loopback
from ..tasks import Identity, Request
from ..user_ids import AUTH_PREFIX

if TYPE_CHECKING:
    from ..auth.handlers import AuthHandlers
    from ..auth.oidc import OidcVerifier

log = logging.getLogger(__name__)

_FORWARDING = ("forwarded", "x-forwarded-for", "x-real-ip")
_WORD = re.compile(r"[\w-]{6,}")

Action = Literal["read", "update"]


class Authenticator:
    """Finds out who sent a request. Its methods raise `AccessDenied`."""

    def __init__(self, agent: Agent, settings: HttpSettings) -> None:
        self._settings, self._handlers, self._required = settings, agent.auth, agent.required_scopes
        self.oidc: OidcVerifier | None = None
        if settings.issuer:
            from ..auth import oidc

            self.oidc = oidc.OidcVerifier(settings.issuer, settings.audiences, settings.allowed)

    async def check_token(self, request: HttpRequest) -> Identity | None:
        """Makes the checks that need no body. Gives an identity if an OIDC token proves one."""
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

    async def access_for(
        self, request: HttpRequest, body: bytes, identity: Identity | None
    ) -> "Access":
        """Runs the project's `authenticate`, and checks the scopes. `check_token` comes first."""
        user_id, user = (identity.user_id, User.of(identity)) if identity else (None, None)
        if self._handlers:
            arguments = _arguments(request, body, user)
            if "body" in self._handlers.parameters:  # parsed only if asked for: it may be large
                parsed = jsontext.json_or_text(body.decode(errors="replace"))
                arguments["body"] = parsed if isinstance(parsed, dict) else {}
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


def _arguments(request: HttpRequest, body: bytes, user: User | None) -> dict[str, Any]:
    """What `@auth.authenticate` can ask for, except `body`. With OIDC, `user` is the token's."""

    async def replay() -> Message:
        return {"type": "http.request", "body": body}

    return {
        "authorization": request.headers.get("authorization"),
        "headers": dict(request.headers.raw),
        "method": request.method,
        "path": request.scope["path"],
        "path_params": request.path_params,
        "query_params": request.query_params,
        "request": HttpRequest(request.scope, replay),
        "scope": request.scope,
        "scopes": user.permissions if user else [],
        "user": user,
    }


def _without_credentials(error: Exception, request: HttpRequest) -> str:
    """A traceback with the request's headers masked, since a `KeyError` could quote the token."""
    sent = set(_WORD.findall(" ".join([*request.headers.values(), *request.query_params.values()])))
    report = "".join(traceback.format_exception(error))
    masked = _WORD.sub(lambda word: MASK if word[0] in sent else word[0], report)
    return f"@auth.authenticate failed:\n{masked}"


def _is_local(request: HttpRequest) -> bool:
    """Checks the headers, since a proxy, or a web page whose name points here, is local too."""
    if not request.client or any(name in request.headers for name in _FORWARDING):
        return False
    host = request.headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return is_loopback(request.client.host) and is_loopback(name)


@dataclass(frozen=True)
class Access:
    """What one sender may do, according to the project's `@auth.on` handlers.

    Every user has tasks of their own whatever the handlers say, so handlers can only allow less.
    To a handler, a conversation is a thread and a message is a run.
    """

    user_id: str  # whose tasks these are
    identity: Identity | None = None
    user: User | None = None
    handlers: "AuthHandlers | None" = None

    async def allows(self, action: Action, task: Request) -> bool:
        """False if the task should seem not to exist. Every method can raise `AccessDenied`."""
        ids = {"thread_id": _uuid(task.context_id), "run_id": _uuid(task.task_id)}
        passes = await self._filter(action, {**ids, "metadata": {}})
        return passes(_metadata(task))

    async def listing(self, asked: ListTasks) -> Callable[[Request], bool]:
        """Gives the test of whether a task is listed."""
        value = {"metadata": {}, "values": {}, "limit": asked.page_size, "offset": asked.offset}
        passes = await self._filter("search", value | {"thread_id": _uuid(asked.context_id)})
        return lambda task: passes(_metadata(task))

    async def admit(self, request: Request, service: TaskService) -> Request:
        """Gives the request with its sender's identity, and the metadata that handlers add."""
        if not (self.identity and self.handlers and self.handlers.guards_threads):
            return replace(request, identity=self.identity)
        thread_id, where = _uuid(request.context_id), {"context_id": request.context_id}
        earlier, _ = await service.list_tasks(request.origin, self.user_id, limit=1, **where)
        thread: dict[str, Any] = {"thread_id": thread_id, "metadata": {}, "if_exists": "do_nothing"}
        if earlier:
            thread["metadata"] = _metadata(earlier[0].request)
        else:
            await self._filter("create", thread)
        kwargs = {
            "input": {"messages": [{"role": "user", "content": request.content.text}]},
            "config": {"configurable": {}, "metadata": {}},
            "context": {},
        }
        run: dict[str, Any] = {
            "thread_id": thread_id,
            "run_id": _uuid(request.task_id),
            "assistant_id": None,
            "status": "pending",
            "multitask_strategy": "enqueue",
            "metadata": {},
            "kwargs": copy.deepcopy(kwargs),
        }
        passes = await self._filter("create_run", run)
        if run["kwargs"] != kwargs:  # refuse, since the change may be meant to restrict the run
            raise NotImplementedError(
                'An auth handler changed value["kwargs"], which has no effect here. Have the graph '
                'read value["metadata"] or langgraph_auth_user instead.'
            )
        metadata = jsonable(thread["metadata"] | run["metadata"])
        if not passes(thread["metadata"] if earlier else metadata):
            raise AccessDenied(403, "Forbidden")
        return replace(request, identity=replace(self.identity, metadata=metadata))

    async def _filter(self, action: str, value: dict[str, Any]) -> Callable[[dict[str, Any]], bool]:
        if not (self.handlers and self.user):
            return lambda _: True
        from ..auth.handlers import matches

        wanted = jsonable(await self.handlers.authorize(self.user, "threads", action, value))
        return lambda metadata: matches(metadata, wanted)


def _metadata(task: Request) -> dict[str, Any]:
    return task.identity.metadata if task.identity else {}


def _uuid(name: str | None) -> UUID | str | None:
    """LangGraph's ids are UUIDs, and A2A's can be any text."""
    try:
        return UUID(name) if name and str(UUID(name)) == name else name
    except ValueError:
        return name

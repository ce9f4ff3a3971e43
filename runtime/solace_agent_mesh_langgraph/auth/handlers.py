"""Runs the handlers of the `Auth` object that "auth" in langgraph.json names."""

import asyncio
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from langgraph_sdk import Auth

from ..errors import SetupError
from ..graph.compat import auth_handlers_of
from .user import AccessDenied, User

Filter = dict[str, Any]

_PARAMETERS = (
    "authorization body headers method path path_params query_params request scope scopes user"
).split()
# The events that happen here. There are no assistants or crons, and no caller deletes a thread.
_EVENTS = [
    *(("threads", action) for action in "create create_run read search update".split()),
    *(("store", action) for action in "put get search delete list_namespaces".split()),
]
_FALLBACKS = [("*", "*"), ("threads", "*"), ("store", "*")]  # these may rightly never run


class AuthHandlers:
    def __init__(self, auth: object, skipped: tuple[str, ...]) -> None:
        """Raises `SetupError` for a handler that would not run, unless it is `skipped`."""
        if not isinstance(auth, Auth):
            raise SetupError(f"auth.path names a {type(auth).__name__}. Name a langgraph_sdk.Auth.")
        self._authenticate, self._handlers = auth_handlers_of(auth)
        if self._authenticate is None:
            raise SetupError("auth.path names an Auth with no @auth.authenticate. Add one.")
        self.parameters = _parameters_of(self._authenticate)
        self._check_that_all_run(skipped)

    @property
    def guards_store(self) -> bool:
        return any(resource == "store" for resource, _ in self._handlers)

    @property
    def guards_threads(self) -> bool:
        return any(resource in ("threads", "*") for resource, _ in self._handlers)

    async def authenticate(self, arguments: Mapping[str, Any]) -> User:
        """Raises `AccessDenied`, or whatever else the handler raises."""
        given = {name: arguments[name] for name in self.parameters}
        with _refusing(401):
            if inspect.iscoroutinefunction(self._authenticate):
                result = self._authenticate(**given)
            else:
                result = await asyncio.to_thread(self._authenticate, **given)
            return _user_from(await result if inspect.isawaitable(result) else result)

    async def authorize(self, user: User, resource: Any, action: Any, value: Any) -> Filter:
        """The handler may change `value`. Raises `AccessDenied`."""
        if (handler := self._handler_for(resource, action)) is None:
            return {}
        context = Auth.types.AuthContext(user.permissions, user, resource, action)
        with _refusing(403):
            result = await handler(ctx=context, value=value)
        if result is False:
            raise AccessDenied(403, "Forbidden")
        if not (result is None or result is True or isinstance(result, dict)):
            raise TypeError(
                f"{handler.__name__} returned a {type(result).__name__}. "
                "Return None, a bool or a filter."
            )
        return result if isinstance(result, dict) else {}

    def _handler_for(self, resource: str, action: str) -> Any:
        """The most specific handler for the event, or None."""
        keys = [(resource, action), (resource, "*")]
        # A general handler is written for requests, and would refuse the graph its own store.
        keys += [] if resource == "store" else [("*", action), ("*", "*")]
        return next((self._handlers[key] for key in keys if key in self._handlers), None)

    def _check_that_all_run(self, skipped: tuple[str, ...]) -> None:
        # One function often serves several events, and runs if any of them happens.
        running = [self._handler_for(*event) for event in _EVENTS]
        unused = {
            f"{resource}.{action}".removesuffix(".*")
            for (resource, action), handler in self._handlers.items()
            if handler not in running and (resource, action) not in _FALLBACKS
        }
        if left := sorted(
            each for each in unused if {each, each.split(".")[0]}.isdisjoint(skipped)
        ):
            raise SetupError(
                f"The auth handlers for {', '.join(left)} would never run, since no caller can do "
                "that here. If the agent is safe without them, set "
                f"AGENT_AUTH_SKIP={','.join([*skipped, *left])}."
            )


def matches(metadata: Mapping[str, Any], wanted: Filter) -> bool:
    """Whether a thread passes a handler's filter. With an unknown operator it does not."""
    return all(_meets(metadata, key, condition) for key, condition in wanted.items())


def _meets(metadata: Mapping[str, Any], key: str, condition: Any) -> bool:
    if key in ("$or", "$and"):
        return (any if key == "$or" else all)(matches(metadata, each) for each in condition)
    if key not in metadata:
        return False
    match condition, metadata[key]:
        case {"$eq": expected, **others}, value if not others:
            return bool(value == expected)
        case {"$contains": part, **others}, list(values) if not others:
            return all(each in values for each in (part if isinstance(part, list) else [part]))
    return bool(metadata[key] == condition)


def _parameters_of(authenticate: Any) -> list[str]:
    parameters = inspect.signature(authenticate).parameters
    for name, each in parameters.items():
        is_required = each.default is each.empty and each.kind is not each.VAR_KEYWORD
        marks = each.default, *getattr(each.annotation, "__metadata__", ())
        is_injected = any(type(mark).__module__.startswith("fastapi") for mark in marks)
        if is_injected or (is_required and name not in _PARAMETERS):
            raise SetupError(
                f"@auth.authenticate cannot be given its parameter {name!r}. It can have these, "
                f"with no FastAPI dependency: {', '.join(_PARAMETERS)}."
            )
    return [name for name in parameters if name in _PARAMETERS]


def _user_from(result: Any) -> User:
    permissions, user = result if type(result) is tuple else (None, result)
    if isinstance(user, str):
        user = {"identity": user}
    if isinstance(user, Mapping):
        fields, source = dict(user), None
    else:
        public = [name for name in getattr(user, "__dict__", ()) if not name.startswith("_")]
        names = *public, "identity", "display_name", "is_authenticated", "permissions"
        fields, source = {name: getattr(user, name) for name in names if hasattr(user, name)}, user
    if fields.get("identity") in (None, ""):
        raise TypeError("@auth.authenticate must return a user's id, or a user with an `identity`.")
    permissions = permissions or fields.get("permissions") or ()
    fields["permissions"] = permissions.split() if isinstance(permissions, str) else [*permissions]
    return User(fields, source)


@contextmanager
def _refusing(status: int) -> Iterator[None]:
    """Turns a handler's refusal into `AccessDenied`. A failed assertion gets `status`."""
    try:
        yield
    except AssertionError as error:
        raise AccessDenied(status, str(error) or "Access denied") from None
    except Exception as error:
        refusal: Any = error  # the SDK's HTTPException, or Starlette's
        if "HTTPException" not in [kind.__name__ for kind in type(error).__mro__]:
            raise
        raise AccessDenied(refusal.status_code, str(refusal.detail), refusal.headers) from None

"""The ASGI app: JSON-RPC at `/`, the card and the probes.

`A2AApp` reads a request and turns every error into a response. `Handler` does what the method asks.
"""

import copy
import hashlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from functools import lru_cache
from typing import Any

from a2a.compat.v0_3.conversions import to_core_agent_card
from a2a.compat.v0_3.types import AgentCard
from a2a.utils.error_handlers import build_error_details
from a2a.utils.errors import JSON_RPC_ERROR_CODE_MAP
from google.protobuf.json_format import MessageToDict
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import jsontext
from ..agent.definition import Agent
from ..auth.user import AccessDenied
from ..errors import Busy, Unavailable
from ..protocol import jsonrpc
from ..protocol.encoder import ENCODERS
from ..protocol.jsonrpc import Json, RpcCall, RpcError, RpcId, write_result
from ..protocol.methods import CARD_PATHS
from ..protocol.versions import METHODS
from ..settings.http import HttpSettings, discovery_url
from ..tasks import MAX_ID_LENGTH
from .callers import Access
from .handlers import Handler, Stream
from .probes import Probes
from .slow_clients import BodyTooLarge, BodyTooSlow, read_body
from .transport import HttpTransport

log = logging.getLogger(__name__)

JSON = "application/json"
BEFORE_DRAIN = "sam.before_drain"  # in the ASGI scope: whether the connection predates any drain
_STREAM_HEADERS = {"cache-control": "no-store", "x-accel-buffering": "no"}
_VERSION_OF = {name: version for version, names in METHODS.items() for name in names}
# Fields of the card's file that are left out, since they would not be true of the card as served.
_REPLACED = (
    "additionalInterfaces security securitySchemes signatures supportedInterfaces "
    "supportsAuthenticatedExtendedCard"
)
_SDK_ERRORS = {code: kind for kind, code in JSON_RPC_ERROR_CODE_MAP.items()}


class A2AApp:
    def __init__(self, agent: Agent, transport: HttpTransport, probes: Probes) -> None:
        self.transport = transport
        self._card, self._settings, self._probes = agent.card, transport.settings, probes
        self._security = _security_of(agent, transport.settings)
        self._card_at = lru_cache(maxsize=8)(self._encode_card)  # peers fetch it for every call
        self._max_bytes = transport.engine.settings.max_request_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        try:
            response = await self._respond(Request(scope, receive))
        except ClientDisconnect:
            return
        try:
            await response(scope, receive, send)
        finally:
            if isinstance(response, EventStream):
                await response.results.aclose()

    async def _respond(self, request: Request) -> Response:
        path = request.scope["path"].removeprefix(request.scope.get("root_path", "")) or "/"
        if path == "/":
            if request.method != "POST":
                hint = "Send JSON-RPC here by POST. The card is at .well-known/agent-card.json\n"
                return PlainTextResponse(hint, 405, {"allow": "POST"})
            return await self._call(request)
        if path in CARD_PATHS:
            return self._give_card(request)
        if answer := await self._probes.answer(path):
            status, body, kind = answer
            return Response(body, status, media_type=kind)
        return PlainTextResponse("Not found\n", 404)

    async def _call(self, request: Request) -> Response:
        rpc_id, access, refusals = None, None, self.transport.engine.refusals
        try:
            call, access = await self._read(request)
            rpc_id = call.id
            result = await self._dispatch(call, request, access)
            if isinstance(result, AsyncGenerator):
                # Up to its first event a stream can still be refused, with a status of its own.
                return EventStream(rpc_id, await anext(result), result)
            return Response(write_result(rpc_id, result), media_type=JSON)
        except ClientDisconnect:
            raise
        except BodyTooLarge:
            refusals["invalid"] += 1
            return _error(None, jsonrpc.too_large(self._max_bytes), 413)
        except BodyTooSlow as error:
            refusals["invalid"] += 1
            return _refusal(None, AccessDenied(408, str(error), {"connection": "close"}))
        except AccessDenied as refusal:
            refusals["denied"] += 1
            return _refusal(rpc_id, refusal)
        except Unavailable as error:
            refusals["busy" if isinstance(error, Busy) else "unavailable"] += 1
            return _error(rpc_id, error, 503, {"retry-after": "1"})
        except RpcError as error:
            refusals["invalid"] += 1
            is_unread = not access and error.code == jsonrpc.CONTENT_TYPE_NOT_SUPPORTED
            return _error(rpc_id, error, 415 if is_unread else 200)
        except Exception as error:  # with no `access` yet, the project's `authenticate` failed
            return _error(rpc_id, error, 200 if access else 500)

    async def _read(self, request: Request) -> tuple[RpcCall, Access]:
        authenticator, limit = self.transport.authenticator, self._max_bytes
        identity, access = await authenticator.check_token(request), None
        if not authenticator.needs_body:  # first, so that a stranger's upload takes no room
            access = await authenticator.access_for(request, b"", identity)
        # Take only JSON: a web page can post the other types anywhere without a CORS check.
        if not request.headers.get("content-type", "").partition(";")[0].strip().endswith("json"):
            raise RpcError(jsonrpc.CONTENT_TYPE_NOT_SUPPORTED, f"Send {JSON}.")
        body = await read_body(request, limit, self.transport.engine.admission)
        access = access or await authenticator.access_for(request, body, identity)
        return jsonrpc.read_call(body, limit), access

    async def _dispatch(self, call: RpcCall, request: Request, access: Access) -> Any:
        if _version(request) not in (None, *METHODS):
            reason = f"This agent speaks A2A {', '.join(METHODS)}."
            raise RpcError(jsonrpc.VERSION_NOT_SUPPORTED, reason)
        if not (version := _VERSION_OF.get(call.method)):
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, "Method not found.")
        if len(str(call.id)) > MAX_ID_LENGTH:  # every event of a stream repeats it
            reason = f"The request's id is longer than {MAX_ID_LENGTH} characters."
            raise RpcError(jsonrpc.INVALID_REQUEST, reason)
        headers = request.headers
        trace = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
        before_drain = request.scope.get(BEFORE_DRAIN, False)
        handler = Handler(
            self.transport, ENCODERS[version], access, trace, before_drain=before_drain
        )
        method = METHODS[version][call.method](call.params)
        call.params.clear()  # frees an upload's base64, which would otherwise last as its task does
        return await handler.answer(method)

    def _give_card(self, request: Request) -> Response:
        url = self._settings.public_url or _url_as_called(request)
        body = self._card_at(url, _version(request))
        headers = {
            "etag": f'"{hashlib.sha256(body).hexdigest()[:32]}"',
            "cache-control": "private, max-age=60",
            "vary": "A2A-Version",
        }
        if request.headers.get("if-none-match") == headers["etag"]:
            return Response(None, 304, headers)
        return Response(body, 200, headers, JSON)

    def _encode_card(self, url: str, version: str | None) -> bytes:
        card = _write_card(self._card, self._security, self._settings, url, version)
        return jsontext.encode(card)


class AgentPaths:
    """Several agents behind one listener, each under its name."""

    def __init__(self, apps: Mapping[str, ASGIApp], probes: Probes) -> None:
        self._apps, self._probes = apps, probes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = scope["path"].removeprefix("/").partition("/")[0]
        app: ASGIApp
        if answer := await self._probes.answer(scope["path"]):
            app = Response(answer[1], answer[0], media_type=answer[2])
        elif name in self._apps:
            app, scope = self._apps[name], {**scope, "root_path": f"/{name}"}
        else:
            paths = ", ".join(f"/{each}/" for each in self._apps)
            app = PlainTextResponse(f"Not found. The agents are at {paths}\n", 404)
        await app(scope, receive, send)


class EventStream(StreamingResponse):
    def __init__(self, rpc_id: RpcId, first: Json | None, results: Stream) -> None:
        self.results = results
        super().__init__(self._events(rpc_id, first), 200, _STREAM_HEADERS, "text/event-stream")

    async def _events(self, rpc_id: RpcId, first: Json | None) -> AsyncIterator[bytes]:
        yield _event(write_result(rpc_id, first))
        del first  # frees the task's history, which can hold an upload
        try:
            async for result in self.results:
                yield _event(write_result(rpc_id, result)) if result else b": alive\n\n"
        except Exception as error:
            yield _event(bytes(_error(rpc_id, error).body))


def _event(data: bytes) -> bytes:
    # Escape Unicode's other line breaks, since some clients split an event at them.
    for separator in "" if data.isascii() else "\x85\u2028\u2029":
        data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: %b\n\n" % data


def _error(
    rpc_id: RpcId, error: Exception, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    if isinstance(error, Unavailable):
        error = RpcError(jsonrpc.INTERNAL_ERROR, str(error))
    elif not isinstance(error, RpcError):
        log.error("The runtime failed on a request", exc_info=error)
        reason = "The agent ran into an error; its log has the details."
        error = RpcError(jsonrpc.INTERNAL_ERROR, reason)
    details = build_error_details(_SDK_ERRORS[error.code](str(error)))
    body = jsonrpc.write_error(error.rpc_id if rpc_id is None else rpc_id, error, data=details)
    return Response(body, status, headers, JSON)


def _refusal(rpc_id: RpcId, refusal: AccessDenied) -> Response:
    headers = {"www-authenticate": "Bearer"} if refusal.status == 401 else {}
    headers |= {name.lower(): value for name, value in refusal.headers.items()}
    return _error(rpc_id, RpcError(jsonrpc.INVALID_REQUEST, str(refusal)), refusal.status, headers)


def _version(request: Request) -> str | None:
    given = request.headers.get("a2a-version", "").strip()
    return ".".join(given.split(".")[:2]) or None


def _url_as_called(request: Request) -> str:
    """Only the caller knows under which name and port the container can be reached."""

    def forwarded(name: str) -> str:
        return request.headers.get(f"x-forwarded-{name}", "").partition(",")[0].strip()

    scheme = "https" if forwarded("proto") == "https" else request.scope["scheme"]
    host = forwarded("host") or request.base_url.netloc
    return f"{scheme}://{host}{request.scope.get('root_path', '').rstrip('/')}/"


# The agent's card, as callers over HTTP need it.


def _security_of(agent: Agent, settings: HttpSettings) -> Json:
    """The card's fields that say how callers log in, in A2A 0.3, which took them from OpenAPI."""
    scheme: Json = {"type": "http", "scheme": "bearer"}
    if settings.issuer:
        scheme = {"type": "openIdConnect", "openIdConnectUrl": discovery_url(settings.issuer)}
        return {
            "securitySchemes": {"oidc": scheme},
            "security": [{"oidc": [*agent.required_scopes]}],
        }
    if agent.auth and (written := agent.project.auth.get("openapi")):
        try:
            schemes = written["securitySchemes"]
            security = written.get("security") or [{name: []} for name in schemes]
            declared = {"securitySchemes": schemes, "security": security}
            _write_card(agent.card, declared, settings, "", None)
            return declared
        except (ValueError, KeyError, TypeError):
            log.warning("A2A cannot declare auth.openapi, so the card asks for a bearer token.")
    declared = {"securitySchemes": {"bearer": scheme}, "security": [{"bearer": []}]}
    return declared if settings.token or agent.auth else {}


def _write_card(
    card: Json, security: Json, settings: HttpSettings, url: str, version: str | None
) -> Json:
    """Unless 1.0 is asked for, gives a card that clients of both versions can read."""
    old = {name: value for name, value in card.items() if name not in _REPLACED.split()}
    old |= {"url": url, "protocolVersion": "0.3.0", "preferredTransport": "JSONRPC"}
    able = {"streaming": True, "pushNotifications": bool(settings.push_hosts)}
    old["capabilities"] = card["capabilities"] | able
    old |= copy.deepcopy(security)
    new = MessageToDict(to_core_agent_card(AgentCard.model_validate(old)))
    new["supportedInterfaces"] = [
        {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": each} for each in METHODS
    ]
    # Protobuf leaves out empty lists that the specification requires, and rounds numbers.
    new["skills"] = [{"tags": [], **skill} for skill in new.get("skills", [])]
    new["capabilities"]["extensions"] = old["capabilities"]["extensions"]
    if version == "1.0":
        return new
    for name, scheme in old.get("securitySchemes", {}).items():
        scheme |= new["securitySchemes"][name]
    return new | old

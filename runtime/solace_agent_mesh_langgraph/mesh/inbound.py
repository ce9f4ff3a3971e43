"""Reads a SAM request: the user's own words, who is asking, and how to reach them."""

import hashlib
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .. import clock, jsontext
from ..protocol import sam
from ..protocol.jsonrpc import INVALID_REQUEST, Json, RpcCall, RpcError, invalid_params, is_id
from ..protocol.methods import read_content
from ..tasks import MAX_ID_LENGTH, Content, Identity, Request, Requester, Route
from ..user_ids import from_mesh
from .common import Topics, publishable
from .solace import Message

ORIGIN = "mesh"
DEFAULT_USER = "default_user"
SUBTASK_PREFIX = "a2a_subtask_"
CONTEXT_PREFIX = "event-mesh-session-"  # SAM 1.28 makes such a context for each broker event

_TRACE_FIELD = re.compile(r"[ -~]{1,512}")
_REMINDER = re.compile(r"\s*REMINDER: When you complete this task")
# The closing quote is optional, so that an open string is scanned only once.
_PYTHON_TOKEN = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|True|False|None""")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class Untrusted(RpcError):
    """SAM's own refusal. Only the log gets the `reason`, which would help a forger."""

    def __init__(self, reason: str, *, lacks_scopes: bool = False) -> None:
        text = "Access denied: insufficient scopes" if lacks_scopes else "Authentication failed"
        super().__init__(INVALID_REQUEST, text)
        self.reason, self.lacks_scopes = reason, lacks_scopes


class KeyAwaited(Exception):
    """The message is held until a trust card brings its token's key, and then dispatched again."""


def read_request(
    call: RpcCall,
    message: Message,
    topics: Topics,
    identity: Identity | None = None,
    *,
    may_have_waited: bool = True,
) -> Request:
    """Unless a message `may_have_waited` on the queue, its age shows its sender's clock lag."""
    if not is_id(call.id):
        reason = f"The request needs an id of up to {MAX_ID_LENGTH} characters, to name the task."
        raise RpcError(INVALID_REQUEST, reason)
    sent = _checked_message(call.params)
    metadata = sent.get("metadata") or {}
    node, parts = _without_node_request(sam.without_timestamp(sent["parts"]))
    content = sam.without_preamble(read_content(parts)) if parts else Content()
    task_id, properties = str(call.id), message.properties
    if sent.get("taskId") not in (None, "", task_id):
        metadata = metadata | {"resumes_task_id": sent["taskId"]}
    delegated = node is not None or metadata.get("sessionBehavior") == "RUN_BASED"
    delegator = properties.get("delegating_agent_name") or metadata.get("workflow_name") or ""
    route, sent_at = _route(call, properties, topics, node), _sent_at(message)
    route["trace"] = _trace(properties, metadata)
    context_id = str(sent.get("contextId") or task_id)
    if _is_unattended(properties, context_id):
        route["unattended"] = True
    is_event = properties.get("trigger") == "event" or context_id.startswith(CONTEXT_PREFIX)
    if is_event and node is None and not metadata.get("parentTaskId"):
        content = with_payload(content)
    route["clock_lag"] = 0 if may_have_waited else clock.now() - sent_at
    return Request(
        task_id=task_id,
        context_id=context_id,
        message_id=str(sent.get("messageId") or task_id),
        user_id=user_of(properties),
        content=content,
        origin=ORIGIN,
        metadata=metadata,
        route=route,
        delegator=str(delegator) if delegated else None,
        parent_task_id=str(metadata.get("parentTaskId") or "") or None,
        sent_at=sent_at,
        identity=identity,
    )


def task_ids(named: str) -> list[str]:
    """The tasks that a cancel can mean. After a timeout, SAM 1.28 cancels without the prefix."""
    return [named] if named.startswith(SUBTASK_PREFIX) else [named, SUBTASK_PREFIX + named]


def requester_of(properties: dict[str, Any]) -> Requester:
    return Requester(ORIGIN, user_of(properties) if properties.get("userId") else None)


def user_of(properties: dict[str, Any]) -> str:
    return from_mesh(str(properties.get("userId") or DEFAULT_USER))


def reply_topic(properties: dict[str, Any], topics: Topics) -> str | None:
    client = str(properties.get("clientId") or "default_client")
    return publishable(properties.get("replyTo") or topics.client_response(client))


def whole_number(value: Any) -> int | None:
    """SAM 1.28 sends numbers, and SAM 2 strings."""
    return int(str(value)) if re.fullmatch(r"[0-9]{1,18}", str(value)) else None


def _checked_message(params: Json) -> Json:
    sent = params.get("message")
    if not isinstance(sent, dict) or not sent.get("parts"):
        raise invalid_params("message must be an object with at least one part")
    if not isinstance(sent.get("metadata") or {}, dict):
        raise invalid_params("message.metadata must be an object")
    for name in ("contextId", "messageId", "taskId"):
        if sent.get(name) not in (None, "") and not is_id(sent[name]):
            raise invalid_params(f"message.{name} must be text of up to {MAX_ID_LENGTH} characters")
    return sent


def _without_node_request(parts: Any) -> tuple[dict[str, Any] | None, Any]:
    """Gives the workflow node's request, if this is one, and the parts that remain."""
    match parts:
        case [{"data": {"type": "structured_invocation_request"} as node}, *rest]:
            return dict(node), [part for part in rest if not _is_reminder(part)]
    return None, parts


def _is_reminder(part: Any) -> bool:
    return isinstance(part, dict) and bool(_REMINDER.match(str(part.get("text"))))


def _route(
    call: RpcCall, properties: dict[str, Any], topics: Topics, node: dict[str, Any] | None
) -> Route:
    if (topic := reply_topic(properties, topics)) is None:
        raise RpcError(INVALID_REQUEST, "Its replyTo is not a topic.")
    status_topic = publishable(properties.get("a2aStatusTopic"))
    sam2 = "traceId" in properties
    route: Route = {
        "rpc_id": call.id,
        "reply_topic": topic,
        "status_topic": status_topic,
        "streams": bool(status_topic) and call.method == "message/stream",
        "sam2": sam2,
        "forms": bool(status_topic) and sam2 and _can_show_forms(properties),
    }
    if node is not None:
        route["node"] = {
            "output_name": str(node.get("suggested_output_filename") or "output.json"),
            "has_schema": bool(node.get("output_schema")),
        }
    return route


def _is_unattended(properties: dict[str, Any], context_id: str) -> bool:
    """Whether no person is there to answer a question.

    SAM 2 names the trigger. In SAM 1.28 the context's id shows it, to the target's peers too.
    An MCP client counts too: a model writes its calls, and nothing shows that a person agreed.
    """
    return (
        properties.get("trigger") in ("scheduled", "event", "eval")
        or str(properties.get("clientId")).startswith("scheduler_")
        or context_id.startswith(("scheduled_task_", CONTEXT_PREFIX, "mcp-client-"))
    )


def _trace(properties: dict[str, Any], metadata: dict[str, Any]) -> dict[str, str]:
    """The caller's W3C trace context, or else a context that is made from SAM 2's `traceId`."""
    for given in (properties, metadata):
        found = {name: str(given.get(name) or "") for name in ("traceparent", "tracestate")}
        context = {name: text for name, text in found.items() if _TRACE_FIELD.fullmatch(text)}
        if "traceparent" in context:
            return context
    trace_id = str(properties.get("traceId") or "").replace("-", "").lower()
    if trace_id and not re.fullmatch(r"[0-9a-f]{32}", trace_id):
        trace_id = hashlib.sha256(ascii(trace_id).encode()).hexdigest()[:32]
    return {"traceparent": f"00-{trace_id}-{trace_id[16:]}-01"} if trace_id else {}


def _can_show_forms(properties: dict[str, Any]) -> bool:
    capabilities = properties.get("gatewayCapabilities")
    if isinstance(capabilities, str):
        with suppress(ValueError):
            capabilities = jsontext.parse(capabilities)
    if isinstance(capabilities, dict):
        return capabilities.get("interactive_user_input") is not False
    # Peers and workflows do not pass the capabilities on.
    return properties.get("trigger") == "interactive"


def _sent_at(message: Message) -> float:
    milliseconds = whole_number(message.properties.get("timestamp"))
    now = clock.now()
    # Rounded up, or an instant answer would seem to be older than its question.
    return min(now, (milliseconds + 1) / 1000 if milliseconds else message.sent_at or now)


def with_payload(content: Content) -> Content:
    """Reads the payload of a broker event, which SAM's event gateway sends as text.

    An object or a list becomes data, and its text JSON. Any other text stays as it is.
    """
    text = content.text
    if content.data or not text.lstrip().startswith(("{", "[")):
        return content
    with suppress(ValueError):
        return replace(content, data=[jsontext.parse(text)])
    # Without a template the gateway sends Python's `str(payload)`. `ast.literal_eval` would read
    # that too, but without the JSON parser's limits on memory.
    with suppress(ValueError):
        text = _PYTHON_TOKEN.sub(_as_json, text)
        return replace(content, text=text, data=[jsontext.parse(text)])
    return content


def _as_json(token: re.Match[str]) -> str:
    return _CONSTANTS.get(token[0]) or jsontext.dump(
        token[0][1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
    )

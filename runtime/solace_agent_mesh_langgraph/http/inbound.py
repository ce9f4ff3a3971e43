"""Turns a message into the engine's request: a task's first turn, or its next."""

import hmac
import json
import uuid

from ..engine.answers import answer_to
from ..protocol.dialect import message_id_of
from ..protocol.jsonrpc import UNSUPPORTED_OPERATION, RpcError, require
from ..protocol.methods import SendMessage
from ..tasks import Request, Route, TurnRecord

ORIGIN = "http"


def first_request(send: SendMessage, route: Route, user: str, secret: bytes) -> Request:
    """The ids follow from the message, so that a retry is the same task on any replica.

    Without the `secret`, nobody can work them out from a guess at the message.
    """
    content = send.content
    files = [(file.name, file.uri, len(file.content or b"")) for file in content.files]
    said = [user, send.context_id, send.message_id, content.text, content.data, files]
    digest = hmac.new(secret, json.dumps(said, sort_keys=True).encode(), "sha256")
    for file in content.files:
        digest.update(file.content or b"")
    seed = digest.digest()
    is_delegated = send.metadata.get("sessionBehavior") == "RUN_BASED"
    parent = str(send.metadata.get("parentTaskId") or "") or None
    return Request(
        task_id=str(uuid.UUID(bytes=seed[:16], version=4)),
        context_id=send.context_id or str(uuid.UUID(bytes=seed[16:], version=4)),
        message_id=send.message_id,
        user_id=user,
        content=content,
        origin=ORIGIN,
        metadata=send.metadata,
        route=route,
        delegator=ORIGIN if is_delegated else None,
        parent_task_id=parent if is_delegated else None,
    )


def next_request(send: SendMessage, route: Route, turns: list[TurnRecord]) -> Request | None:
    """None if the task has had this message before."""
    last = turns[-1]
    require(send.context_id in ("", last.request.context_id), "the task is in another context")
    used = [t.request for t in turns if message_id_of(t.request) == send.message_id]
    if any(each.content == send.content for each in used):
        return None
    if last.state != "input-required":
        raise RpcError(
            UNSUPPORTED_OPERATION,
            f"The task is {last.state}, and takes a message only when it asks for one. "
            "Send the message with the same contextId and no taskId.",
        )
    return answer_to(
        last,
        route | Route(message_id=send.message_id),
        # An id that comes again with other content is a new message, not a retry.
        message_id=f"{send.message_id} ({len(turns)})" if used else send.message_id,
        content=send.content,
        metadata=send.metadata,
    )

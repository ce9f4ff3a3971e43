"""Turns a message into the engine's request: a task's first turn, or its next."""

import hashlib
import json
import time
import uuid
from dataclasses import replace

from a2a.utils.errors import InvalidParamsError, UnsupportedOperationError

from ..engine.delegation import place
from ..errors import TaskError
from ..storage.contract import TaskStorage
from ..tasks import Request, TurnRecord
from .calls import Json, Send, require
from .dialect import message_id_of, state_of

ORIGIN = "http"


async def first_request(send: Send, route: Json, user: str, store: TaskStorage) -> Request:
    """The ids follow from the message, so that a retry is the same task on any replica."""
    content = send.content
    files = [(file.name, file.uri, len(file.content or b"")) for file in content.files]
    said = [user, send.context_id, send.message_id, content.text, content.data, files]
    digest = hashlib.sha256(json.dumps(said, sort_keys=True).encode())
    for file in content.files:
        digest.update(file.content or b"")
    seed = digest.digest()
    request = Request(
        task_id=str(uuid.UUID(bytes=seed[:16], version=4)),
        context_id=send.context_id or str(uuid.UUID(bytes=seed[16:], version=4)),
        message_id=send.message_id,
        user_id=user,
        content=content,
        origin=ORIGIN,
        metadata=send.metadata,
        route=route,
    )
    if send.metadata.get("sessionBehavior") != "RUN_BASED":
        return request
    parent = str(send.metadata.get("parentTaskId") or "") or None
    request = replace(request, delegator=ORIGIN, parent_task_id=parent)
    try:  # here and not in the engine, since a request keeps the branch that it is stored with
        return place(request, await store.paused(request.conversation))
    except TaskError as error:
        raise InvalidParamsError(str(error)) from None


def next_request(send: Send, route: Json, turns: list[TurnRecord]) -> Request:
    """The last turn's own request, if the task has had this message before."""
    last = turns[-1].request
    require(send.context_id in ("", last.context_id), "the task is in another context")
    used = [t.request for t in turns if message_id_of(t.request) == send.message_id]
    if any(each.content == send.content for each in used):
        return last
    if (state := state_of(turns[-1])) != "input-required":
        raise UnsupportedOperationError(
            f"The task is {state}, and takes a message only when it asks for one. "
            "Send the message with the same contextId and no taskId."
        )
    return replace(
        last,
        # An id that comes again with other content is a new message, not a retry.
        message_id=f"{send.message_id} ({len(turns)})" if used else send.message_id,
        content=send.content,
        metadata=send.metadata,
        route=route | {"message_id": send.message_id},
        sent_at=time.time(),
    )

"""SAM's events about whole chats."""

import logging
import uuid
from datetime import UTC, datetime

from .. import jsontext
from ..protocol.jsonrpc import Json
from ..tasks import conversation_key
from ..user_ids import from_mesh
from .context import MeshContext
from .solace import Message, PublishError

log = logging.getLogger(__name__)

ACTIONS = ("deleted", "compact_request")


async def on_session_event(mesh: MeshContext, message: Message) -> None:
    try:
        event = jsontext.parse(message.payload)
    except ValueError:
        log.warning("Ignored a session event that is not JSON")
        event = None
    match event:
        # Whichever agent the chat was with, it may have delegated to this one.
        case {
            "event_type": "session.deleted",
            "data": {"session_id": str(context_id), "user_id": str(named)},
        }:
            user_id = from_mesh(named)
            for peer in await mesh.engine.service.erase(conversation_key(user_id, context_id)):
                copy = {"session_id": peer.context_id, "user_id": user_id, "agent_id": peer.agent}
                await _send(mesh, "deleted", copy)
        case {"event_type": "session.compact_request", "data": {"agent_id": agent} as asked} if (
            agent == mesh.agent.name
        ):
            # Unanswered, the gateway would keep the user waiting for a minute.
            refusal = {
                "correlation_id": asked.get("correlation_id"),
                "success": False,
                "error_message": "This agent's graph manages its own history.",
            }
            await _send(mesh, "compact_response", refusal)
    message.ack()


async def _send(mesh: MeshContext, action: str, data: Json) -> None:
    event = {
        "event_type": f"session.{action}",
        "event_id": uuid.uuid4().hex,
        "timestamp": datetime.now(UTC).isoformat(),
        "source_component": f"{mesh.agent.name}_agent",
        "namespace": mesh.topics.namespace,
        "data": data,
    }
    try:
        await mesh.connection.deliver(mesh.topics.session_event(action), jsontext.encode(event))
    except PublishError as error:
        log.warning("The broker refused the event session.%s: %s", action, error)

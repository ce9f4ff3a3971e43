"""SAM's events about whole chats."""

import logging
import uuid
from datetime import UTC, datetime

from .. import jsontext
from ..tasks import conversation_key
from .reply import Link
from .solace import Message
from .topics import Topics

log = logging.getLogger(__name__)

ACTIONS = ("deleted", "compact_request")


async def on_session_event(link: Link, topics: Topics, message: Message) -> None:
    name = link.engine.agent.name
    try:
        event = jsontext.parse(message.payload)
    except ValueError:
        log.warning("Ignored a session event that is not JSON")
        event = None
    match event:
        # Whichever agent the chat was with, it may have delegated to this one.
        case {
            "event_type": "session.deleted",
            "data": {"session_id": str(context_id), "user_id": str(user_id)},
        }:
            await link.engine.erase(conversation_key(user_id, context_id))
        case {"event_type": "session.compact_request", "data": {"agent_id": agent} as asked} if (
            agent == name
        ):
            # Unanswered, the gateway would keep the user waiting for a minute.
            refusal = {
                "event_type": "session.compact_response",
                "event_id": uuid.uuid4().hex,
                "timestamp": datetime.now(UTC).isoformat(),
                "source_component": f"{name}_agent",
                "namespace": topics.namespace,
                "data": {
                    "correlation_id": asked.get("correlation_id"),
                    "success": False,
                    "error_message": "This agent's graph manages its own history.",
                },
            }
            topic = topics.session_event("compact_response")
            link.connection.publish(topic, jsontext.encode(refusal))
    message.ack()

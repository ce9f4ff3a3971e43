"""What the parts of the mesh transport share: SAM's topics, and the context of one agent."""

from __future__ import annotations

import asyncio
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..concurrency import BackgroundTasks

if TYPE_CHECKING:  # the operator's commands use `Topics`, and must not load LangGraph
    from ..agent.definition import Agent
    from ..engine.lifecycle import Engine
    from ..files import Artifacts
    from ..settings.serving import AuthSettings, MeshSettings
    from .solace import Connection

MAX_TOPIC_BYTES = 250
_TOPIC = re.compile(r"[^\x00-\x1f\ud800-\udfff]+")


@dataclass
class MeshContext:
    agent: Agent
    engine: Engine
    connection: Connection
    settings: MeshSettings
    topics: Topics
    artifacts: Artifacts | None
    auth: AuthSettings
    queue_is_durable: bool = False  # known once the agent has joined
    follows_another_copy: bool = False  # whether a copy with a database of its own has worked
    background: BackgroundTasks = field(default_factory=BackgroundTasks)
    closing: asyncio.Event = field(default_factory=asyncio.Event)


class Topics:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace  # as the user wrote it, which is how SAM's events name it
        root = namespace.rstrip("/")
        self.base = f"{root}/a2a/v1"
        self.cards = f"{self.base}/discovery/agentcards"
        self.card_requests = f"{root}/sam/v1/discovery/agentcards/request"
        self.session_events = f"{root}/sam/events/session/"  # the event's action follows

    def request(self, agent: str) -> str:
        return f"{self.base}/agent/request/{agent}"

    def client_response(self, client_id: str) -> str:
        return f"{self.base}/client/response/{client_id}"


def publishable(topic: Any) -> str | None:
    """Gives back a topic that a caller named, or None if no broker would take it."""
    if isinstance(topic, str) and _TOPIC.fullmatch(topic):
        return topic if len(topic.encode()) <= MAX_TOPIC_BYTES else None
    return None

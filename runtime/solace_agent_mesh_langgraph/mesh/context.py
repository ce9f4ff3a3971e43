"""What the parts of the mesh transport share."""

import asyncio
from dataclasses import dataclass, field

from ..agent.definition import Agent
from ..concurrency import BackgroundTasks
from ..engine.lifecycle import Engine
from ..files import Artifacts
from ..settings.serving import AuthSettings, MeshSettings
from .solace import Connection
from .topics import Topics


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
    follows_another_copy: bool = False  # whether one that had other records has worked meanwhile
    background: BackgroundTasks = field(default_factory=BackgroundTasks)
    closing: asyncio.Event = field(default_factory=asyncio.Event)

"""For an agent's own tests: the real engine in the test's process, and a model with a script."""

from ..peers import File, PeerError, Reply
from .client import AgentClient
from .conversation import Conversation, Response, Step
from .model import ScriptedModel, tool_call

__all__ = [
    "AgentClient",
    "Conversation",
    "File",
    "PeerError",
    "Reply",
    "Response",
    "ScriptedModel",
    "Step",
    "tool_call",
]

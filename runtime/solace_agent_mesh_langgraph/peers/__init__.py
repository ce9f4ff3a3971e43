"""Calling other agents from a graph."""

from ..services import Services
from ..tasks import File
from .ask import ask_agent
from .call import PeerError, Reply
from .node import handoff
from .tokens import oauth_token
from .tools import agent_tools

Services.peers_in_use = True

__all__ = ["File", "PeerError", "Reply", "agent_tools", "ask_agent", "handoff", "oauth_token"]

"""Calling other agents from a graph."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..tasks import File
from .calling_agent import CallingAgent

if TYPE_CHECKING:
    from .ask import ask_agent, handoff, oauth_token
    from .call import PeerError, Reply
    from .tools import agent_tools

__all__ = ["File", "PeerError", "Reply", "agent_tools", "ask_agent", "handoff", "oauth_token"]

_HOMES = {
    "PeerError": ".call",
    "Reply": ".call",
    "agent_tools": ".tools",
    "ask_agent": ".ask",
    "handoff": ".ask",
    "oauth_token": ".ask",
}


def __getattr__(name: str) -> Any:
    """Loads a name on first use, so that an agent which calls no other pays nothing for it."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    CallingAgent.peers_in_use = True
    return getattr(import_module(_HOMES[name], __name__), name)

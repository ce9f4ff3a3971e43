"""Finds and checks the graph, the card and langgraph.json."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .definition import Agent
    from .loading import build_agent, load_agent, load_agents

__all__ = ["Agent", "build_agent", "load_agent", "load_agents"]


def __getattr__(name: str) -> Any:
    """Imports LangGraph only on demand, so that quick commands can read langgraph.json."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".loading", __name__), name)

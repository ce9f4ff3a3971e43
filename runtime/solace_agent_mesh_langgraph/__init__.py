"""Run a LangGraph graph as an A2A agent on Solace Agent Mesh and over HTTP."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .app.asgi import create_app as create_app
    from .app.embedding import A2ALangchainServer as A2ALangchainServer
    from .app.embedding import serve as serve
    from .graph.for_nodes import chat_files as chat_files
    from .graph.for_nodes import current_task as current_task
    from .graph.for_nodes import send_file as send_file
    from .peers import agent_tools as agent_tools
    from .peers import ask_agent as ask_agent
    from .peers import handoff as handoff
    from .settings.broker import broker_properties_from_env as broker_properties_from_env
    from .settings.environment import env_str as env_str

# Loaded on first use, so that the health check and the entrypoint import nothing heavy.
_HOMES = {
    "A2ALangchainServer": ".app.embedding",
    "agent_tools": ".peers",
    "ask_agent": ".peers",
    "broker_properties_from_env": ".settings.broker",
    "chat_files": ".graph.for_nodes",
    "create_app": ".app.asgi",
    "current_task": ".graph.for_nodes",
    "env_str": ".settings.environment",
    "handoff": ".peers",
    "send_file": ".graph.for_nodes",
    "serve": ".app.embedding",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)

"""Real Solace Agent Mesh on loopback, with a scripted model."""

from .gateway import Chat, Gateway, Reply
from .sam import NAMESPACE, USER, Sam, Workflow, wait_for

__all__ = ["NAMESPACE", "USER", "Chat", "Gateway", "Reply", "Sam", "Workflow", "wait_for"]

"""Real Solace Agent Mesh on loopback, with a scripted model."""

from .gateway import Chat, Gateway, Reply, Schedule
from .sam import NAMESPACE, USER, Sam, Workflow, from_manual, wait_for

__all__ = [
    "NAMESPACE",
    "USER",
    "Chat",
    "Gateway",
    "Reply",
    "Sam",
    "Schedule",
    "Workflow",
    "from_manual",
    "wait_for",
]

"""Finds and checks the graph and the card."""

from .definition import Agent
from .loading import build_agent, load_agent

__all__ = ["Agent", "build_agent", "load_agent"]

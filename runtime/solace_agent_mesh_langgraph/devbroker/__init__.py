"""An in-memory broker for the real Solace client. For development and tests, never production."""

from .server import DevBroker

__all__ = ["DevBroker"]

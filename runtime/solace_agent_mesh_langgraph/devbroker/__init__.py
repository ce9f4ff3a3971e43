"""An in-memory broker for the real Solace client. For development and tests, never production."""

from .listener import DevBroker

__all__ = ["DevBroker"]

"""The Solace client as an asyncio API. Nothing outside this package touches the client."""

from .connection import Connection
from .consumer import Consumer, QueueSpec, QueueTaken
from .message import Message
from .publisher import PublishError

__all__ = ["Connection", "Consumer", "Message", "PublishError", "QueueSpec", "QueueTaken"]

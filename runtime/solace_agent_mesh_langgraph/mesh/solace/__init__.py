"""The Solace client as an asyncio API. Nothing outside this package touches the client."""

from .connection import Connection
from .flow import ByteLimit, QueueMissing, QueueSpec, QueueTaken
from .message import Message
from .publisher import PublishError
from .receivers import Consumer, QueueLock, Subscriber

__all__ = [
    "ByteLimit",
    "Connection",
    "Consumer",
    "Message",
    "PublishError",
    "QueueLock",
    "QueueMissing",
    "QueueSpec",
    "QueueTaken",
    "Subscriber",
]

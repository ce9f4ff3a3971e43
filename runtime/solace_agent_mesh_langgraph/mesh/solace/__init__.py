"""The Solace client as an asyncio API. Nothing outside this package touches the client."""

from .connection import Connection
from .consumer import Consumer
from .flow import ByteLimit, QueueMissing, QueueSpec, QueueTaken
from .lock import QueueLock
from .message import Message
from .publisher import PublishError
from .subscriber import Subscriber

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

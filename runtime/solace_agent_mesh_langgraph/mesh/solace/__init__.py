"""The Solace client as an asyncio API. Nothing outside this package touches the client."""

from .connection import Connection
from .consumer import ByteLimit, Consumer, QueueSpec, QueueTaken
from .message import Message
from .publisher import PublishError
from .subscriber import Subscriber

__all__ = [
    "ByteLimit",
    "Connection",
    "Consumer",
    "Message",
    "PublishError",
    "QueueSpec",
    "QueueTaken",
    "Subscriber",
]

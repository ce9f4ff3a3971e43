"""What an operator's commands read and delete, across the agents of one namespace.

Agents and users are told apart by whole segments of a key, and never by a pattern.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple, Self
from urllib.parse import unquote

from ..tasks import PeerContext, key_segment
from .codec import decode_request
from .contract import TaskStorage


@dataclass(frozen=True)
class TaskSummary:
    task_id: str
    state: str
    changed_at: float
    agent: str
    user_id: str
    context_id: str
    transport: str

    @classmethod
    def of(cls, key: str, state: str, changed_at: float, record: bytes | None) -> Self:
        """The request's `record` is given if an id was too long for the `key`."""
        _, agent, user_id, context_id, transport, task_id = segments(key)
        if record:
            request = decode_request(record)
            task_id, user_id, context_id = request.task_id, request.user_id, request.context_id
        return cls(task_id, state, changed_at, agent, user_id, context_id, transport)


class UserRecords(NamedTuple):
    """What one agent has of one user."""

    conversations: list[str]
    task_count: int
    push_config_count: int
    peers: list[PeerContext]


class StoredUser(NamedTuple):
    """An id of more than 200 characters stands as its hash."""

    namespace: str
    agent: str
    user_id: str


class StoreItem(NamedTuple):
    root: str  # stands for its agent
    namespace: tuple[str, ...]
    key: str


class Administration(ABC):
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace.strip("/")

    @abstractmethod
    def connected(self, *, writes: bool) -> AbstractAsyncContextManager[None]:
        """Raises `SetupError` if no agent has stored anything there."""

    @abstractmethod
    def storage(self, agent: str) -> TaskStorage:
        """Do not open it: an open storage would take the agent's place and apply retention."""

    @abstractmethod
    async def secret(self, agent: str) -> bytes:
        """The `secret` of the agent's storage."""

    @abstractmethod
    async def agents(self) -> list[str]: ...

    @abstractmethod
    async def users(self) -> list[StoredUser]:
        """The users that have a conversation, in any namespace."""

    @abstractmethod
    async def tasks(
        self,
        agents: list[str],
        *,
        task_id: str | None = None,
        user_id: str | None = None,
        context_id: str | None = None,
        state: str | None = None,
        limit: int | None = None,
    ) -> list[TaskSummary]:
        """Most recently changed first. A question that is no longer open is "superseded"."""

    @abstractmethod
    async def records_of(self, agent: str, user_id: str) -> UserRecords: ...

    @abstractmethod
    def store_root(self, agent: str, namespace: str | None = None) -> str: ...

    @abstractmethod
    async def store_items(self, names: Collection[str]) -> list[StoreItem]:
        """The items of any agent that have one of these names as a label or as their key."""

    @abstractmethod
    async def delete_store_items(self, items: list[StoreItem]) -> None:
        """Their vectors go with them."""

    async def scrub(self, agent: str) -> bool:
        """Removes what deleted rows have left in the agent's file. False if some may remain."""
        return True

    def is_ours(self, stored_namespace: str) -> bool:
        return stored_namespace == as_stored(self.namespace)

    def key(self, agent: str, namespace: str | None = None) -> str:
        """A name that starts with # is the hash of a long name, as it came from a key."""
        names = namespace or self.namespace, agent
        return "/".join(name if name.startswith("#") else key_segment(name) for name in names)


def as_stored(name: str) -> str:
    """The name as it comes back from a key."""
    return segments(key_segment(name))[0]


def segments(key: str) -> list[str]:
    return [unquote(segment, errors="surrogatepass") for segment in key.split("/")]

"""What a folder and a bucket have in common."""

from dataclasses import dataclass
from typing import Protocol

# The levels of a path. A file's key ends in user, chat and name; its versions lie below.
Key = tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    """The levels above the users' folders."""

    root: Key
    sam2: bool = False


@dataclass(frozen=True)
class Blob:
    content: bytes
    mime_type: str


class TooLarge(Exception):
    pass


class Store(Protocol):
    """Every method blocks, and raises `OSError` when the store fails."""

    def layouts(self, namespace: str) -> list[Layout]:
        """Where SAM can keep this namespace's files, the likeliest first."""

    def exists(self, key: Key) -> bool: ...

    def versions(self, key: Key) -> list[int]:
        """The versions that are completely written."""

    def get(self, key: Key, version: int, max_bytes: int) -> Blob | None:
        """Raises `TooLarge` before it reads a larger file."""

    def create(self, key: Key, version: int, blob: Blob) -> bool:
        """False if the version is taken. Of several writers, exactly one gets True."""

    def replace(self, key: Key, version: int, blob: Blob) -> None: ...


def last_level(namespace: str) -> str:
    return namespace.rstrip("/").rpartition("/")[2]

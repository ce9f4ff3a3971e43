"""The interface to stored bytes, which a folder and a bucket both have."""

from dataclasses import dataclass
from typing import Protocol

# The levels of a path. A file's key ends in user, chat and name; its versions lie below.
BlobKey = tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    """Where one version of SAM keeps files. `root` is the levels above the users' folders."""

    root: BlobKey
    sam2: bool = False


@dataclass(frozen=True)
class Blob:
    content: bytes
    mime_type: str


class BlobTooLarge(Exception):
    def __init__(self, size: int) -> None:
        self.size = size


class BlobStorage(Protocol):
    """Every method blocks, and raises `OSError` when the store fails."""

    def layouts(self, namespace: str) -> list[Layout]:
        """Where SAM can keep this namespace's files, the likeliest first."""

    def exists(self, key: BlobKey) -> bool:
        """Whether anything is stored below the key."""

    def versions(self, key: BlobKey) -> list[int]:
        """The versions that are completely written."""

    def get(self, key: BlobKey, version: int, max_bytes: int) -> Blob | None:
        """Raises `BlobTooLarge` before it reads a larger file."""

    def create(self, key: BlobKey, version: int, blob: Blob) -> bool:
        """False if the version is taken. Of several writers, exactly one gets True."""

    def replace(self, key: BlobKey, version: int, blob: Blob) -> None: ...

    def walk(self, key: BlobKey) -> list[BlobKey]:
        """The whole key of everything that is stored below this one, finished or not."""

    def delete(self, key: BlobKey) -> None:
        """Deletes one thing that `walk` found."""


def last_level(namespace: str) -> str:
    return namespace.rstrip("/").rpartition("/")[2]

"""The artifact store as a cloud bucket: one object `<key>/<version>` for each version."""

from collections.abc import Iterator
from typing import Protocol

from .blobs import Blob, BlobKey, Layout, last_level
from .names import is_version, sam2_level


class BucketClient(Protocol):
    """One cloud's calls. Every method blocks, and raises `OSError` when the cloud fails."""

    def paths(self, prefix: str, page_size: int = 1000) -> Iterator[str]:
        """The objects below a prefix that ends in a slash, fetched as they are needed."""

    def get(self, path: str, max_bytes: int) -> Blob | None:
        """Raises `BlobTooLarge` before it reads a larger object."""

    def put(self, path: str, blob: Blob, metadata: dict[str, str], *, overwrite: bool) -> bool:
        """False if the object exists and may not be overwritten."""

    def delete(self, path: str) -> None: ...


class BucketStorage:
    def __init__(self, client: BucketClient) -> None:
        self._client = client

    def layouts(self, namespace: str) -> list[Layout]:
        sam1, sam2 = tuple(namespace.strip("/").split("/")), (sam2_level(last_level(namespace)),)
        return [Layout(sam1)] if sam1 == sam2 else [Layout(sam1), Layout(sam2, sam2=True)]

    def exists(self, key: BlobKey) -> bool:
        return any(self._client.paths(_path(key, ""), page_size=1))

    def versions(self, key: BlobKey) -> list[int]:
        prefix = _path(key, "")
        names = (path.removeprefix(prefix) for path in self._client.paths(prefix))
        return [int(name) for name in names if is_version(name)]

    def get(self, key: BlobKey, version: int, max_bytes: int) -> Blob | None:
        return self._client.get(_path(key, version), max_bytes)

    def create(self, key: BlobKey, version: int, blob: Blob) -> bool:
        return self._client.put(_path(key, version), blob, _metadata(key, version), overwrite=False)

    def replace(self, key: BlobKey, version: int, blob: Blob) -> None:
        self._client.put(_path(key, version), blob, _metadata(key, version), overwrite=True)

    def walk(self, key: BlobKey) -> list[BlobKey]:
        return [tuple(path.split("/")) for path in self._client.paths(_path(key, ""))]

    def delete(self, key: BlobKey) -> None:
        self._client.delete("/".join(key))


def _path(key: BlobKey, last: int | str) -> str:
    return "/".join([*key, str(last)])


def _metadata(key: BlobKey, version: int) -> dict[str, str]:
    """What SAM puts on each object. It travels in HTTP headers, so it is ASCII."""
    user, context, name = (level.encode("ascii", "backslashreplace").decode() for level in key[-3:])
    return {
        "original_filename": name,
        "user_id": user,
        "session_id": context,
        "version": str(version),
    }

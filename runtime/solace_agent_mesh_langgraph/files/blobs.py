"""Stored bytes, in a folder or in a cloud bucket, behind one interface."""

import hashlib
import json
import os
import random
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from .names import is_version, sam2_level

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


class FolderStorage:
    """Keeps each version in the file `<key>/<version>`, with its type in `<version>.meta`."""

    def __init__(self, base: Path) -> None:
        self._base = base.resolve()

    def layouts(self, namespace: str) -> list[Layout]:
        scope = last_level(namespace)
        # SAM 1.28 makes no folder for a namespace that ends in a slash. Topics ignore that slash,
        # so this agent's namespace can differ from SAM's in it.
        sam1 = [Layout((scope,)), Layout(())]
        if namespace.endswith("/"):
            sam1.reverse()
        return [*sam1, Layout(("artifacts", sam2_level(scope)), sam2=True)]

    def exists(self, key: BlobKey) -> bool:
        return self._path(*key).is_dir()

    def versions(self, key: BlobKey) -> list[int]:
        stems = (meta.stem for meta in self._path(*key).glob("*.meta"))
        return [int(stem) for stem in stems if is_version(stem)]

    def get(self, key: BlobKey, version: int, max_bytes: int) -> Blob | None:
        data, meta = self._path(*key, str(version)), self._path(*key, f"{version}.meta")
        if not (data.is_file() and meta.is_file()):
            return None
        if data.stat().st_size > max_bytes:
            raise BlobTooLarge(data.stat().st_size)
        try:
            mime_type = json.loads(meta.read_bytes())["mime_type"]
        except (ValueError, LookupError, TypeError) as error:
            raise OSError(f"{meta} does not give a mime_type") from error
        return Blob(data.read_bytes(), str(mime_type or ""))

    def create(self, key: BlobKey, version: int, blob: Blob) -> bool:
        path = self._make_folder(key) / str(version)
        try:
            _write_new(path, blob.content)
        except FileExistsError:
            return False
        _write_meta(path, blob)
        return True

    def replace(self, key: BlobKey, version: int, blob: Blob) -> None:
        path = self._make_folder(key) / str(version)
        _write_whole(path, blob.content)
        _write_meta(path, blob)

    def walk(self, key: BlobKey) -> list[BlobKey]:
        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        found = os.walk(self._path(*key), onerror=fail)  # It follows no links.
        return [
            (*Path(folder).relative_to(self._base).parts, name)
            for folder, _, names in found
            for name in names
        ]

    def delete(self, key: BlobKey) -> None:
        folder = self._path(*key[:-1])
        (folder / key[-1]).unlink(missing_ok=True)
        # The folders are named for the file, the chat and the user. Each goes once it is empty.
        with suppress(OSError):
            for emptied in (folder, *folder.parents[:2]):
                emptied.rmdir()

    def _path(self, *levels: str) -> Path:
        path = self._base.joinpath(*levels)
        # SAM makes no links. One could lead out of the store, or to another user's files.
        if os.path.realpath(path) != str(path):
            raise OSError(f"{path} leads through a symbolic link")
        return path

    def _make_folder(self, key: BlobKey) -> Path:
        folder = self._base
        for depth in range(1, len(key) + 1):
            folder = self._path(*key[:depth])
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            # SAM may run as another user: whoever can add to the parent can add to this folder.
            folder.chmod(stat.S_IMODE(folder.parent.stat().st_mode) | 0o755)
        return folder


def _write_meta(path: Path, blob: Blob) -> None:
    """Comes last, because a version without it does not count as written."""
    _write_whole(path.with_suffix(".meta"), json.dumps({"mime_type": blob.mime_type}).encode())


def _write_whole(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}")
    _write_new(draft, content)
    draft.replace(path)


def _write_new(path: Path, content: bytes) -> None:
    with path.open("xb") as file:
        try:
            path.chmod(0o644)  # whatever the umask
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        except OSError:
            path.unlink()
            raise


class BucketClient(Protocol):
    """One cloud's calls. Every method blocks, and raises `OSError` when the cloud fails."""

    def paths(self, prefix: str, page_size: int = 1000) -> Iterator[str]:
        """The objects whose paths begin so, fetched as they are needed."""

    def get(self, path: str, max_bytes: int) -> Blob | None:
        """Raises `BlobTooLarge` before it reads a larger object."""

    def put(self, path: str, blob: Blob, metadata: dict[str, str], *, overwrite: bool) -> bool:
        """False if the object exists and may not be overwritten."""

    def delete(self, path: str) -> None: ...


class BucketStorage:
    """Keeps each version in the object `<key>/<version>`."""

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


class ClaimedBucketStorage(BucketStorage):
    """For a server that may let two conditional writes both succeed, as SeaweedFS 4.09 does.

    A writer leaves a claim to the version, and then looks for others' claims. Of two writers, at
    least one sees the other, and takes a later version. So nobody waits for one that has died.
    """

    def create(self, key: BlobKey, version: int, blob: Blob) -> bool:
        path = _path(key, version)
        # Beside the users' folders, where SAM does not take a claim for a file.
        claims = _path((*key[:-3], ".claims"), hashlib.sha256(path.encode()).hexdigest())
        mine = f"{claims}-{uuid.uuid4().hex}"
        self._client.put(mine, Blob(b"claim", "text/plain"), {}, overwrite=True)
        is_contested = any(claim != mine for claim in self._client.paths(claims))
        # In this order, since a claim goes only once its version is there.
        is_free = not is_contested and path not in self._client.paths(path)
        # A write that fails may yet arrive, so it keeps its claim.
        created = is_free and super().create(key, version, blob)
        with suppress(OSError):  # a claim that stays costs only a version's number
            self._client.delete(mine)
        if is_contested:
            time.sleep(random.uniform(0, 0.05))  # or both would meet again at the next version
        return created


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

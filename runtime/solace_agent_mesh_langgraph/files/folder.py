"""The artifact store as a folder: `<key>/<version>`, with its type in `<version>.meta`."""

import json
import os
import stat
import uuid
from contextlib import suppress
from pathlib import Path

from .blobs import Blob, BlobKey, BlobTooLarge, Layout, last_level
from .names import is_version, sam2_level


class FolderStorage:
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

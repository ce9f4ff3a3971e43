"""Reads and writes one user's files in SAM's artifact store."""

import asyncio
import json
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec

from ..errors import SetupError, TaskError, install_command
from ..settings.storage import FileSettings
from ..tasks import File
from . import names
from .blobs import (
    Blob,
    BlobKey,
    BlobStorage,
    BlobTooLarge,
    BucketClient,
    BucketStorage,
    ClaimedBucketStorage,
    FolderStorage,
    Layout,
    last_level,
)
from .names import FileReference

log = logging.getLogger(__name__)

NO_STORE = (
    "This agent cannot open the file, because it has no access to SAM's artifact store. "
    "Its operator has to set SAM_ARTIFACT_DIR to SAM's folder or SAM_ARTIFACT_BUCKET to its bucket."
)


class StoreFailed(TaskError):
    """The store itself is at fault, and not the file that was asked for."""


class Artifacts:
    """Raises `TaskError` for whatever cannot be done. The store's own errors go to the log."""

    def __init__(self, storage: BlobStorage, namespace: str, max_bytes: int) -> None:
        self._storage = storage
        self._layouts = storage.layouts(namespace)
        self._host = last_level(namespace)
        self.max_bytes = max_bytes

    async def read(self, uri: str, user_id: str) -> File:
        """The file at an `artifact://` URI, from any chat of this user."""
        return await asyncio.to_thread(self._read, _at_uri(uri, user_id))

    async def read_named(
        self, name: str, version: int | str | None, user_id: str, context_id: str
    ) -> File:
        """A file of this chat. The version "latest" or None is the newest."""
        reference = FileReference(user_id, context_id, name, names.parse_version(version))
        return await asyncio.to_thread(self._read, [reference])

    async def size(self, uri: str, user_id: str) -> int:
        """Of what `read` would give, without reading it."""
        return await asyncio.to_thread(self._size, _at_uri(uri, user_id))

    async def size_named(
        self, name: str, version: int | str | None, user_id: str, context_id: str
    ) -> int:
        reference = FileReference(user_id, context_id, name, names.parse_version(version))
        return await asyncio.to_thread(self._size, [reference])

    async def given_name(self, file: File, user_id: str) -> str:
        """The name that a file had before `write` respelt it."""
        found = _at_uri(str(file.uri), user_id)
        beside = [replace(each, name=each.name + names.METADATA_SUFFIX) for each in found]
        with suppress(TaskError, ValueError):
            match json.loads((await asyncio.to_thread(self._read, beside)).content or b""):
                case {"description": str(title)} if names.safe_name(title) == file.name:
                    return title
        return file.name

    def uri_of(self, name: str, version: int | str | None, user_id: str, context_id: str) -> str:
        """The address of what `read_named` gives."""
        number = names.parse_version(version)
        uri = names.format_uri(self._host, user_id, context_id, name, number or 0)
        return uri.rpartition("?")[0] if number is None else uri

    async def write(self, file: File, user_id: str, context_id: str, *, sam2: bool = False) -> File:
        """Stores the next version, and returns its name and URI.

        `sam2` says that the caller is known to be SAM 2, which an empty store cannot show.
        """
        return await asyncio.to_thread(self._write, file, user_id, context_id, sam2)

    async def erase_user(self, user_id: str, *, dry_run: bool = False) -> list[str]:
        """Deletes every file of this user, uploads too, and returns the URI of each version.

        With `dry_run` it only returns them. After a failure, a second call deletes the rest.
        """
        return await asyncio.to_thread(self._erase_user, user_id, dry_run)

    def _erase_user(self, user: str, dry_run: bool) -> list[str]:
        erased = set()
        with _as_task_error("Not all of the user's files could be deleted from"):
            for layout in self._layouts_for(user):
                home = (*layout.root, user)
                for key in self._storage.walk(home):
                    # What lies deeper belongs to a namespace that is named like this user.
                    if len(key) != len(home) + 3:
                        continue
                    context, name, version = key[-3:]
                    if not dry_run:
                        self._storage.delete(key)
                    if names.is_version(version) and not name.endswith(names.METADATA_SUFFIX):
                        erased.add((context, name, int(version)))
        return [names.format_uri(self._host, user, *file) for file in sorted(erased)]

    def _size(self, candidates: list[FileReference]) -> int:
        try:
            self._read(candidates, if_empty=True)
        except BlobTooLarge as found:
            return found.size
        return 0

    def _read(self, candidates: list[FileReference], *, if_empty: bool = False) -> File:
        shown = repr(candidates[-1].name[:255])
        with _as_task_error(f"The file {shown} could not be read from"):
            for wanted in candidates:
                for key in self._keys(wanted):
                    try:
                        if file := self._load(key, wanted, 0 if if_empty else self.max_bytes):
                            return file
                    except BlobTooLarge as found:
                        if found.size <= self.max_bytes:
                            raise
                        raise TaskError(
                            f"The file {shown} is larger than this agent's limit of "
                            f"{self.max_bytes:,} bytes (SAM_MAX_FILE_BYTES)."
                        ) from None
        raise TaskError(
            f"The file {shown} is not in the artifact store. If SAM shows it, this agent's "
            "SAM_ARTIFACT_DIR or SAM_ARTIFACT_BUCKET is not the store that SAM uses."
        )

    def _keys(self, wanted: FileReference) -> Iterator[BlobKey]:
        for layout in self._layouts_for(wanted.user):
            for context, name in names.spellings(wanted.context, wanted.name):
                yield (*layout.root, wanted.user, context, name)

    def _load(self, key: BlobKey, wanted: FileReference, max_bytes: int) -> File | None:
        version = wanted.version
        if version is None:
            version = max(self._storage.versions(key), default=None)
        if version is None or not (blob := self._storage.get(key, version, max_bytes)):
            return None
        uri = names.format_uri(self._host, wanted.user, key[-2], wanted.name, version)
        return File(wanted.name, _mime_type(blob.mime_type), blob.content, uri)

    def _write(self, file: File, user: str, context: str, sam2: bool) -> File:
        name = names.safe_name(file.name)
        if file.content is None:
            raise TaskError(f"The file {name!r} has no content to store.")
        if not names.is_level(context):
            raise TaskError("Files cannot be stored under this context id: it is no folder name.")
        blob = Blob(file.content, _mime_type(file.mime_type))
        with _as_task_error(f"The file {name!r} could not be saved in"):
            chat = self._chat_key(user, context, sam2)
            version = max(self._storage.versions((*chat, name)), default=-1) + 1
            while not self._storage.create((*chat, name), version, blob):
                version += 1
            metadata = _metadata(name, file.name, blob)
            self._storage.replace((*chat, name + names.METADATA_SUFFIX), version, metadata)
        uri = names.format_uri(self._host, user, context, name, version)
        return File(name, blob.mime_type, uri=uri)

    def _chat_key(self, user: str, context: str, sam2: bool) -> BlobKey:
        """The chat's key in the layout that SAM most likely uses."""

        def evidence(layout: Layout) -> tuple[bool, ...]:
            """The strongest first."""
            return (
                self._storage.exists((*layout.root, user, context)),
                sam2 and layout.sam2,
                self._storage.exists((*layout.root, user)),
                bool(layout.root) and self._storage.exists(layout.root),
            )

        layouts = self._layouts_for(user)
        layout = max(layouts, key=evidence) if len(layouts) > 1 else layouts[0]
        if sam2 or layout.sam2:
            if names.sam2_level(user) != user:
                raise TaskError("Files cannot be stored for a user id that is not ASCII on SAM 2.")
            context = names.sam2_level(context)
        return (*layout.root, user, context)

    def _layouts_for(self, user: str) -> list[Layout]:
        # SAM would shorten or respell such an id, and so give it another user's folder.
        if not names.is_level(user):
            raise TaskError("Files are not available to this user id: it is no folder name.")
        # A user named like another layout's root must not get that root as their folder.
        return [
            layout
            for layout in self._layouts
            if not any(
                other.root[: len(layout.root) + 1] == (*layout.root, user)
                for other in self._layouts
            )
        ]


def make_artifacts(settings: FileSettings, namespace: str) -> Artifacts | None:
    """The configured store, if any. Uses no network."""
    storage: BlobStorage
    if settings.directory and settings.bucket:
        raise SetupError(
            f"SAM_ARTIFACT_DIR and a bucket ({settings.bucket_variable}) are both set. "
            "Keep the one that SAM uses."
        )
    if settings.directory:
        if not settings.directory.is_dir():
            raise SetupError(
                f"SAM_ARTIFACT_DIR={str(settings.directory)!r} is not a folder. Mount the folder "
                "that SAM uses: its artifact_service.base_path, or SAM 2's SAM_DATA_DIR."
            )
        storage = FolderStorage(settings.directory)
    elif settings.bucket:
        # The three clouds make a conditional write atomic. Another server for S3 may not.
        kind = (
            ClaimedBucketStorage if settings.cloud == "s3" and settings.endpoint else BucketStorage
        )
        storage = kind(_bucket_client(settings.bucket, settings))
    else:
        return None
    return Artifacts(storage, namespace, settings.max_bytes)


def _at_uri(uri: str, user_id: str) -> list[FileReference]:
    candidates = [candidate for candidate in names.parse_uri(uri) if candidate.user == user_id]
    if not candidates:
        raise TaskError("The file belongs to another user.")
    return candidates


def _bucket_client(bucket: str, settings: FileSettings) -> BucketClient:
    library = "boto3" if settings.cloud == "s3" else "obstore"
    if not find_spec(library):
        raise SetupError(
            f"The artifact bucket {bucket!r} needs {library}. "
            f"Run: {install_command(settings.cloud)}"
        )
    if settings.cloud == "s3":
        from .s3 import Boto3Client

        return Boto3Client(bucket, settings.endpoint, settings.region)
    from .gcs_azure import open_azure, open_gcs

    return open_gcs(bucket, settings) if settings.cloud == "gcs" else open_azure(bucket, settings)


@contextmanager
def _as_task_error(failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.error("The artifact store failed: %r", str(error))
        reason = f"{failure} the artifact store. The agent's log has the cause."
        raise StoreFailed(reason) from error


def _mime_type(claimed: str) -> str:
    """It ends up in HTTP headers."""
    valid = re.fullmatch(r"[\w.+-]+/[\w.+-]+( *;[ -~]*)?", claimed, re.ASCII)
    return claimed if valid else "application/octet-stream"


def _metadata(name: str, title: str, blob: Blob) -> Blob:
    """What SAM's file list and a calling agent's model are told about a file."""
    facts = {
        "filename": name,
        # The Web UI's heading, which would else be "No description provided".
        "description": title[:255].encode(errors="replace").decode(),
        "mime_type": blob.mime_type,
        "size_bytes": len(blob.content),
        "timestamp_utc": time.time(),
    }
    return Blob(json.dumps(facts).encode(), "application/json")

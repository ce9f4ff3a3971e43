"""Reads and writes one user's files in SAM's artifact store."""

import asyncio
import json
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from ..errors import SetupError, TaskError
from ..settings.files import FileSettings
from ..tasks import File
from . import names
from .folder import Folder
from .names import Reference
from .store import Blob, Key, Layout, Store, TooLarge, last_level

log = logging.getLogger(__name__)

NO_STORE = (
    "This agent cannot open the file, because it has no access to SAM's artifact store. "
    "Its operator has to set SAM_ARTIFACT_DIR to SAM's folder or SAM_ARTIFACT_BUCKET to its bucket."
)


class Artifacts:
    """Raises `TaskError` for whatever cannot be done. The store's own errors go to the log."""

    def __init__(self, store: Store, namespace: str, max_bytes: int) -> None:
        self._store = store
        self._layouts = store.layouts(namespace)
        self._host = last_level(namespace)
        self._max_bytes = max_bytes

    async def read(self, uri: str, user_id: str) -> File:
        """The file at an `artifact://` URI, from any chat of this user."""
        readings = [reading for reading in names.parse_uri(uri) if reading.user == user_id]
        if not readings:
            raise TaskError("The file belongs to another user.")
        return await asyncio.to_thread(self._read, readings)

    async def read_named(
        self, name: str, version: int | str | None, user_id: str, context_id: str
    ) -> File:
        """A file of this chat. The version "latest" or None is the newest."""
        reference = Reference(user_id, context_id, name, names.parse_version(version))
        return await asyncio.to_thread(self._read, [reference])

    async def write(self, file: File, user_id: str, context_id: str, *, sam2: bool = False) -> File:
        """Stores the next version, and returns its name and URI.

        `sam2` says that the caller is known to be SAM 2, which an empty store cannot show.
        """
        return await asyncio.to_thread(self._write, file, user_id, context_id, sam2)

    def _read(self, readings: list[Reference]) -> File:
        shown = repr(readings[-1].name[:255])
        with _reporting(f"The file {shown} could not be read from"):
            for wanted in readings:
                for key in self._keys(wanted):
                    try:
                        if file := self._load(key, wanted):
                            return file
                    except TooLarge:
                        raise TaskError(
                            f"The file {shown} is larger than this agent's limit of "
                            f"{self._max_bytes:,} bytes (SAM_MAX_FILE_BYTES)."
                        ) from None
        raise TaskError(
            f"The file {shown} is not in the artifact store. If SAM shows it, this agent's "
            "SAM_ARTIFACT_DIR or SAM_ARTIFACT_BUCKET is not the store that SAM uses."
        )

    def _keys(self, wanted: Reference) -> Iterator[Key]:
        for layout in self._layouts_for(wanted.user):
            for context, name in names.spellings(wanted.context, wanted.name):
                yield (*layout.root, wanted.user, context, name)

    def _load(self, key: Key, wanted: Reference) -> File | None:
        version = wanted.version
        if version is None:
            version = max(self._store.versions(key), default=None)
        if version is None or not (blob := self._store.get(key, version, self._max_bytes)):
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
        with _reporting(f"The file {name!r} could not be saved in"):
            chat = self._chat(user, context, sam2)
            version = max(self._store.versions((*chat, name)), default=-1) + 1
            while not self._store.create((*chat, name), version, blob):
                version += 1
            companion = _companion(name, file.name, blob)
            self._store.replace((*chat, name + names.COMPANION), version, companion)
        uri = names.format_uri(self._host, user, context, name, version)
        return File(name, blob.mime_type, uri=uri)

    def _chat(self, user: str, context: str, sam2: bool) -> Key:
        """The chat's folder, in the layout that shows the closest signs of SAM's use."""

        def signs(layout: Layout) -> tuple[bool, ...]:
            return (
                self._store.exists((*layout.root, user, context)),
                sam2 and layout.sam2,
                self._store.exists((*layout.root, user)),
                bool(layout.root) and self._store.exists(layout.root),
            )

        layouts = self._layouts_for(user)
        layout = max(layouts, key=signs) if len(layouts) > 1 else layouts[0]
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
    store: Store
    if settings.directory and settings.bucket:
        raise SetupError(
            "SAM_ARTIFACT_DIR and a bucket (SAM_ARTIFACT_BUCKET, ARTIFACT_BUCKET_NAME or "
            "S3_BUCKET_NAME) are both set. Keep the one that SAM uses."
        )
    if settings.directory:
        if not settings.directory.is_dir():
            raise SetupError(
                f"SAM_ARTIFACT_DIR={str(settings.directory)!r} is not a folder. Mount the folder "
                "that SAM uses: its artifact_service.base_path, or SAM 2's SAM_DATA_DIR."
            )
        store = Folder(settings.directory)
    elif settings.bucket:
        if not find_spec("boto3"):
            raise SetupError(
                f"The artifact bucket {settings.bucket!r} needs boto3. "
                "Run: pip install 'solace-agent-mesh-langgraph[s3]'"
            )
        from .bucket import Bucket

        store = Bucket(settings.bucket, settings.endpoint, settings.region)
    else:
        return None
    return Artifacts(store, namespace, settings.max_bytes)


@contextmanager
def _reporting(failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.error("The artifact store failed: %r", str(error))
        raise TaskError(f"{failure} the artifact store. The agent's log has the cause.") from error


def _mime_type(claimed: str) -> str:
    """It ends up in HTTP headers."""
    valid = re.fullmatch(r"[\w.+-]+/[\w.+-]+( *;[ -~]*)?", claimed, re.ASCII)
    return claimed if valid else "application/octet-stream"


def _companion(name: str, title: str, blob: Blob) -> Blob:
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

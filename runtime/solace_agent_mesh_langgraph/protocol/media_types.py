"""The media type of a file's name. It is the same on every machine, with /etc/mime.types or not."""

from mimetypes import MimeTypes
from pathlib import PurePosixPath

UNKNOWN = "application/octet-stream"

_OFFICE = "application/vnd.openxmlformats-officedocument"
# Python's own table, and the common types that some of its releases lack.
_TYPES = MimeTypes().types_map[True] | {
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".pptx": f"{_OFFICE}.presentationml.presentation",
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    ".odp": "application/vnd.oasis.opendocument.presentation",
    ".ods": "application/vnd.oasis.opendocument.spreadsheet",
    ".odt": "application/vnd.oasis.opendocument.text",
    ".flac": "audio/flac",
    ".gz": "application/gzip",
    ".jsonl": "application/jsonl",
    ".m4a": "audio/mp4",
    ".md": "text/markdown",
    ".ogg": "audio/ogg",
    ".rtf": "application/rtf",
    ".sql": "application/sql",
    ".toml": "application/toml",
    ".wav": "audio/wav",
    ".webp": "image/webp",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}


def type_of(name: str, default: str = UNKNOWN) -> str:
    return _TYPES.get(PurePosixPath(name).suffix.lower(), default)


def extension_of(media_type: str) -> str:
    """With its dot, or empty."""
    return next((suffix for suffix, each in _TYPES.items() if each == media_type), "")

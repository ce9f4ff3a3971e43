"""How SAM names a file: in an `artifact://` URI, and in the store."""

import hashlib
import posixpath
import re
import unicodedata
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from ..errors import TaskError
from ..tasks import File, Request

METADATA_SUFFIX = ".metadata.json"
_MAX_URI = 4096
_MAX_NAME = 200

# SAM 1.28 does not encode its URIs, so a name can hold ? and #, which a URL parser would cut off.
# The host is never used: it names an agent or a namespace, and can have slashes of its own.
_URI = re.compile(
    r"artifact://.*/(?P<user>[^/]+)/(?P<context>[^/]+)/(?P<name>[^/]+?)"
    r"(?:\?version=(?P<version>[^/?]*))?",
    re.DOTALL,
)


@dataclass(frozen=True)
class FileReference:
    user: str
    context: str
    name: str
    version: int | None  # None is the newest


def parse_uri(uri: str) -> list[FileReference]:
    """What the URI can mean: as written (SAM 1.28), then percent-decoded (SAM 2, browsers)."""
    match = _URI.fullmatch(uri) if len(uri) <= _MAX_URI else None
    if not match:
        raise TaskError(
            "A file's address must have the form artifact://APP/USER/CHAT/NAME?version=N."
        )
    written = match.group("user", "context", "name")
    version = parse_version(match["version"])
    candidates = dict.fromkeys([written, tuple(map(unquote, written))])
    return [FileReference(user, context, name, version) for user, context, name in candidates]


def format_uri(host: str, user: str, context: str, name: str, version: int) -> str:
    path = "/".join(quote(part, safe="@:") for part in (user, context, name))
    return f"artifact://{quote(host, safe='')}/{path}?version={version}"


def parse_version(version: int | str | None) -> int | None:
    if version in (None, "", "latest"):
        return None
    if not is_version(str(version)):
        raise TaskError('A file\'s version must be a whole number from 0, or "latest".')
    return int(str(version))


def is_version(text: str) -> bool:
    return re.fullmatch(r"[0-9]{1,18}", text) is not None


def version_of(uri: str) -> int:
    """The version in a URI that `Artifacts` returned."""
    version = parse_uri(uri)[0].version
    if version is None:
        raise TaskError("The file's address names no version.")
    return version


def is_stored(file: File) -> bool:
    return file.content is None and str(file.uri).startswith("artifact://")


def named_files(request: Request) -> dict[str, Any]:
    """The versions of the files that a peer names in metadata. A gateway repeats its uploads."""
    listed = request.metadata.get("invoked_with_artifacts")
    attached = {file.name for file in request.content.files}
    return {
        str(each["filename"]): each.get("version")
        for each in (listed if isinstance(listed, list) else ())
        if isinstance(each, dict) and "filename" in each
        if str(each["filename"]) not in attached
    }


def is_level(text: str) -> bool:
    """Whether the text can be one level of a path, and mean only itself."""
    return (
        text not in ("", ".", "..")
        and not re.search(r"[/\x00-\x1f\x7f\ud800-\udfff]", text)
        and len(text.encode()) <= 255
    )


def sam2_level(text: str) -> str:
    """The text as SAM 2 writes it in a path."""
    return re.sub(r"[^ -~]", "_", text)


def spellings(context: str, name: str) -> list[tuple[str, str]]:
    """The chat's and the file's folder names under which either SAM can have stored a file."""
    normal = unicodedata.normalize("NFKC", name)
    as_written = ("user" if name.startswith("user:") else context, name)  # SAM 1.28 on GCS
    if normal.startswith("user:"):
        context, name, normal = "user", name.removeprefix("user:"), normal.removeprefix("user:")
    found = [(context, normal), *((sam2_level(context), sam2_level(n)) for n in (normal, name))]
    return [pair for pair in dict.fromkeys([*found, as_written]) if all(map(is_level, pair))]


def with_suffix(name: str, suffix: object) -> str:
    """Puts the suffix before the extension."""
    stem, extension = posixpath.splitext(name)
    return f"{stem}-{suffix}{extension}"


def safe_name(name: str) -> str:
    """A name that both SAM versions store as it is, and that is safe in a URI and an embed."""
    letters = unicodedata.normalize("NFKD", re.split(r"[/\\]", name)[-1])
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    if not plain.isascii():  # or 北京.csv and 上海.csv would be versions of one file
        plain = with_suffix(plain, hashlib.sha256(ascii(plain).encode()).hexdigest()[:6])
    plain = re.sub(r"[^A-Za-z0-9._-]", "_", plain)
    if len(plain) > _MAX_NAME:
        plain = plain[: _MAX_NAME - 20] + plain[-20:]  # the end holds the extension
    plain = re.sub(r"\.{2,}", ".", plain).strip(".")
    # SAM would take such a file for another's metadata, and hide it.
    return re.sub(r"\.(?=metadata\.json$)", "_", plain) or "file"

"""Files on their way from and to the user's disk."""

from itertools import count
from pathlib import Path

from ..errors import TaskError
from ..files.names import safe_name
from ..protocol.media_types import type_of
from ..tasks import File

MAX_BYTES = 7_000_000  # as base64, the most that fits SAM's 10 MB message


def read(path: Path) -> File:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TaskError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise TaskError(f"{path} is larger than {MAX_BYTES:,} bytes, which one message can carry.")
    return File(path.name, type_of(path.name), content)


def save(name: str, content: bytes, folder: Path) -> Path:
    """The agent chose the name, so it names no other folder, hidden file or existing file."""
    wanted = folder / safe_name(name).lstrip("-.").rjust(1, "_")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            path = wanted if number == 1 else wanted.with_stem(f"{wanted.stem}-{number}")
            if not (path.exists() or path.is_symlink()):
                break
        with path.open("xb") as file:
            file.write(content)
    except OSError as error:
        raise TaskError(f"Cannot save {wanted}: {error.strerror}.") from None
    return path

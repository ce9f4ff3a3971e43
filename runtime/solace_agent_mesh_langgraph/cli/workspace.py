"""The folders in which `dev` works: where they are, and which of a project's files have changed.

Both the chat and the agent's process use this module.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..agent.project import Project, read_project
from ..errors import SetupError
from ..settings.storage import STATE_FOLDER, StorageSettings

Stamps = dict[str, tuple[int, int, int]]  # time, size and inode, by real path

NOTHING_STORED = "Nothing is stored of the last message."

_TOOL_FOLDERS = {".git", ".idea", ".langgraph_api", "__pycache__", "node_modules", STATE_FOLDER}
_TOOL_MARKS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}  # in an environment or a cache
_EDITOR_FILE = re.compile(r"\..*\.sw.|.*~|\.?#.*|\.DS_Store")
_SQLITE_ENDINGS = ("", "-wal", "-shm", "-journal")


@dataclass
class Setup:
    """What `dev` tells each of the agent's processes."""

    directory: Path
    state_folder: Path
    broker_url: str
    namespace: str
    log_level: int
    name: str | None = None  # the agent's name at its first start, which keys the chat

    @property
    def storage(self) -> StorageSettings:
        return StorageSettings.model_construct(state_dir=self.state_folder, allow_unencrypted=True)


def own_files(folder: Path) -> Iterator[Path]:
    """A folder's files, without those of editors and tools. Follows each link once."""
    entered: set[Path] = set()
    for parent, inner, names in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        if real in entered or (entered and _TOOL_MARKS.intersection(inner + names)):
            inner.clear()
            continue
        entered.add(real)
        inner[:] = sorted(set(inner) - _TOOL_FOLDERS)
        yield from (Path(parent, n) for n in sorted(names) if not _EDITOR_FILE.fullmatch(n))


def stamps(directory: Path) -> Stamps:
    """The stamps of a project's files, its local dependencies and its env file."""
    project = Project(directory)
    with suppress(SetupError):  # loading the agent reports it
        project = read_project(directory)
    folders = {folder.resolve() for folder in (directory, *project.import_folders)}
    paths = [path for folder in folders for path in own_files(folder)]
    outputs = os.fstat(1), os.fstat(2)  # left out, for `dev > chat.txt`
    found = {}
    for path in [*paths, project.env] if isinstance(project.env, Path) else paths:
        with suppress(OSError):
            facts = path.stat()
            if not any(os.path.samestat(facts, output) for output in outputs):
                found[os.path.realpath(path)] = facts.st_mtime_ns, facts.st_size, facts.st_ino
    return found


def track_writes() -> set[str]:
    """Gives a set that fills with the real path of each file that this process changes."""
    written: set[str] = set()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            paths = arguments[:1] if arguments[2] & (os.O_WRONLY | os.O_RDWR) else ()
        elif event in ("os.rename", "os.remove", "sqlite3.connect"):
            paths = arguments[:2]
        else:
            return
        endings = _SQLITE_ENDINGS if event == "sqlite3.connect" else ("",)
        for path in paths:
            with suppress(TypeError, ValueError, OSError):  # a descriptor, or no valid path
                written.update(os.path.realpath(os.fsdecode(path)) + end for end in endings)

    sys.addaudithook(note)
    return written

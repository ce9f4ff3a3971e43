"""An agent's file in the state folder: its name, its lock and its first contents."""

import asyncio
import errno
import logging
import os
import re
import secrets
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

from ...errors import SetupError
from .database import RESERVE_BYTES

log = logging.getLogger(__name__)

VERSION = 2
SUFFIX, MOVED_SUFFIX = ".sqlite", ".moved"
_LOCK_AGAIN_SECONDS = 0.1


def file_of(agent: str, folder: Path) -> Path:
    """The digest tells apart the names that a file system would take for one."""
    readable = re.sub(r"(%..|[^\w-])+", "-", agent)[-80:].strip("-")
    return folder / f"{readable}-{sha256(agent.encode()).hexdigest()[:12]}{SUFFIX}"


def exists(path: Path) -> bool:
    """A folder that cannot be read may hold the file, so that raises `SetupError`."""
    with explained(path):
        return path.exists()


def set_aside(path: Path) -> Path:
    """Renames a file whose contents are in Postgres now."""
    with explained(path):
        return path.rename(path.with_suffix(f".{time.time_ns()}{MOVED_SUFFIX}"))


def check_not_moved(path: Path) -> None:
    if not exists(path) and (
        moved := max(path.parent.glob(f"{path.stem}.*{MOVED_SUFFIX}"), default=None)
    ):
        raise SetupError(
            "This agent's conversations have moved to Postgres, so set SAM_DATABASE_URL. To go on "
            f"from the day of the move instead, rename {moved} to {path.name}. To start with no "
            "conversations, delete that file."
        )


def agents_in(folder: Path) -> dict[str, Path]:
    """The files, by their agents' keys. Raises `SetupError` if there is none."""
    found = {}
    with explained(folder / SUFFIX):
        paths = sorted(folder.iterdir()) if folder.exists() else []
    for path in paths:
        if re.search(rf"-[0-9a-f]{{12}}\{SUFFIX}$", path.name):
            with explained(path), closing(connect(path)) as db:
                if db.execute("PRAGMA user_version").fetchone() != (0,):  # 0 while it is being made
                    found[db.execute("SELECT key FROM agent").fetchone()[0]] = path
    if not found:
        raise SetupError(
            f"No agent has its database in {folder}. Run the command where the agent runs, or set "
            "AGENT_STATE_DIR or SAM_DATABASE_URL as the agent has it."
        )
    return found


def back_up(path: Path, copy: Path) -> None:
    """Copies one snapshot. It takes an earlier copy's place only once it is whole."""
    if copy.with_suffix(".lock").exists():
        raise SetupError(f"An agent has run in {copy.parent}. Give a folder for backups alone.")
    unfinished = copy.with_suffix(".partial")
    try:
        unfinished.unlink(missing_ok=True)
        create_privately(unfinished)
        if shutil.disk_usage(copy.parent).free < path.stat().st_size + RESERVE_BYTES:
            raise OSError(errno.ENOSPC, "it would fill that disk")
        with closing(connect(path)) as source, closing(sqlite3.connect(unfinished)) as target:
            source.backup(target)
        unfinished.replace(copy)
    except (OSError, sqlite3.Error) as error:
        with suppress(OSError):
            unfinished.unlink()
        raise SetupError(
            f"Cannot copy {path} to {copy.parent}: {getattr(error, 'strerror', error)}. Give a "
            "folder that this user can write in, on a disk with enough room."
        ) from None


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns a failure to open the file into its cause and its fix."""
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        user = f"the user {os.getuid()}" if hasattr(os, "getuid") else "this user"
        raise SetupError(
            f"AGENT_STATE_DIR: cannot write in {path.parent}, where the agent keeps its "
            f"conversations ({getattr(error, 'strerror', error)}). Give {user} the right to write "
            "there, and some free space; in a container, mount a volume there. Or set "
            "AGENT_STATE_DIR to another folder, or SAM_DATABASE_URL to a Postgres database."
        ) from None
    except sqlite3.DatabaseError as error:
        raise SetupError(
            f"AGENT_STATE_DIR: {path} is damaged ({error}). Restore it from a backup, or move it "
            "away to start with no conversations."
        ) from None


def check_writable(folder: Path) -> None:
    """Leaves nothing behind. Raises the `SetupError` that a start would."""
    with explained(folder / SUFFIX):
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        tempfile.TemporaryFile(dir=nearest).close()


def create_privately(path: Path) -> None:
    """Makes the file if it is missing, and its folder. They hold users' messages."""
    with suppress(FileExistsError):
        path.parent.mkdir(0o770, parents=True)
        (path.parent / ".gitignore").write_text("*\n")
    # Never opens one that exists: closing any handle of a file drops the process's locks on it.
    with suppress(FileExistsError):
        path.touch(0o660, exist_ok=False)


class FileLock:
    """Held by the one process that serves a file. The system frees it if that process dies."""

    def __init__(self, path: Path) -> None:
        self.is_waiting = False
        self._path = path
        self._connection: sqlite3.Connection | None = None

    async def acquire(self, advice: str) -> None:
        try:
            while not self._try():
                if not self.is_waiting:
                    log.warning(
                        "Another copy of this agent is using %s, so this one waits until that one "
                        "stops. %s",
                        self._path,
                        advice,
                    )
                self.is_waiting = True
                await asyncio.sleep(_LOCK_AGAIN_SECONDS)
        finally:
            self.is_waiting = False

    def release(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _try(self) -> bool:
        """An empty database serves as the lock, since SQLite can lock on every system."""
        with explained(self._path):
            create_privately(lock := self._path.with_suffix(".lock"))
            connection = sqlite3.connect(lock, timeout=0, check_same_thread=False)
            try:
                connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            except sqlite3.Error as error:
                connection.close()
                if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                    return False
                raise
        self._connection = connection
        return True


def connect(path: Path | None, *, new_agent: str | None = None) -> sqlite3.Connection:
    """With no path the database is private, and SQLite deletes it when it is closed.

    Only whoever holds the lock names a `new_agent`, whose file is made or upgraded.
    """
    if path and new_agent:
        create_privately(path)
    address = f"{path.as_uri()}?mode=rw" if path else ""
    db = sqlite3.connect(address, uri=True, isolation_level=None, check_same_thread=False)
    try:
        [(version,)] = db.execute("PRAGMA user_version")
        if version > VERSION:
            raise SetupError(
                f"AGENT_STATE_DIR: {path} has schema version {version}, and this release knows "
                f"only up to {VERSION}. Upgrade the agent, or give it a folder of its own."
            )
        if not version and new_agent:
            _create_tables(db, new_agent)
        elif version < VERSION and new_agent:
            _upgrade_tables(db, version)
        if new_agent:
            db.execute("PRAGMA journal_mode = WAL").close()
        db.executescript(
            # A commit is on the disk before it counts, so not even a power cut loses it.
            "PRAGMA synchronous = FULL; PRAGMA secure_delete = FAST; PRAGMA temp_store = MEMORY;"
            "PRAGMA journal_size_limit = 8000000; PRAGMA busy_timeout = 100"
        )
    except BaseException:
        db.close()
        raise
    return db


def _create_tables(db: sqlite3.Connection, agent: str) -> None:
    schema = _script("schema.sql")
    db.executescript(
        f"PRAGMA auto_vacuum = INCREMENTAL;BEGIN; {schema}; PRAGMA user_version = {VERSION}"
    )
    db.execute("INSERT INTO agent (key, secret) VALUES (?, ?)", (agent, secrets.token_bytes()))
    db.commit()


def _upgrade_tables(db: sqlite3.Connection, version: int) -> None:
    steps = "".join(_script(f"migrations/{n}.sql") for n in range(version + 1, VERSION + 1))
    schema = _script("schema.sql")
    triggers = schema[schema.index("\n-- Triggers") :]
    db.executescript(
        "PRAGMA temp_store = MEMORY; BEGIN IMMEDIATE;"  # /tmp may be read-only
        f"{steps}{triggers}; PRAGMA user_version = {VERSION}; COMMIT"
    )


def _script(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")

"""What `Standby` runs. It is a script, so that it loads nothing of this package."""

import marshal
import os
import select
import sys
import time

NOTE_BYTES = 20


def main() -> None:
    pipe = sys.stdin.buffer.raw  # type: ignore[union-attr]
    try:
        parent, sys.path, until, url, url_file, timeout, replica, lease_seconds = marshal.load(pipe)
    except EOFError:  # the replica died as it started us
        return
    while os.getppid() == parent:
        if select.select([pipe], [], [], lease_seconds / 5)[0]:
            if not (notes := pipe.read(200 * NOTE_BYTES)):
                return
            until = float(notes[-NOTE_BYTES:])
        elif time.monotonic() < until and _runs(parent):
            url = _read(url_file) or url  # the replica cannot tell us of a rotation now
            _beat(url, timeout, replica, lease_seconds)


def _runs(pid: int) -> bool:
    """False if the process is stopped or dead."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:  # noqa: PTH123 (pathlib is slow to import)
            return stat.read().rpartition(b")")[2].split()[0] in (b"R", b"S", b"D")
    except OSError:
        return False


def _read(path: str | None) -> str | None:
    if not path:
        return None
    try:
        with open(path, encoding="utf-8-sig") as file:  # noqa: PTH123
            return file.read().strip()
    except (OSError, UnicodeError):
        return None


def _beat(url: str, timeout: int, replica: str, lease_seconds: float) -> None:
    from contextlib import suppress

    import psycopg  # only now, since it would triple the memory of a standby that is never needed

    with (
        suppress(psycopg.Error),
        psycopg.connect(url, autocommit=True, connect_timeout=timeout) as connection,
    ):
        connection.execute("SELECT sam_beat(%s, %s, 0, '{}')", (replica, lease_seconds))


if __name__ == "__main__":
    main()

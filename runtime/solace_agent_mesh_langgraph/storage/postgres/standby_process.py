"""What `Standby` runs. It is a script, so that it loads nothing of this package."""

import marshal
import os
import select
import sys
import time

NOTE_BYTES = 20


def main() -> None:
    pipe = sys.stdin.buffer.raw  # type: ignore[union-attr]
    parent, sys.path, until, options, replica, lease_seconds = marshal.load(pipe)
    while os.getppid() == parent:
        if select.select([pipe], [], [], lease_seconds / 5)[0]:
            if not (notes := pipe.read(200 * NOTE_BYTES)):
                return
            until = float(notes[-NOTE_BYTES:])
        elif time.monotonic() < until and _runs(parent):
            _beat(options, replica, lease_seconds)


def _runs(pid: int) -> bool:
    """False if the process is stopped or dead."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:  # noqa: PTH123 (pathlib is slow to import)
            return stat.read().rpartition(b")")[2].split()[0] in (b"R", b"S", b"D")
    except OSError:
        return False


def _beat(options: dict[str, str], replica: str, lease_seconds: float) -> None:
    from contextlib import suppress

    import psycopg  # only now, since it would triple the memory of a standby that is never needed

    conninfo = psycopg.conninfo.make_conninfo("", **options)
    with suppress(psycopg.Error), psycopg.connect(conninfo, autocommit=True) as connection:
        connection.execute("SELECT sam_beat(%s, %s, 0, '{}')", (replica, lease_seconds))


if __name__ == "__main__":
    main()

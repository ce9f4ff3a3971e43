"""A child process that beats for a replica whose threads cannot, because a node holds the GIL."""

import marshal
import os
import subprocess
import sys
import threading
from contextlib import suppress

from ...settings.group import FileSecret, latest
from . import standby_process
from .database import connection_options, system_certificates


class Standby:
    def __init__(self, url: str, connect_timeout: int, replica: str, lease_seconds: float) -> None:
        self._url = url
        url_file = url.path if isinstance(url, FileSecret) else None
        self._setup = (url_file, connect_timeout, replica, lease_seconds)
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()  # between the event loop's thread and the heartbeat's

    def start(self, until: float) -> None:
        """Does nothing if it runs, or where /proc cannot show whether we are frozen."""
        if sys.platform != "linux" or (self._process and self._process.poll() is None):
            return
        self.stop()
        # With no site packages and few imports it starts in milliseconds, and stays small.
        command = [sys.executable, "-S", "-P", standby_process.__file__]
        env = dict(os.environ)
        if certificates := system_certificates():  # for a URL with `sslrootcert=system`
            env["SSL_CERT_FILE"] = certificates
        with self._lock, suppress(OSError):
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True, env=env
            )
            assert self._process.stdin
            # The password goes by the pipe, since anyone can read a command line.
            url = latest(self._url, connection_options)
            setup = (os.getpid(), [str(path) for path in sys.path], until, url, *self._setup)
            self._process.stdin.write(marshal.dumps(setup))
            os.set_blocking(self._process.stdin.fileno(), False)

    def note_beat(self, until: float) -> None:
        """If no other follows, the standby beats in our place `until` that `time.monotonic()`."""
        with self._lock, suppress(OSError):
            if self._process and self._process.stdin:
                self._process.stdin.write(b"%*.3f" % (standby_process.NOTE_BYTES, until))

    def stop(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process:
            with process:  # closes the pipe, and waits
                process.kill()

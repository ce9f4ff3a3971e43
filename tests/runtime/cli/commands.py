"""Runs the command as a user would."""

import os
import select
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.python import RUNTIME, environment, run_python

PUPPET = Path(__file__).parent / "agent"
COMMAND = [sys.executable, *RUNTIME]


def command(*arguments, stdin="", cwd=PUPPET, **settings):
    return run_python([*RUNTIME, *arguments], stdin=stdin, cwd=cwd, env=environment(**settings))


class Terminal:
    """The command on a terminal of its own, where Ctrl-C is a real keystroke."""

    def __init__(self, *arguments, **settings):
        self._keyboard, screen = os.openpty()
        take_terminal = (
            "import fcntl, os, signal, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0);"
            "signal.signal(signal.SIGINT, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", take_terminal, *COMMAND, *map(str, arguments)],
            stdin=screen,
            stdout=screen,
            stderr=screen,
            cwd=PUPPET,
            env=environment(TERM="xterm", **settings),
            start_new_session=True,
        )
        os.close(screen)
        self._unread = b""

    def type(self, keys):
        # Python's readline misses a Ctrl-C that comes just before it goes back to waiting.
        while psutil.Process(self.process.pid).status() == psutil.STATUS_RUNNING:
            time.sleep(0.01)
        os.write(self._keyboard, keys.encode())

    def expect(self, text):
        """Gives what was shown before it."""
        deadline = time.monotonic() + 60
        while text.encode() not in self._unread:
            assert time.monotonic() < deadline, f"no {text!r} in {self._unread!r}"
            if select.select([self._keyboard], [], [], 0.1)[0]:
                self._unread += os.read(self._keyboard, 4096)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)

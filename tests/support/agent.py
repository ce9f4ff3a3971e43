"""An agent as a real process."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from .python import COVERAGE, RUNTIME, environment, start_python


class AgentProcess:
    """`sam-langgraph run DIRECTORY`, or another `command`, with `env` as its only settings.

    Each launch has an empty state folder, unless `env` names one.
    """

    def __init__(self, directory, env=None, *, command=None, ready="is on the mesh", fresh=False):
        self.directory = Path(directory)
        self.env = {name: str(value) for name, value in (env or {}).items()}
        self.command = command or [*RUNTIME, "run", str(directory)]
        self.ready, self.fresh = ready, fresh
        self.process = None

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def launch(self):
        """Starts the process without waiting for it."""
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "agent.log")
        with self._log.open("wb") as log, Path(os.devnull).open() as nothing:
            self.process = start_python(
                self.command,
                cwd=self.directory,
                env=environment(AGENT_STATE_DIR=self._folder.name) | self.env,
                stdin=nothing,
                stdout=log,
                stderr=log,
                fresh=self.fresh,
            )
        return self

    def start(self):
        self.launch()
        try:
            self.wait_for_log(self.ready)
        except BaseException:
            self.kill()
            raise
        return self

    def wait_for_log(self, text, *, times=1, timeout=60):
        deadline = time.monotonic() + timeout
        while True:
            gone = self.process.poll() is not None
            if self.log.count(text) >= times:
                return
            assert not gone and time.monotonic() < deadline, f"no {text!r} in:\n{self.log}"
            time.sleep(0.02)

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self, timeout=40):
        return self.process.wait(timeout)

    def stop(self):
        """Gives the exit code after SIGTERM."""
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _exit_at_once(self):
        """As a second signal makes it. Unlike a kill, that lets coverage save what it measured."""
        for patience in (0.1, 3):
            self.signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.wait(patience)

    def __enter__(self):
        return self.start()

    def __exit__(self, kind, *_):
        if COVERAGE in os.environ:
            self._exit_at_once()
        self.kill()
        if kind:
            print(self.log)

"""Starts real Python processes quickly, by forking a server that has imported LangGraph."""

import contextlib
import functools
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

RUNTIME = ["-m", "solace_agent_mesh_langgraph"]
COVERAGE = "COVERAGE_PROCESS_CONFIG"  # set by coverage, for the processes that it is to measure
_SETTINGS = ("SAM_", "SOLACE_", "AGENT_", "LOG_", "LANGSMITH_", "LANGCHAIN_", "NAMESPACE")
# Python and its libraries read these variables as they load, which is too late for a fork.
_READ_AT_START = ("PYTHON", "LD_", "LANG", "LC_", "TZ", "OTEL_", "SOLCLIENT_", "GLOBAL_")
_starting = threading.Lock()


def environment(**settings):
    """This process's variables, with `settings` as the only ones that the runtime reads."""
    inherited = {name: text for name, text in os.environ.items() if not name.startswith(_SETTINGS)}
    return inherited | {name: str(value) for name, value in settings.items()}


def start_python(arguments, *, cwd, env, stdin, stdout, stderr, fresh=False):
    """As `Popen([python, *arguments])`, with open files as the streams.

    Ask for a `fresh` interpreter to test what is imported, or how much memory that takes.
    """
    arguments, streams = [str(each) for each in arguments], (stdin, stdout, stderr)
    with _starting:
        server, its_env = _fork_server()
    is_alike = _read_at_start(env) == _read_at_start(its_env)
    if is_alike and arguments[0] in ("-m", "-c") and not fresh:
        return _Forked(server, [arguments, str(Path(cwd).absolute()), env], streams)
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, cwd=cwd, env=env, stdin=stdin, stdout=stdout, stderr=stderr)


def run_python(arguments, *, cwd=".", env=None, stdin="", timeout=100, fresh=False):
    """As `subprocess.run`, with the output as text."""
    with contextlib.ExitStack() as stack:
        streams = {
            name: stack.enter_context(tempfile.TemporaryFile(buffering=0))
            for name in ("stdin", "stdout", "stderr")
        }
        streams["stdin"].write(stdin.encode())
        streams["stdin"].seek(0)
        process = start_python(arguments, cwd=cwd, env=env or environment(), fresh=fresh, **streams)
        stack.callback(process.kill)
        code = process.wait(timeout)
        return subprocess.CompletedProcess(
            arguments, code, _text_of(streams["stdout"]), _text_of(streams["stderr"])
        )


def _text_of(file):
    file.seek(0)
    return file.read().decode()


def _read_at_start(env):
    return {name: text for name, text in env.items() if name.startswith(_READ_AT_START)}


@functools.cache
def _fork_server():
    """It exits when this process does, since its socket closes."""
    ours, theirs = socket.socketpair()
    script, env = str(Path(__file__).with_name("fork_server.py")), environment()
    env.pop(COVERAGE, None)  # each fork begins its own measuring
    with theirs:
        os.set_inheritable(theirs.fileno(), True)
        streams = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in (0, 1)]
        command = [sys.executable, "-P", script, str(theirs.fileno())]
        os.posix_spawn(sys.executable, command, env, file_actions=streams)
    return ours, env


class _Forked:
    """The part of `Popen` that tests use."""

    def __init__(self, server, command, streams):
        self.args, self.returncode = command[0], None
        self._waiting = threading.Lock()
        self._line, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(server, [b"."], [each.fileno() for each in (*streams, theirs)])
        self._line.sendall(json.dumps(command).encode() + b"\n")
        self.pid = self._read_number()

    def poll(self, timeout=0):
        with contextlib.suppress(OSError, ValueError):  # the line closes with the exit code
            self._has_ended(timeout)
        with self._waiting:
            if self.returncode is None and self._has_ended(0):
                self.returncode = self._read_number()
                self._line.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _has_ended(self, timeout):
        with selectors.PollSelector() as selector:
            selector.register(self._line, selectors.EVENT_READ)
            return bool(selector.select(timeout))

    def _read_number(self):
        with self._line.makefile("rb", buffering=0) as reader:
            return int(reader.readline())

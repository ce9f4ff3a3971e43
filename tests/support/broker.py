"""The development broker as a process, and a relay that breaks the line to any local server."""

import contextlib
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

HOST = "127.0.0.1"
BROKER_COMMAND = [
    sys.executable,
    "-c",
    "from solace_agent_mesh_langgraph.cli.broker import broker; broker()",
]


_RESERVED = []


def free_port():
    """A TCP port that stays this process's, also while no server listens on it.

    It lies below the range of outgoing connections. The UDP port of the same number is held as a
    lock, which keeps the other test processes away.
    """
    for port in random.SystemRandom().sample(range(12_000, 32_000), 100):
        lock = socket.socket(type=socket.SOCK_DGRAM)
        try:
            lock.bind((HOST, port))
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            lock.close()
        else:
            _RESERVED.append(lock)
            return port
    raise RuntimeError("found no free port")


class BrokerProcess:
    """`sam-langgraph broker` on a free port. The options are those of `DevBroker`:

    user="u", password="p"                   require them
    tls_cert=, tls_key=, tls_client_ca=      see `Certificates.broker_options`
    tokens=["a", "b"]                        require one of these OAuth2 tokens (needs TLS)
    refuse_publish=["a/>"], refuse_count=2   reject the first two, or all without a count
    queues={"q": ["a/>"]}                    provision a durable, non-exclusive queue
    exclusive_queues=True                    provision it as exclusive instead
    refuse_unmatched=True                    reject guaranteed messages that match no queue
    forbid_queues="durable" or "all"         no creating, and no subscribing provisioned queues
    max_message_size=10_000, queue_quota=100_000, max_unacked=4, linger=1, respect_ttl=True
    missed_keepalives=1                      drop a frozen client after 3-6 s instead of 9-12 s
    """

    def __init__(self, port=None, **options):
        self.port = port or free_port()
        self.options = options
        self.process = None
        self._folder = tempfile.TemporaryDirectory(prefix="broker-")
        self._log = Path(self._folder.name, "log")

    @property
    def url(self):
        return f"{'tcps' if self.options.get('tls_cert') else 'tcp'}://{HOST}:{self.port}"

    @property
    def ws_url(self):
        return self.url.replace("tcp", "ws")

    @property
    def log(self):
        """What the broker has logged, over all its starts."""
        return self._log.read_text()

    def start(self):
        command = [*BROKER_COMMAND, f"--port={self.port}", *_flags(self.options)]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        if "listening" not in self.process.stdout.readline():
            self.stop()
            raise RuntimeError(f"the broker did not start:\n{self.log}")
        return self

    def stop(self):
        """Kill it, as a crash would."""
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None

    def restart(self, **options):
        """Start afresh on the same port, with all state lost and these options changed."""
        self.stop()
        self.options |= options
        return self.start()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()
        self._folder.cleanup()


def _flags(options):
    for name, value in options.items():
        flag = "--token" if name == "tokens" else "--" + name.replace("_", "-")
        if name == "queues":
            for queue, topics in value.items():
                for topic in topics:
                    yield from ("--queue", queue, topic)
        elif value is True:
            yield flag
        elif isinstance(value, list | tuple):
            yield from (f"{flag}={each}" for each in value)
        elif value is not None and value is not False:
            yield f"{flag}={value}"


class Relay:
    """A TCP relay to a loopback port. It listens at once; close it, or use it in a `with`."""

    def __init__(self, target_port, scheme="tcp", host=HOST):
        self.target_port, self.host = target_port, host
        self.port = free_port()
        self.url = f"{scheme}://{host}:{self.port}"
        self.connections = 0  # how many it has passed on
        self._sockets = []
        self._lock = threading.Lock()
        self._refuse_until = 0
        self._replies_flow = threading.Event()
        self._replies_flow.set()
        self._listener = socket.create_server((host, self.port))
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, refuse_for=0):
        """Break every connection, lose withheld replies, and refuse new ones for some seconds."""
        if refuse_for:
            self.refuse(refuse_for)
        with self._lock:
            for each in self._sockets:
                _hang_up(each)
            self._sockets.clear()
            self.release_replies()

    def refuse(self, seconds=float("inf")):
        """Hang up on new connections for a while, or until `accept()`."""
        self._refuse_until = time.monotonic() + seconds

    def accept(self):
        self._refuse_until = 0

    def withhold_replies(self):
        """Hold back what the server sends, until `release_replies()` or `cut()`."""
        self._replies_flow.clear()

    def release_replies(self):
        self._replies_flow.set()

    def close(self):
        _hang_up(self._listener)
        self._listener.close()
        self.cut(refuse_for=float("inf"))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        with client, socket.socket() as server, contextlib.suppress(OSError):
            with self._lock:
                if time.monotonic() < self._refuse_until:
                    return
                server.connect((HOST, self.target_port))
                self._sockets += [client, server]
                self.connections += 1
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(
                target=_pump, args=(server, client, self._replies_flow), daemon=True
            )
            replies.start()
            _pump(client, server)
            replies.join()


def _pump(source, sink, gate=None):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            if gate:
                gate.wait()
            sink.sendall(data)
    _hang_up(sink)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)

"""A throwaway Postgres server and PgBouncer on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from .broker import free_port
from .installed import postgres_binaries

USER, PASSWORD = "postgres", "test-password"
# Neither program runs as root.
UNPRIVILEGED = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


class NoPostgres(RuntimeError):
    """Outside CI, a test that raises this is left out."""


class PostgresServer:
    """`with PostgresServer() as server: url = server.new_database()`. Its methods block."""

    def __init__(self, *, fsync=False, binaries=None):
        """Commits survive every stop without `fsync`. Turn it on to measure speed."""
        self.port = free_port()
        self._options = ["-c", f"fsync={fsync}", "-c", "max_connections=200"]
        self._binaries = binaries or postgres_binaries()
        self._running = False
        if not self._binaries:
            raise NoPostgres("This needs Postgres's programs, as from `apt install postgresql`.")

    def __enter__(self):
        self._folder = _private_folder()
        try:
            self._create()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop(crash=True)
        shutil.rmtree(self._folder)

    def url(self, database="postgres"):
        return f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of a new, empty database."""
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        if self._running:
            return
        # A child and not a daemon, so that a signal to the test run reaches it too.
        where = ["-D", "data", "-p", str(self.port), "-h", "127.0.0.1", "-k", ""]
        command = [self._binaries / "postgres", *where, *self._options]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self._folder, **UNPRIVILEGED
            )
        self._running = True
        _wait_until_up(self.url())

    def stop(self, *, crash=False):
        """Drops every connection. After a `crash`, the next start has to recover."""
        if not self._running:
            return
        self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self._process.wait()
        self._running = False

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def copy_to_standby(self):
        """The standby has what is committed now, and gets no more."""
        shutil.rmtree(self._folder / "standby", ignore_errors=True)
        backup = [self._binaries / "pg_basebackup", "-d", self.url(), "-D", "standby"]
        _run(*backup, "--no-sync", "--checkpoint=fast", cwd=self._folder, **UNPRIVILEGED)

    def fail_over(self):
        """The server crashes, and the standby takes its address."""
        self.stop(crash=True)
        shutil.rmtree(self._folder / "data")
        (self._folder / "standby").rename(self._folder / "data")
        self.start()

    def serve_tls(self, certificates):
        for source, name in [(certificates.server_cert, "crt"), (certificates.server_key, "key")]:
            copy = Path(shutil.copy(source, self._folder / f"data/server.{name}"))
            copy.chmod(0o600)
            os.chown(copy, self._folder.stat().st_uid, -1)
        self._options += ["-c", "ssl=on"]
        self.restart()

    def _create(self):
        password_file = self._folder / "password"
        password_file.write_text(PASSWORD)
        password_file.chmod(0o644)
        flags = ["-U", USER, "-A", "scram-sha-256", "-E", "UTF8", "--no-locale", "--no-sync"]
        initdb = [self._binaries / "initdb", "-D", "data", "--pwfile", password_file]
        _run(*initdb, *flags, cwd=self._folder, **UNPRIVILEGED)


class PgBouncer:
    """`with PgBouncer(url) as bouncer:` serves that database at `bouncer.url`.

    It pools by transaction over few server connections, and knows no prepared statements.
    """

    def __init__(self, url, *, server_connections=2):
        self._target = urlsplit(url)
        self._server_connections = server_connections
        self._binary = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        self._process = None
        if not self._binary:
            raise RuntimeError("These tests need PgBouncer, such as `apt install pgbouncer`.")
        self.port = free_port()
        credentials = f"{self._target.username}:{self._target.password}"
        self.url = f"postgresql://{credentials}@127.0.0.1:{self.port}{self._target.path}"

    def __enter__(self):
        self._folder = _private_folder()
        target = self._target
        settings = [
            "[databases]",
            f"* = host={target.hostname} port={target.port}",
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_type = scram-sha-256",
            "auth_file = users",
            "pool_mode = transaction",
            f"default_pool_size = {self._server_connections}",
            "server_login_retry = 1",
        ]
        version = _run(self._binary, "--version").split()[1]
        if tuple(map(int, version.split(".")[:2])) >= (1, 21):
            settings.append("max_prepared_statements = 0")
        files = {"ini": "\n".join(settings), "users": f'"{target.username}" "{target.password}"'}
        for name, text in files.items():
            (self._folder / name).write_text(text + "\n")
            (self._folder / name).chmod(0o644)
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        command = [self._binary, "--quiet", "ini"]
        self._process = subprocess.Popen(command, cwd=self._folder, **UNPRIVILEGED)
        _wait_until_up(self.url)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def restart(self):
        self.stop()
        self.start()


class RotatingLogin:
    """A role of its own in the database at `url`. Its URL is kept in `file`."""

    def __init__(self, url, file):
        self.role, self.file, self._url = f"role_{uuid.uuid4().hex}", file, url
        self.execute(f"CREATE ROLE {self.role} LOGIN; GRANT ALL ON SCHEMA public TO {self.role}")
        self.rotate()

    def rotate(self):
        password = uuid.uuid4().hex
        self.execute(f"ALTER ROLE {self.role} PASSWORD '{password}'")
        self.file.write_text(self._url.replace(f"{USER}:{PASSWORD}", f"{self.role}:{password}"))

    def disconnect(self, sparing="false"):
        """Ends the role's connections, except those for which the SQL condition holds."""
        self.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            f"WHERE usename = '{self.role}' AND NOT ({sparing})"
        )

    def execute(self, statement):
        with psycopg.connect(self._url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None


def _private_folder():
    folder = Path(tempfile.mkdtemp(prefix="sam-postgres-"))
    if UNPRIVILEGED:
        os.chown(folder, UNPRIVILEGED["user"], UNPRIVILEGED["group"])
    return folder


def _run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def _wait_until_up(url):
    deadline = time.monotonic() + 60
    while True:
        try:
            return psycopg.connect(url, connect_timeout=5).close()
        except psycopg.OperationalError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)

"""Builds and runs images with docker or podman. The Makefile sets the three variables."""

import contextlib
import os
import shlex
import subprocess
import time
import uuid

from tests.support import ROOT

ENGINE = os.environ.get("ENGINE", "podman")
IMAGE = os.environ.get("IMAGE", "solace-agent-mesh-langgraph:latest")
BUILD_FLAGS = shlex.split(os.environ.get("BUILD_FLAGS", ""))

EXAMPLES = ROOT / "examples"
LOCKED_DOWN = [
    *("--user=4242:4242", "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
    # Unlike docker, podman would add a writable /tmp.
    *(["--read-only-tmpfs=false"] if ENGINE == "podman" else []),
]


def engine(*arguments, stdin=None, check=True):
    """The finished process, with both its streams in `stdout`."""
    result = subprocess.run(
        [ENGINE, *arguments],
        input=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # Podman's own format drops the health check, and its timer for it needs systemd.
        env=os.environ | {"BUILDAH_FORMAT": "docker", "DISABLE_HC_SYSTEMD": "true"},
    )
    assert result.returncode == 0 or not check, result.stdout
    return result


def run(*command, image=IMAGE, flags=(), **options):
    return engine("run", "--rm", "-i", "--network=none", *flags, image, *command, **options)


def build(folder, *, check=True):
    """Builds `folder` on the base image, as `tag_of(folder)`."""
    flags = [*BUILD_FLAGS, f"--build-arg=BASE_IMAGE={IMAGE}", f"--tag={tag_of(folder)}"]
    return engine("build", *flags, folder, check=check)


def tag_of(folder):
    return f"sam-langgraph-test:{folder.name}"


@contextlib.contextmanager
def started(*command, image=IMAGE, flags=()):
    container = Container()
    try:
        engine("run", "--detach", f"--name={container.name}", *flags, image, *command)
        yield container
    finally:
        engine("kill", container.name, check=False)
        engine("rm", "--force", "--volumes", container.name, check=False)


class Container:
    def __init__(self):
        self.name = f"sam-langgraph-test-{uuid.uuid4().hex[:12]}"

    @property
    def log(self):
        return engine("logs", self.name).stdout

    def exec(self, *command, **options):
        return engine("exec", self.name, *command, **options)

    def signal(self, name):
        engine("kill", f"--signal={name}", self.name)

    def exit_code(self):
        return int(engine("wait", self.name).stdout)

    def wait_until(self, condition, timeout=90):
        deadline = time.monotonic() + timeout
        while not condition():
            running = engine("inspect", "--format={{.State.Running}}", self.name).stdout
            assert running.strip() == "true" and time.monotonic() < deadline, self.log
            time.sleep(0.3)

"""Starts the agent in ./agent as a real process, on this release or on an earlier one."""

import json
import random
import subprocess
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.http import HttpAgent

RELEASES = {"1.0.0": "1090418", "1.1.0": "c687e74"}
HERE = Path(__file__).parent
PADDING = " " + random.Random(1).randbytes(1500).hex()  # enough to be stored in chunks
FILE = random.Random(2).randbytes(50_000)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Gives the settings with which an agent runs that release's code."""

    @cache
    def release(version):
        folder = tmp_path_factory.mktemp("release")
        command = ["git", "archive", RELEASES[version], "runtime"]
        archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        return {"PYTHONPATH": folder / "runtime"}

    return release


@pytest.fixture
def start(url, tmp_path):
    settings = {"SAM_DATABASE_URL": url, "SAM_LEASE_SECONDS": 2, "FOLDER": tmp_path}
    settings["SAM_PUSH_ALLOW_LIST"] = "127.0.0.1"
    with ExitStack() as stack:
        yield lambda **env: stack.enter_context(
            HttpAgent("agent.py:graph", directory=HERE / "agent", **settings | env)
        )


def said(reply):
    assert reply.state == "completed", reply.replies
    return json.loads(reply.text)["said"]

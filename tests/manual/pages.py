"""Finds the manual's examples, and runs them as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT


def blocks(page, language):
    return re.findall(rf"<!-- tested -->\n```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def shell(script, folder, **env):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", "-ec", script],
        cwd=folder,
        env=os.environ | env | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout

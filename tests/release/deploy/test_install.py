"""Installs the package as a user would, away from the checkout."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT


def run(*command, folder, stdin=None):
    # With PYTHONPATH, the checkout could stand in for what the install lacks.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=folder, env=variables, input=stdin, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    # This builds the sdist, and the wheel from that, so a file missing from either shows.
    run("uv", "build", f"--python={sys.executable}", "--out-dir=dist", ROOT, folder=folder)
    [built] = folder.glob("dist/*.whl")
    return built


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.timeout(400)
@pytest.mark.parametrize("source", [wheel, git_url])
def test_init_then_dev_works_after_an_install(source, tmp_path):
    run("uv", "venv", f"--python={sys.executable}", "venv", folder=tmp_path)
    pins = f"--constraints={ROOT / 'image/requirements.txt'}"
    run("uv", "pip", "install", "--python=venv", pins, source(tmp_path), folder=tmp_path)

    # `dev` reads only some of the files that are not Python, such as one database's SQL.
    [site] = tmp_path.glob("venv/lib/python*/site-packages")
    files = run("git", "ls-tree", "-r", "--name-only", "HEAD", folder=ROOT / "runtime").splitlines()
    assert any(name.endswith(".sql") for name in files)
    assert [name for name in files if not (site / name).is_file()] == []

    command = tmp_path / "venv/bin/sam-langgraph"
    run(command, "init", "my-agent", folder=tmp_path)
    assert {"agent.py", "agent_card.json", ".env.example", "Dockerfile", "langgraph.json"} <= {
        path.name for path in (tmp_path / "my-agent").iterdir()
    }
    chat = run(command, "dev", "my-agent", folder=tmp_path, stdin="marmalade\n")
    assert "You said: marmalade" in chat

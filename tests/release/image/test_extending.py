"""Images that start `FROM` ours."""

import json
import subprocess
import sys

import pytest

from tests.release.image.containers import EXAMPLES, LOCKED_DOWN, build, run, tag_of
from tests.runtime.cli.commands import command

pytestmark = pytest.mark.timeout(400)

UV = EXAMPLES.parent / ".cache/uv/bin/uv"
PYPROJECT = """
[project]
name = "notes"
version = "1"
requires-python = ">=3.11"
dependencies = %s

[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
"""
GRAPH = """
from importlib.metadata import version
from .words import PACKAGES

def graph(text):
    return " ".join(map(version, PACKAGES))
"""
DOCKERFILE = """
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
COPY requirements.txt .
RUN %s
"""


def project(folder, requirements, command="pip install -r requirements.txt"):
    (folder / "Dockerfile").write_text(DOCKERFILE % command)
    (folder / "requirements.txt").write_text(requirements)
    return folder


@pytest.mark.parametrize(
    "example", sorted(path.parent.name for path in EXAMPLES.glob("*/Dockerfile"))
)
def test_the_example_builds_and_passes_its_check(example):
    build(EXAMPLES / example)
    flags = [*LOCKED_DOWN, "--env=OPENAI_API_KEY=unused"]
    run("check", image=tag_of(EXAMPLES / example), flags=flags)


def src_project(folder, requirements):
    """An agent in src/ that answers with the versions of its requirements."""
    package = folder / "src/notes"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "graph.py").write_text(GRAPH)
    (package / "words.py").write_text(f"PACKAGES = {[r.split('==')[0] for r in requirements]}")
    (folder / "pyproject.toml").write_text(PYPROJECT % requirements)
    (folder / "langgraph.json").write_text(
        json.dumps({"dependencies": ["."], "graphs": {"notes": "./src/notes/graph.py:graph"}})
    )
    (folder / ".env").write_text("KEY=secret")
    return folder


def answer(folder):
    return run("dev", stdin="hi\n", image=tag_of(folder), flags=LOCKED_DOWN).stdout


def test_the_extras_install_beside_the_runtime_and_leave_it_as_it_was(tmp_path):
    build(project(tmp_path, "solace-agent-mesh-langgraph[s3,tracing]\n"))
    image = tag_of(tmp_path)
    run("python", "-c", "import opentelemetry.sdk.trace", image=image, flags=LOCKED_DOWN)
    shipped = run("cat", "/opt/venv/share/runtime/shipped.txt").stdout.split()
    installed = run("pip", "list", "--local", "--format=freeze", image=image).stdout.split()
    assert set(shipped) < set(installed)


def test_a_requirements_file_may_pin_what_the_runtime_also_uses(tmp_path):
    # Google's libraries in the image need a newer protobuf, so they have to give way.
    src_project(tmp_path, ["protobuf==5.29.5"])
    (tmp_path / "pyproject.toml").unlink()
    (tmp_path / "requirements.txt").write_text("protobuf==5.29.5\n")
    command("init", tmp_path)
    build(tmp_path)
    assert "5.29.5" in answer(tmp_path)
    run("sh", "-c", "pip check && test ! -e .env", image=tag_of(tmp_path))


def test_a_project_in_src_installs_although_root_owns_the_copy(tmp_path):
    src_project(tmp_path, ["six==1.16.0"])
    dockerfile = "ARG BASE_IMAGE\nFROM ${BASE_IMAGE}\nCOPY . /agent\nRUN pip install .\n"
    (tmp_path / "Dockerfile").write_text(dockerfile)
    build(tmp_path)
    assert "1.16.0" in answer(tmp_path)
    run("python", "-I", "-c", "import notes.words", image=tag_of(tmp_path))


def test_a_lock_file_decides_the_versions(tmp_path):
    # The runtime needs that third package too, and this release of it forbids protobuf 7.
    src_project(tmp_path, ["click", "six", "googleapis-common-protos==1.72.0"])
    with (tmp_path / "pyproject.toml").open("a") as file:
        file.write('[tool.uv]\noverride-dependencies = ["protobuf==7.35.1"]\n')
    (tmp_path / ".python-version").write_text("3.12\n")
    older = ["--upgrade-package=click==8.1.8", "--upgrade-package=six==1.16.0"]
    subprocess.run([UV, "lock", f"--python={sys.executable}", *older], cwd=tmp_path, check=True)
    command("init", tmp_path)
    build(tmp_path)
    assert "8.1.8 1.16.0" in answer(tmp_path)


@pytest.mark.parametrize(
    ("install", "says"),
    [
        ("pip install 'pydantic<2'", "(constraint) pydantic"),
        ("python -m pip install 'pydantic<2'", "(constraint) pydantic"),
        # Like a lock file, this knows nothing of the constraints.
        ("PIP_CONSTRAINT= pip install 'click<8' && fit-runtime", "(constraint) click==7"),
    ],
)
def test_a_version_that_the_runtime_cannot_use_fails_the_build(tmp_path, install, says):
    result = build(project(tmp_path, "", install), check=False)
    assert result.returncode != 0
    assert says in result.stdout


def test_a_runtime_that_an_installer_removed_says_so_and_can_be_put_back():
    script = "pip uninstall -qy solace-agent-mesh-langgraph; entrypoint --version; fit-runtime"
    output = run("sh", "-c", f"{script} && entrypoint --version").stdout
    assert output.index("RUN fit-runtime") < output.index("sam-langgraph, version")


def test_any_user_can_write_to_the_cache():
    script = "import pathlib; (pathlib.Path.home() / '.cache/models').mkdir()"
    run("python", "-c", script, flags=["--user=4242:4242"])

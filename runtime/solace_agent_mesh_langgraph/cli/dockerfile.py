"""Writes the Dockerfile and the .dockerignore that fit a project."""

import os
import re
import shlex
from pathlib import Path

from ..agent.project import Project
from ..settings.storage import STATE_FOLDER

IMAGE = "solace-agent-mesh-langgraph"
STATE_PATTERN = f"**/{STATE_FOLDER}"  # git and Docker read it alike

_COPY = "COPY --chown=10001:10001 . /agent/"
_OLD_LANGGRAPH = re.compile(rb'(?m)^name = "langgraph"\s+version = "0\.')
_IGNORED = f"""\
# Secrets stay out of the image. Give them to the container: docker run --env-file .env
**/.env
**/.env.*
**/*.env
{{env}}
# Users' conversations do too.
{STATE_PATTERN}

.git
.langgraph_api
.venv
venv
build
**/*.egg-info
**/__pycache__
**/node_modules
"""


def dockerfile(project: Project) -> str:
    lines = [f"ARG BASE_IMAGE={IMAGE}:latest", "FROM ${BASE_IMAGE}"]
    if own := project.other_keys.get("dockerfile_lines"):
        lines += ["USER root", *map(str, own if isinstance(own, list) else [own])]
        lines += ["USER 10001:10001"]
    lines.append(_COPY)
    if pip_config := project.other_keys.get("pip_config_file"):
        lines.append(f'ENV PIP_CONFIG_FILE="/agent/{pip_config}"')
    lines += _install_lines(project) or [
        "# For further packages:",
        "# RUN pip install -r requirements.txt",
    ]
    if len(project.graphs) > 1:
        names = ", ".join(graph.name for graph in project.graphs)
        lines.append(f"# AGENT_GRAPH chooses among the project's graphs: {names}")
    return "\n".join(lines) + "\n"


def dockerignore(project: Project) -> str:
    if not isinstance(project.env, Path):
        return _IGNORED.format(env="")
    return _IGNORED.format(env=Path(os.path.relpath(project.env, project.directory)).as_posix())


def _install_lines(project: Project) -> list[str]:
    local = [item for item in project.dependencies if item.startswith(".")]
    named = [item for item in project.dependencies if item not in local]
    folders = dict.fromkeys(Path(item).as_posix() for item in [".", *local])
    lines = [line for folder in folders for line in _install_folder(project.directory, folder)]
    return [*lines, f"RUN pip install {shlex.join(named)}"] if named else lines


def _install_folder(directory: Path, relative: str) -> list[str]:
    folder = directory / relative
    path = "." if relative == "." else shlex.quote(f"./{relative}")
    if relative.startswith(".."):
        return [f"# {relative} is outside this folder, so the build cannot reach it."]
    lines, lock = [], _read(folder / "uv.lock")
    if _OLD_LANGGRAPH.search(lock):  # as in projects whose own build never reads the lock
        lines.append("# uv.lock is not used, because its LangGraph is older than 1.0.")
    elif lock:
        where = "" if relative == "." else f" --project {path}"
        return [_with_uv(f"sync --frozen --inexact --no-dev{where}")]
    if (folder / "requirements.txt").is_file():
        lines.append(f"RUN pip install -r {path}/requirements.txt")
    tables = _read(folder / "pyproject.toml")
    if b"[build-system]" in tables or (folder / "setup.py").is_file():
        lines.append(f"RUN pip install {path}")
    elif b"[project]" in tables:  # an application, which has dependencies but is no package
        lines.append(_with_uv(f"pip install -r {path}/pyproject.toml"))
    return lines


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _with_uv(arguments: str) -> str:
    return (
        "RUN pip install uv \\\n"
        f" && uv {arguments} --no-cache --compile-bytecode \\\n"
        " && pip uninstall --yes uv \\\n"
        " && fit-runtime"
    )

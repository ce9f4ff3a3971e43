"""Writes the Dockerfile and the .dockerignore that fit a project."""

import json
import os
import shlex
from pathlib import Path

from ..agent.project import Project
from ..settings.storage import STATE_FOLDER
from .packages import installation

IMAGE = "solace-agent-mesh-langgraph"
STATE_PATTERN = f"**/{STATE_FOLDER}"  # git and Docker read it alike

_COPY = "COPY --chown=10001:10001"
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
.pytest_cache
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
    if pip_config := project.other_keys.get("pip_config_file"):
        lines += [_copy(str(pip_config)), f'ENV PIP_CONFIG_FILE="/agent/{pip_config}"']
    install = installation(project)
    if install.early or install.late:
        lines += [*map(_copy, dict.fromkeys(install.files)), *install.early]
    else:
        lines += ["# For further packages:", f"# {_copy('requirements.txt')}"]
        lines += ["# RUN pip install -r requirements.txt"]
    lines += [f"{_COPY} . /agent/", *install.late]
    if len(project.graphs) > 1:
        names = ", ".join(graph.name for graph in project.graphs)
        lines.append(f"# AGENT_GRAPH chooses among the project's graphs: {names}")
    return "\n".join(lines) + "\n"


def dockerignore(project: Project) -> str:
    if not isinstance(project.env, Path):
        return _IGNORED.format(env="")
    return _IGNORED.format(env=Path(os.path.relpath(project.env, project.directory)).as_posix())


def _copy(file: str) -> str:
    paths = [file, f"/agent/{file}"]
    return f"{_COPY} {' '.join(paths) if shlex.quote(file) == file else json.dumps(paths)}"

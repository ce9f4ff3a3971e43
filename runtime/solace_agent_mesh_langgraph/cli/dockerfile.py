"""Writes the Dockerfile and the .dockerignore that fit a project.

The Dockerfile installs packages in the way that the project lists them: for pip, uv or Poetry.
"""

import json
import os
import re
import shlex
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..agent.project import Project
from ..errors import SetupError
from ..settings.storage import STATE_FOLDER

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

# LangChain before 1.0 needs a langchain-core that the runtime cannot use.
_OLD = re.compile(
    r"""(?ix) (?:langgraph|langchain|langchain[-_]core) (?:\[.*\])? [ (]* (?:[<>!=][^;\#]*,\ *)?
    (?: (?:={2,3}|~=?|\^|<=?)?\ *0\. | <\ *1(?:\.0)*(?![.\d]) )"""
)
_INCLUDED = re.compile(r"(?:-r|-c|--requirement|--constraint)[ =]*(\S+)")
_LOCAL = re.compile(r"^(?:-e|--editable|-f|--find-links|\.)|file:|^[^\s:@]*(?:/|\.whl\b|\.tar\b)")
_LOCAL_SOURCES = {"path", "directory", "editable", "workspace", "file"}
_POETRY_REQUIREMENTS = """import pathlib, sys; from poetry.core.factory import Factory; \\
    package = Factory().create_poetry(pathlib.Path(sys.argv[1]).resolve()).package; \\
    [print(each.to_pep_508()) for each in package.requires if not each.is_optional()]"""


@dataclass
class Install:
    """The Dockerfile's lines that install packages."""

    files: list[str] = field(default_factory=list)  # all that the `early` lines read
    early: list[str] = field(default_factory=list)  # before the code is copied, so they stay cached
    late: list[str] = field(default_factory=list)

    def add(self, line: str, files: list[str], *, needs_code: bool) -> None:
        (self.late if needs_code else self.early).append(line)
        self.files += [] if needs_code else files


def dockerfile(project: Project) -> str:
    lines = [f"ARG BASE_IMAGE={IMAGE}:latest", "FROM ${BASE_IMAGE}"]
    if own := project.other_keys.get("dockerfile_lines"):
        lines += ["USER root", *map(str, own if isinstance(own, list) else [own])]
        lines += ["USER 10001:10001"]
    if pip_config := project.other_keys.get("pip_config_file"):
        lines += [_copy(str(pip_config)), f'ENV PIP_CONFIG_FILE="/agent/{pip_config}"']
    install = _installation(project)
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


def old_pins(project: Project) -> Iterator[str]:
    """Each place that holds LangGraph or LangChain below 1.0."""
    root = project.directory
    listed = {Path("langgraph.json"): list(project.dependencies)}
    for folder in _folders(project):
        listed |= _requirements(root, folder / "requirements.txt")
        tables = _toml(root / folder / "pyproject.toml")
        listed[folder / "pyproject.toml"] = [*_at(tables, "project", "dependencies")] + [
            f"{name} {wanted.get('version') if isinstance(wanted, dict) else wanted}"
            for name, wanted in _at(tables, "tool", "poetry", "dependencies").items()
        ]
        for lock in (folder / "uv.lock", folder / "poetry.lock"):
            listed[lock] = _locked(root / lock)
    for path, lines in listed.items():
        if old := list(filter(_OLD.match, lines)):
            yield f"{path.as_posix()}: {', '.join(old)}"


def _copy(file: str) -> str:
    paths = [file, f"/agent/{file}"]
    return f"{_COPY} {' '.join(paths) if shlex.quote(file) == file else json.dumps(paths)}"


def _installation(project: Project) -> Install:
    install = Install()
    for folder in _folders(project):
        if folder.parts[:1] == ("..",):
            note = f"# {folder.as_posix()} is outside this folder, so the build cannot reach it."
            install.late.append(note)
        else:
            _add_folder(install, project.directory, folder)
    if named := [item for item in project.dependencies if not item.startswith(".")]:
        install.early.append(f"RUN pip install {shlex.join(named)}")
    return install


def _folders(project: Project) -> list[Path]:
    local = [item for item in project.dependencies if item.startswith(".")]
    return list(dict.fromkeys(map(Path, [".", *local])))


def _add_folder(install: Install, root: Path, folder: Path) -> None:
    """Adds the lines that install one folder's packages, and the folder itself if it is one."""
    path = shlex.quote(f"./{folder.as_posix()}") if folder.parts else "."
    pyproject = (folder / "pyproject.toml").as_posix()
    tables = _toml(root / pyproject)
    locks = {}
    for name in ("uv.lock", "poetry.lock"):
        if any(map(_OLD.match, locked := _locked(root / folder / name))):
            install.early.append(f"# {name} is not used, because its versions are older than 1.0.")
        elif locked:
            locks[name] = (folder / name).as_posix()

    if "uv.lock" in locks:
        sync = "sync --frozen --inexact --no-dev" + (f" --project {path}" if folder.parts else "")
        files = [pyproject, locks["uv.lock"]]
        install.add(_with_uv(f"{sync} --no-install-local"), files, needs_code=False)
        origins = (each.get("source", {}) for each in _toml(root / files[1])["package"])
        local = [source for source in origins if _LOCAL_SOURCES & source.keys()]
        if local == [{"editable": "."}]:
            install.late.append(f"RUN pip install --no-deps --editable {path}")
        elif local:
            install.late.append(_with_uv(sync))
        return

    if listed := _requirements(root, folder / "requirements.txt"):
        install.add(
            f"RUN pip install -r {path}/requirements.txt",
            [file.as_posix() for file in listed],
            needs_code=any(_LOCAL.search(line) for lines in listed.values() for line in lines),
        )
    poetry, declared = _at(tables, "tool", "poetry"), _at(tables, "project")
    sources = [
        *_at(poetry, "dependencies").values(),
        *_at(tables, "tool", "uv", "sources").values(),
    ]
    needs_code = any(isinstance(each, dict) and _LOCAL_SOURCES & each.keys() for each in sources)
    needs_code |= any(map(_LOCAL.search, _at(declared, "dependencies")))
    uses_poetry = "poetry.lock" in locks or bool(poetry.get("dependencies"))
    if uses_poetry:
        line = _with_poetry(path, is_locked="poetry.lock" in locks)
        install.add(line, [pyproject, *locks.values()], needs_code=needs_code)
    elif declared.get("dependencies") or "dependencies" in declared.get("dynamic", ()):
        needs_code |= "dependencies" not in declared
        line = _with_uv(f"pip install -r {path}/pyproject.toml")
        install.add(line, [pyproject], needs_code=needs_code)
    if _is_package(root / folder, tables):
        install.late.append(f"RUN pip install {'--no-deps ' if uses_poetry else ''}{path}")


def _is_package(folder: Path, tables: dict[str, Any]) -> bool:
    if "poetry" not in str(_at(tables, "build-system", "build-backend")):
        return "build-system" in tables or (folder / "setup.py").is_file()
    # Poetry writes a build system for every project, but builds only one with code of its name.
    poetry = _at(tables, "tool", "poetry")
    name = re.sub(r"[-_.]+", "_", str(_at(tables, "project", "name") or poetry.get("name"))).lower()
    places = [base / f"{name}{end}" for base in (folder, folder / "src") for end in ("", ".py")]
    has_code = bool(poetry.get("packages")) or any(place.exists() for place in places)
    return has_code and poetry.get("package-mode") is not False


def _requirements(root: Path, first: Path) -> dict[Path, list[str]]:
    """The lines of a requirements file, and of those that it includes."""
    found: dict[Path, list[str]] = {}
    waiting = [first]
    while waiting:
        path = Path(os.path.normpath(waiting.pop()))
        if path not in found and (root / path).is_file():
            raw = (root / path).read_bytes()  # PowerShell's `pip freeze >` writes UTF-16
            text = raw.decode("utf-16" if raw[:2] == b"\xff\xfe" else "utf-8-sig", "replace")
            lines = [line.partition("#")[0].strip(" \t\\") for line in text.splitlines()]
            found[path] = [line for line in lines if not _INCLUDED.match(line)]
            waiting += [path.parent / each[1] for each in map(_INCLUDED.match, lines) if each]
    return found


def _locked(path: Path) -> list[str]:
    return [f"{each.get('name')}=={each.get('version')}" for each in _at(_toml(path), "package")]


def _toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig")) if path.is_file() else {}
    except ValueError as error:
        raise SetupError(
            f"{path} is not valid TOML: {error}. Fix it, and run init again."
        ) from None


def _at(table: Any, *keys: str) -> Any:
    for key in keys:
        table = table.get(key, {}) if isinstance(table, dict) else {}
    return table


def _with_uv(arguments: str) -> str:
    return (
        "RUN pip install uv \\\n"
        f" && uv {arguments} --no-cache --compile-bytecode \\\n"
        " && pip uninstall --yes uv \\\n"
        " && fit-runtime"
    )


def _with_poetry(path: str, *, is_locked: bool) -> str:
    """Poetry only lists the packages, from an environment of its own, and pip installs them."""
    if is_locked:
        tools, listing = "poetry poetry-plugin-export", f"poetry -C {path} export --without-hashes"
    else:  # Poetry would resolve them without the runtime's constraints or pip's index.
        tools, listing = "poetry-core", f"python -c '{_POETRY_REQUIREMENTS}' {path}"
    return (
        "RUN python -m venv /tmp/poetry \\\n"
        f" && PIP_CONSTRAINT= /tmp/poetry/bin/pip install {tools} \\\n"
        f" && /tmp/poetry/bin/{listing} >/tmp/poetry/all.txt \\\n"
        " && pip install -r /tmp/poetry/all.txt \\\n"
        " && rm -r /tmp/poetry"
    )

"""Reads langgraph.json, the file in which LangGraph's own tools describe a project.

The quick commands use this module, so it loads no LangGraph.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import SetupError
from ..jsontext import MAX_DEPTH, TooDeep, parse
from ..settings.environment import env_str, prepare_environment

FILE_NAME = "langgraph.json"
DEFAULT_GRAPH = "agent.py:graph"
MAX_BYTES = 1_000_000  # SAM drops a card above 1 MiB

_SHAPES: dict[str, tuple[type | tuple[type, ...], str]] = {
    "graphs": (dict, f'an object, such as {{"agent": "./{DEFAULT_GRAPH}"}}'),
    "dependencies": (list, 'a list, such as ["."]'),
    "env": ((str, dict), 'a path, such as ".env", or an object of variables'),
    "store": (dict, 'an object, with "index" or "ttl"'),
    "auth": (dict, 'an object, such as {"path": "./auth.py:auth"}'),
}


@dataclass(frozen=True)
class GraphEntry:
    reference: str  # file.py:name or module:name
    name: str = ""
    description: str = ""
    other_keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class Project:
    """A folder and its langgraph.json. Without that file, every other field is empty."""

    directory: Path = Path()  # which the paths in the file are relative to
    graphs: tuple[GraphEntry, ...] = ()
    dependencies: tuple[str, ...] = ()
    env: Path | Mapping[str, str] | None = field(default=None, repr=False)
    store: dict[str, Any] = field(default_factory=dict)
    auth: dict[str, Any] = field(default_factory=dict)
    other_keys: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def import_folders(self) -> list[Path]:
        """The local dependencies, which import without being installed."""
        local = [self.directory / item for item in self.dependencies if item.startswith(".")]
        return [folder for base in local for folder in (base, base / "src") if folder.is_dir()]

    @property
    def auth_path(self) -> str:
        """Empty if "auth" names no handlers, as when it only has settings for Studio."""
        return str(self.auth.get("path") or "")

    def choose_graph(self, choice: str | None) -> GraphEntry:
        """`choice` is AGENT_GRAPH: a reference, a file, or the name of one of `graphs`."""
        if choice and choice.endswith(".py"):
            choice += ":graph"
        if not self.graphs or (choice and ":" in choice):
            return GraphEntry(choice or DEFAULT_GRAPH)
        is_alone = len(self.graphs) == 1
        for graph in self.graphs:
            is_default = is_alone or graph.reference.removeprefix("./") == DEFAULT_GRAPH
            if graph.name == choice or (is_default and not choice):
                return graph
        names = ", ".join(graph.name for graph in self.graphs)
        raise SetupError(
            f"{self.directory / FILE_NAME} lists these graphs: {names}. "
            "Set AGENT_GRAPH to one of them, to several with commas, or to * for all."
        )


def read_project(directory: Path) -> Project:
    path = directory / FILE_NAME
    if not path.is_file():
        return Project(directory)
    # Drop empty values: they ask for nothing, and templates are full of them.
    keys = {key: value for key, value in read_object(path).items() if value}
    if problems := [
        f'{path}: "{key}" must be {wanted}.'
        for key, (kind, wanted) in _SHAPES.items()
        if key in keys and not isinstance(keys[key], kind)
    ]:
        raise SetupError(*problems)
    return Project(
        directory,
        graphs=tuple(_graph(path, *item) for item in keys.get("graphs", {}).items()),
        dependencies=tuple(map(str, keys.get("dependencies", ()))),
        env=_env(path, keys.get("env")),
        store=keys.get("store", {}),
        auth=keys.get("auth", {}),
        other_keys={key: value for key, value in keys.items() if key not in _SHAPES},
    )


def load_environment(directory: Path | None) -> None:
    """Adds the variables of the project in `directory`, or else in AGENT_DIR, to the process's."""
    directory = directory or Path(env_str("AGENT_DIR", "."))
    try:
        env = read_project(directory).env
    except SetupError:  # loading the agent reports this error, with the other problems
        env = None
    prepare_environment(directory, env)


def _graph(path: Path, name: str, written: Any) -> GraphEntry:
    details = written if isinstance(written, dict) else {"path": written}
    reference = details.get("path")
    if not isinstance(reference, str) or ":" not in reference:
        raise SetupError(f'{path}: give graphs.{name} a path such as "./{DEFAULT_GRAPH}".')
    others = tuple(key for key in details if key not in ("path", "description"))
    return GraphEntry(reference, name, str(details.get("description") or ""), others)


def _env(path: Path, written: str | dict[str, Any] | None) -> Path | dict[str, str] | None:
    if not isinstance(written, dict):
        return path.parent / written if written else None
    variables = {name: str(value) for name, value in written.items() if value is not None}
    for name, text in variables.items():
        if not name or "=" in name or "\0" in name + text or isinstance(written[name], dict | list):
            raise SetupError(f'{path}: env.{name} is no variable. Write it as "NAME": "text".')
    return variables


# JSON files: langgraph.json and the card


def read_object(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise SetupError(f"{path} is larger than {MAX_BYTES:,} bytes. Shorten it.")
        value = json.loads(content)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except json.JSONDecodeError as error:
        raise SetupError(
            f"{path} is not JSON: {error}. "
            "JSON takes straight double quotes, no comments and no comma after the last item."
        ) from None
    except UnicodeError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise SetupError(f"{path} is not JSON: {error}") from None
    except RecursionError:
        raise _too_deep(path) from None
    if not isinstance(value, dict):
        raise SetupError(f"{path} must hold one JSON object, in braces.")
    return checked_copy(value, path)


def checked_copy(value: dict[str, Any], source: Path | str) -> dict[str, Any]:
    """A copy of `value`, which must be JSON within the limits."""
    try:
        content = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise SetupError(f"{source} holds a value that JSON cannot carry: {error}") from None
    except RecursionError:
        raise _too_deep(source) from None
    if len(content) > MAX_BYTES:
        raise SetupError(f"{source} is larger than {MAX_BYTES:,} bytes. Shorten it.")
    try:
        return dict(parse(content))
    except TooDeep:
        raise _too_deep(source) from None


def _too_deep(source: Path | str) -> SetupError:
    return SetupError(f"{source} is nested more than {MAX_DEPTH} levels deep. Flatten it.")

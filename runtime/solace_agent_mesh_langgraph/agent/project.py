"""Finds which graph a folder offers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import SetupError
from .json_file import read_object

DEFAULT_GRAPH = "agent.py:graph"


@dataclass(frozen=True)
class Entry:
    reference: str
    name: str = ""
    description: str = ""
    folders: tuple[Path, ...] = ()  # local dependencies, to import from


def find_entry(directory: Path, choice: str | None) -> Entry:
    """`choice` is AGENT_GRAPH: a reference, a file, or the name of a graph in langgraph.json."""
    if choice and choice.endswith(".py"):
        choice += ":graph"
    if choice and ":" in choice:
        return Entry(choice)
    path = directory / "langgraph.json"
    entries = _read_entries(path) if path.is_file() else []
    if not entries:
        return Entry(choice or DEFAULT_GRAPH)
    for entry in entries:
        is_default = len(entries) == 1 or entry.reference.removeprefix("./") == DEFAULT_GRAPH
        if entry.name == choice or (is_default and not choice):
            return entry
    names = ", ".join(entry.name for entry in entries)
    raise SetupError(f"{path} lists these graphs: {names}. Set AGENT_GRAPH to one of them.")


def _read_entries(path: Path) -> list[Entry]:
    project = read_object(path)
    graphs, dependencies = project.get("graphs") or {}, project.get("dependencies") or []
    if not isinstance(graphs, dict) or not isinstance(dependencies, list):
        raise SetupError(f'{path}: "graphs" must be an object, and "dependencies" a list.')
    local = [path.parent / item for item in map(str, dependencies) if item.startswith(".")]
    folders = tuple(folder for base in local for folder in (base, base / "src") if folder.is_dir())

    def entry(name: str, graph: Any) -> Entry:
        details = graph if isinstance(graph, dict) else {"path": graph}
        reference = details.get("path")
        if not isinstance(reference, str) or ":" not in reference:
            raise SetupError(f'{path}: give graphs.{name} a path such as "./{DEFAULT_GRAPH}".')
        return Entry(reference, name, str(details.get("description") or ""), folders)

    return [entry(name, graph) for name, graph in graphs.items()]

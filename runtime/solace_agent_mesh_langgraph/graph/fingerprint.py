"""Tells one deployment of a graph from the next, so that only a change costs any checking."""

import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..agent import inspection
from . import shape


def fingerprint(graph: Any) -> str:
    """A digest of the graph's names and of the user's source files."""
    graphs = shape.with_subgraphs(graph)
    digests = []
    for file in {*_own_modules(), *(file for each in graphs for file in _node_files(each))}:
        with suppress(OSError):  # code that was typed in has no file
            digests.append(hashlib.sha256(Path(file).read_bytes()).digest())
    return _digest(graphs, sorted(digests))


def variant(original: str, graph: Any) -> str:
    """For another graph from the same code, with no file read."""
    return _digest(shape.with_subgraphs(graph), original)


def _digest(graphs: list[Any], code: object) -> str:
    names = [(sorted(each.nodes), sorted(each.channels)) for each in graphs]
    return hashlib.sha256(ascii((names, code)).encode()).hexdigest()[:12]


def _own_modules() -> Iterator[str]:
    installed = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")]
    others = (*installed, str(Path(__file__).parents[1]))
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and not file.startswith(others):
            yield file


def _node_files(graph: Any) -> Iterator[str]:
    """These are the user's too if their project is installed as a package."""
    for owner in (*(node.bound for node in graph.nodes.values()), *inspection.tools_in(graph)):
        for name in ("func", "afunc", "coroutine"):
            if inspect.isfunction(function := inspect.unwrap(vars(owner).get(name) or print)):
                yield function.__code__.co_filename

"""Checks "store" in langgraph.json, and imports the embedding function that it names."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from langchain_core.embeddings import Embeddings

from ..errors import SetupError
from .importing import import_object
from .project import FILE_NAME, Project


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and value > 0


def _are_paths(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(path, str) for path in value)


_KEYS: dict[str, dict[str, tuple[Callable[[Any], bool], str]]] = {
    "index": {
        "embed": (lambda v: isinstance(v, str) and ":" in v, '"provider:model" or "file.py:name"'),
        "dims": (lambda v: type(v) is int and v > 0, "the size of a vector, such as 1536"),
        "fields": (_are_paths, 'a list of paths, such as ["text"]'),
        "distance_type": (
            ("cosine", "l2", "inner_product").__contains__,
            "cosine, l2 or inner_product",
        ),
    },
    "ttl": {
        "default_ttl": (_is_positive, "a number of minutes"),
        "sweep_interval_minutes": (_is_positive, "a number of minutes"),
        "refresh_on_read": (lambda v: isinstance(v, bool), "true or false"),
        "omit_expired": (lambda v: isinstance(v, bool), "true or false"),
    },
}


def unknown_store_keys(project: Project) -> list[str]:
    return [
        f"store.{section}.{key}"
        for section, written in (project.store or {}).items()
        if section in _KEYS and isinstance(written, dict)
        for key in written
        if key not in _KEYS[section]
    ]


def load_store_config(project: Project) -> dict[str, Any]:
    config: dict[str, Any] = {}
    problems = []
    for section, rules in _KEYS.items():
        if not (written := (project.store or {}).get(section)):
            continue
        if not isinstance(written, dict):
            raise SetupError(f'{FILE_NAME}: "store.{section}" must be an object.')
        given = config[section] = {k: written[k] for k in rules if written.get(k) is not None}
        problems += [
            f'{FILE_NAME}: "store.{section}.{key}" must be {wanted}.'
            for key, (fits, wanted) in rules.items()
            if (key in given or key in ("embed", "dims")) and not fits(given.get(key))
        ]
    if problems:
        raise SetupError(*problems)
    if index := config.get("index"):
        index["embed"] = _embedder(index["embed"], project)
    return config


def _embedder(reference: str, project: Project) -> object:
    if not reference.rpartition(":")[0].endswith(".py"):
        if not find_spec("langchain"):
            raise SetupError(
                f'{FILE_NAME}: "store.index.embed" is {reference!r}, which needs the package '
                "langchain, and that of the provider. Install them."
            )
        return reference
    found = import_object(reference, project.directory, "store.index.embed")
    if not (callable(found) or isinstance(found, Embeddings)) or isinstance(found, type):
        raise SetupError(
            f"{FILE_NAME}: {reference} must be a function from texts to vectors, or an instance "
            "of Embeddings."
        )
    return found

"""Checks "store" in langgraph.json, and names the parts of that file that have no effect here."""

import logging
import re
import sys
from collections.abc import Iterator
from difflib import get_close_matches
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from langchain_core.embeddings import Embeddings
from pydantic import BaseModel, Field, ValidationError

from ..errors import SetupError
from ..settings.serving import ProcessSettings
from .importing import import_object
from .project import FILE_NAME, Project

log = logging.getLogger(__name__)


# The sections of "store". A field's description ends the sentence "... must be".


class _Index(BaseModel, strict=True, defer_build=True):
    embed: str = Field(pattern=":", description='"provider:model" or "file.py:name"')
    dims: int = Field(gt=0, description="the size of a vector, such as 1536")
    fields: list[str] = Field([], description='a list of paths, such as ["text"]')
    distance_type: Literal["cosine", "l2", "inner_product"] = Field(
        "cosine", description="cosine, l2 or inner_product"
    )


class _Ttl(BaseModel, strict=True, defer_build=True):
    default_ttl: float | None = Field(None, gt=0, description="a number of minutes")
    sweep_interval_minutes: float | None = Field(None, gt=0, description="a number of minutes")
    refresh_on_read: bool | None = Field(None, description="true or false")
    omit_expired: bool | None = Field(None, description="true or false")


_STORE_SECTIONS: dict[str, type[BaseModel]] = {"index": _Index, "ttl": _Ttl}


def load_store_config(project: Project) -> dict[str, Any]:
    """The known keys that the user wrote, with the embedding function imported."""
    config: dict[str, Any] = {}
    problems = []
    for section, model in _STORE_SECTIONS.items():
        if not (written := project.store.get(section)):
            continue
        if not isinstance(written, dict):
            raise SetupError(f'{FILE_NAME}: "store.{section}" must be an object.')
        fields = model.model_fields
        config[section] = {key: written[key] for key in fields if written.get(key) is not None}
        try:
            model.model_validate(config[section])
        except ValidationError as error:
            problems += [
                f'{FILE_NAME}: "store.{section}.{key}" must be {fields[key].description}.'
                for key in dict.fromkeys(str(each["loc"][0]) for each in error.errors())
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


# Keys that have no effect here. Each is reported, so that none is ignored in silence.


# Keys that change how LangGraph's Agent Server behaves, and what happens here instead.
_SERVER_KEYS = {
    "checkpointer": "Checkpoints go to SAM_DATABASE_URL or to AGENT_STATE_DIR, and expire by this "
    "runtime's own settings.",
    "encryption": "What the agent stores is encrypted only if its disk is.",
    "http": "Its routes, middleware and CORS rules are not served. To have routes of your own, "
    "mount create_app() in your app.",
    "priority": "Requests run in the order of their arrival.",
    "ui": "Generative UI components are not served.",
    "ui_config": "Generative UI components are not served.",
    "webhooks": "Callers can ask for A2A push notifications: see SAM_PUSH_ALLOW_LIST.",
}
# Keys that only tell `langgraph build` how to make its image.
_BUILD_KEYS = (
    "_INTERNAL_docker_tag api_version base_image dockerfile_lines image_distro keep_pkg_tools "
    "node_version package pip_config_file pip_installer project_root python_version source"
).split()
_KNOWN = ["$schema", "auth", "dependencies", "env", "graphs", "store", *_SERVER_KEYS, *_BUILD_KEYS]


def log_unused_keys(project: Project) -> None:
    for warning in warnings(project):
        log.warning("%s: %s", FILE_NAME, warning)
    for note in notes(project):
        log.info("%s: %s", FILE_NAME, note)


def warnings(project: Project) -> Iterator[str]:
    """What makes the agent behave otherwise than its author expects."""
    for key in project.other_keys:
        if key in _SERVER_KEYS:
            yield f'"{key}" is not used. {_SERVER_KEYS[key]}'
        elif key not in _KNOWN:
            guesses = get_close_matches(key, _KNOWN, n=1)
            yield f'"{key}" is not a known key.' + "".join(f' Is it "{g}"?' for g in guesses)
    if project.auth_path and not uses_auth(project):
        yield (
            '"auth" is not used, since it is for callers over HTTP. '
            "On the mesh, TRUST_MANAGER_ENABLED proves who is calling."
        )
    for key in _unused_inner_keys(project):
        yield f'"{key}" is not used.'
    if missing := _missing_dependencies(project):
        yield f'"dependencies" lists what is not installed or not there: {", ".join(missing)}.'


def notes(project: Project) -> Iterator[str]:
    """What is normal in an image that was built from a Dockerfile."""
    if keys := [f'"{key}"' for key in project.other_keys if key in _BUILD_KEYS]:
        yield f"Only `langgraph build` uses {', '.join(keys)}. Here the Dockerfile decides."
    running = f"{sys.version_info.major}.{sys.version_info.minor}"
    wanted = str(project.other_keys.get("python_version", running))
    if not wanted.startswith(running):
        yield f'"python_version" is {wanted}, and this is Python {running}.'
    if isinstance(project.env, Path) and not project.env.is_file():
        yield f'"env" names {project.env}, which is absent. Variables come from the environment.'


def uses_auth(project: Project) -> bool:
    return bool(project.auth_path) and "http" in ProcessSettings.from_env().transports


def _unused_inner_keys(project: Project) -> Iterator[str]:
    for graph in project.graphs:
        yield from (f"graphs.{graph.name}.{key}" for key in graph.other_keys)
    yield from (f"auth.{key}" for key in project.auth if key not in ("path", "openapi"))
    for section, written in project.store.items():
        if section not in _STORE_SECTIONS:
            yield f"store.{section}"
        elif isinstance(written, dict):
            known = _STORE_SECTIONS[section].model_fields
            yield from (f"store.{section}.{key}" for key in written if key not in known)


def _missing_dependencies(project: Project) -> list[str]:
    """Leaves out a URL, which does not tell the name of its package."""
    missing = []
    for item in project.dependencies:
        if item.startswith("."):
            found = (project.directory / item).exists()
        elif package := re.match(r"[\w.-]+(?=$|[\s\[<>=!~@])", item):
            found = ";" in item or any(distributions(name=package[0]))  # ";" starts a condition
        else:
            continue
        if not found:
            missing.append(item)
    return missing

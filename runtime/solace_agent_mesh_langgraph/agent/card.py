"""Reads the agent card, and completes it to one that SAM accepts and shows well."""

import logging
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from textwrap import shorten
from typing import Any

from ..errors import SetupError
from .card_rules import safe_name, tidy
from .project import Project, checked_copy, read_object

# Finds words for an agent that has no card. Other agents choose it by them.


MAX_CHARACTERS = 1000
_PLACEHOLDER = "Add your description here"  # from `uv init`


def describe(project: Project, docstring: str | None) -> str:
    """`docstring` is that of the graph's module."""
    of_package, of_module = _package_description(project), first_paragraph(docstring or "")
    if len(project.graphs) > 1:  # the package's would make them all sound alike
        return of_module or of_package
    return of_package or of_module


def first_paragraph(text: str) -> str:
    return shorten(text.strip().split("\n\n")[0], MAX_CHARACTERS, placeholder="…")


def _package_description(project: Project) -> str:
    try:
        content = tomllib.loads((project.directory / "pyproject.toml").read_text("utf-8-sig"))
    except (OSError, ValueError):  # the agent runs without that file, so it must not stop it
        return ""
    match content:
        case {"project": {"description": str(text)}} | {
            "tool": {"poetry": {"description": str(text)}}
        } if text != _PLACEHOLDER:
            return first_paragraph(text)
    return ""


logger = logging.getLogger(__name__)

Card = dict[str, Any]

_EXTENSIONS = "https://solace.com/a2a/extensions/"
UNNAMED = "agent"  # also the name of the image's folder


def read_card(card: Mapping[str, Any] | str | Path) -> Card:
    if isinstance(card, str | Path):
        source, written = str(card), read_object(Path(card))
    elif isinstance(card, Mapping):
        source, written = "The agent card", checked_copy(dict(card), "The agent card")
    else:
        raise SetupError(f"The agent card is of type {type(card).__name__}. Give a dict or a path.")
    if problems := tidy(written):
        raise SetupError(*(f"{source}: {problem}" for problem in problems))
    return written


def make_up_card(*sources: Mapping[str, Any], tools: Collection[str] = ()) -> Card:
    """Takes each field from the first source that has it."""
    known = {key: value for source in reversed(sources) for key, value in source.items() if value}
    name = safe_name(known.get("name", "")) or UNNAMED
    if known.get("name", name) != name:
        known["displayName"] = known["name"]
    words = _display_name(name).removesuffix(" Agent")
    description = known.setdefault("description", f"The {words} agent.")
    if tools:  # which help other agents to choose this one
        known.setdefault("skills", [_only_skill(f"{description} Its tools: {', '.join(tools)}.")])
    return read_card({**known, "name": name})


def complete_card(
    card: Card, namespace: str, tools: Mapping[str, str], schemas: Mapping[str, Any]
) -> Card:
    name = card["name"]
    if not re.fullmatch(r"[\w-]{1,59}", name, re.ASCII):
        logger.warning(
            "SAM offers this agent to models as the tool peer_%s, a name that some models refuse. "
            "%s is safe with all of them.",
            name,
            safe_name(name) or "MyAgent",
        )
    skills = card.get("skills") or [_only_skill(card["description"])]
    completed = {
        "version": "1.0.0",
        "protocolVersion": "0.3.0",
        "preferredTransport": "JSONRPC",
        "defaultInputModes": ["text", "file"],
        "defaultOutputModes": ["text", "file"],
        **card,
        "skills": [_skill(skill) for skill in skills],
    }
    # A mesh address in the file goes stale as soon as the namespace changes.
    if (card.get("url") or "solace:").startswith("solace:"):
        completed["url"] = f"solace:{namespace.rstrip('/')}/a2a/v1/agent/request/{name}"
    ours = {
        "display-name": {"display_name": completed.pop("displayName", "") or _display_name(name)},
        "sam/tools": {"tools": [_tool(*tool) for tool in tools.items()]} if tools else {},
        "sam/schemas": dict(schemas),
    }
    capabilities = {"streaming": True, "pushNotifications": False, **card.get("capabilities", {})}
    extensions = capabilities.get("extensions", [])
    written = {extension["uri"] for extension in extensions}
    added = [
        {"uri": _EXTENSIONS + key, "params": params}
        for key, params in ours.items()
        if params and _EXTENSIONS + key not in written
    ]
    completed["capabilities"] = capabilities | {"extensions": [*extensions, *added]}
    return checked_copy(completed, "The agent card, with the graph's tools and schemas,")


def required_scopes(card: Card) -> tuple[str, ...]:
    required: list[str] = []
    for extension in card.get("capabilities", {}).get("extensions", []):
        if extension["uri"] == f"{_EXTENSIONS}sam/required-scopes":
            listed = (extension.get("params") or {}).get("scopes")
            if not (isinstance(listed, list) and all(isinstance(each, str) for each in listed)):
                raise SetupError(
                    "The agent card's required-scopes extension needs params such as "
                    '{"scopes": ["billing:read"]}.'
                )
            required += listed
    return tuple(required)


def _only_skill(description: str) -> dict[str, Any]:
    """SAM's MCP gateways make a tool of each skill, and every such tool sends a plain message."""
    return {"name": "ask", "description": description}


def _skill(skill: dict[str, Any]) -> dict[str, Any]:
    name = skill.get("name") or skill["id"]
    defaults = {"id": safe_name(name).lower() or name, "name": name, "description": name}
    return {**defaults, "tags": [], **skill}


def _tool(name: str, description: str) -> dict[str, Any]:
    return {"id": name, "name": name, "description": description, "tags": [], "requiredScopes": []}


def _display_name(name: str) -> str:
    spaced = re.sub(r"[_-]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return " ".join(word[0].upper() + word[1:] for word in spaced.split()) or name

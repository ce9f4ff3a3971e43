"""Reads the agent card, or makes one up, and completes it to a card that SAM shows well.

SAM drops a card of the wrong shape without a word, so every problem is reported here instead.
"""

import json
import logging
import re
import tomllib
import unicodedata
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from textwrap import shorten
from typing import Any

from pydantic.alias_generators import to_camel

from ..errors import SetupError
from .project import Project, checked_copy, read_object

log = logging.getLogger(__name__)

Json = dict[str, Any]

UNNAMED = "agent"  # also the name of the image's folder
MAX_NAME_BYTES = 100
MAX_TOOL_SUFFIX = 59  # models take tool names of 64 characters, and SAM puts "peer_" first
MAX_DESCRIPTION = 1000  # characters
_PLACEHOLDER = "Add your description here"  # from `uv init`
_EXTENSIONS = "https://solace.com/a2a/extensions/"


def read_card(card: Mapping[str, Any] | str | Path) -> Json:
    if isinstance(card, str | Path):
        source, written = str(card), read_object(Path(card))
    elif isinstance(card, Mapping):
        source, written = "The agent card", checked_copy(dict(card), "The agent card")
    else:
        raise SetupError(f"The agent card is of type {type(card).__name__}. Give a dict or a path.")
    if problems := _tidy(written):
        raise SetupError(*(f"{source}: {problem}" for problem in problems))
    return written


def make_up_card(sources: Sequence[Mapping[str, Any]], tools: Collection[str]) -> Json:
    """Takes each field from the first source that has it."""
    known = {key: value for source in reversed(sources) for key, value in source.items() if value}
    name = _safe_name(known.get("name", "")) or UNNAMED
    if known.get("name", name) != name:
        known["displayName"] = known["name"]
    words = _display_name(name).removesuffix(" Agent")
    description = known.setdefault("description", f"The {words} agent.")
    if tools:  # which help other agents to choose this one
        known.setdefault("skills", [_only_skill(f"{description} Its tools: {', '.join(tools)}.")])
    return read_card({**known, "name": name})


def complete_card(
    card: Json, namespace: str, tools: Mapping[str, str], schemas: Mapping[str, Any]
) -> Json:
    """Adds the defaults, the address on the mesh, and SAM's extensions."""
    name = card["name"]
    if not re.fullmatch(r"[\w-]{1,59}", name, re.ASCII):
        log.warning(
            "SAM offers this agent to models as the tool peer_%s, a name that some models refuse. "
            "%s is safe with all of them.",
            name,
            _safe_name(name) or "MyAgent",
        )
    skills = card.get("skills") or [_only_skill(card["description"])]
    completed = {
        "version": "1.0.0",
        "protocolVersion": "0.3.0",
        "preferredTransport": "JSONRPC",
        "defaultInputModes": ["text", "file"],
        "defaultOutputModes": ["text", "file"],
        **card,
        "skills": [_completed_skill(skill) for skill in skills],
    }
    # Replace a mesh address in the file, since it goes stale as soon as the namespace changes.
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


def required_scopes(card: Json) -> tuple[str, ...]:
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


def _only_skill(description: str) -> Json:
    """For a card with no skills, since SAM's MCP gateways offer an agent only by its skills."""
    return {"name": "ask", "description": description}


def _completed_skill(skill: Json) -> Json:
    name = skill.get("name") or skill["id"]
    defaults = {"id": _safe_name(name).lower() or name, "name": name, "description": name}
    return {**defaults, "tags": [], **skill}


def _tool(name: str, description: str) -> Json:
    return {"id": name, "name": name, "description": description, "tags": [], "requiredScopes": []}


# The agent's name and description


def mesh_name(name: str) -> str:
    """The agent's name in topics, tool names and storage keys: `name`, if a topic can hold it.

    Stored conversations are found by the result, so this rule cannot change.
    """
    if re.fullmatch(r"[\w.-]+", name) and len(name.encode()) <= MAX_NAME_BYTES:
        return name
    words = _safe_name(name)
    unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name))
    is_plain = re.fullmatch(r"[\w\s.,:;!?&/()'\u2019\u2013\u2014-]+", unaccented, re.ASCII)
    if is_plain and 0 < len(words) < MAX_TOOL_SUFFIX:
        return words
    # Add a digest, since more than punctuation is lost: "C++ Tutor" must differ from "C# Tutor".
    return f"{words[:50] or 'agent'}_{zlib.crc32(name.encode()):08x}"


def _safe_name(text: str) -> str:
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "_".join(re.findall(r"[\w-]+", plain))[:MAX_TOOL_SUFFIX]


def _display_name(name: str) -> str:
    spaced = re.sub(r"[_-]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return " ".join(word[0].upper() + word[1:] for word in spaced.split()) or name


def describe(project: Project, docstring: str | None) -> str:
    """Words for an agent with no card, from pyproject.toml or its module's `docstring`."""
    of_package, of_module = _package_description(project), _first_paragraph(docstring or "")
    if len(project.graphs) > 1:  # the package's description would make them all sound alike
        return of_module or of_package
    return of_package or of_module


def _first_paragraph(text: str) -> str:
    return shorten(text.strip().split("\n\n")[0], MAX_DESCRIPTION, placeholder="…")


def _package_description(project: Project) -> str:
    try:
        content = tomllib.loads((project.directory / "pyproject.toml").read_text("utf-8-sig"))
    except (OSError, ValueError):  # the agent does not need the file, so a bad file is no error
        return ""
    match content:
        case {"project": {"description": str(text)}} | {
            "tool": {"poetry": {"description": str(text)}}
        } if text != _PLACEHOLDER:
            return _first_paragraph(text)
    return ""


# The shape that SAM demands

# A shape is a type, [the shape of each item], or {field: shape}. "!" marks a field that the user
# must write, and "*" stands for any field.
_SECURITY = [{"*": [str]}]
_SKILL = {
    **dict.fromkeys(["id", "name", "description"], str),
    **{name: [str] for name in ("tags", "examples", "inputModes", "outputModes")},
    "security": _SECURITY,
    "securityRequirements": list,
}
_CARD = {
    **dict.fromkeys(["name!", "description!", "displayName", "url", "version"], str),
    **dict.fromkeys(["protocolVersion", "preferredTransport", "iconUrl", "documentationUrl"], str),
    "defaultInputModes": [str],
    "defaultOutputModes": [str],
    "skills": [_SKILL],
    "capabilities": {
        **dict.fromkeys(["streaming", "pushNotifications", "stateTransitionHistory"], bool),
        "extendedAgentCard": bool,
        "extensions": [{"uri!": str, "description": str, "required": bool, "params": dict}],
    },
    "provider": {"organization!": str, "url!": str},
    "additionalInterfaces": [{"url!": str, "transport!": str}],
    "security": _SECURITY,
    "securityRequirements": list,
    "securitySchemes": {"*": {"type!": str}},
    "signatures": [{"protected!": str, "signature!": str}],
    "supportsAuthenticatedExtendedCard": bool,
}
_SCHEME_FIELDS: dict[str, dict[str, type]] = {
    "apiKey": {"name!": str, "in!": str},
    "http": {"scheme!": str},
    "oauth2": {"flows!": dict},
    "openIdConnect": {"openIdConnectUrl!": str},
    "mutualTLS": {},
}
_WORDS = {
    str: "text in double quotes",
    bool: "true or false, without quotes",
    list: "a list in [brackets]",
    dict: "an object in {braces}",
}


def _tidy(card: Json) -> list[str]:
    """Brings the card into the form that SAM reads, and returns the problems left."""
    list(_conform(card, _CARD, ""))  # only to respell the fields that `_standardize` looks for
    _standardize(card)
    problems = list(_conform(card, _CARD, ""))
    if isinstance(name := card.get("name"), str):
        if name := unicodedata.normalize("NFC", name.strip()):
            card["name"] = mesh_name(name)
            if card["name"] != name:
                card.setdefault("displayName", " ".join(name.split()))
        else:
            problems.append('name is empty. Give one, such as "Order Desk".')
    return problems or [*_check_skills(card), *_check_schemes(card)]


def _conform(value: Any, shape: Any, path: str) -> Iterator[str]:
    """Yields each problem. On the way it drops nulls, and respells snake_case fields."""
    kind: type[Any] = shape if isinstance(shape, type) else type(shape)
    if not isinstance(value, kind):
        yield f"{path} must be {_WORDS[kind]}."
    elif isinstance(shape, list):
        for index, item in enumerate(value):
            yield from _conform(item, shape[0], f"{path}[{index}]")
    elif isinstance(shape, dict):
        yield from _conform_fields(value, shape, f"{path}." if path else "")


def _conform_fields(value: Json, shape: Json, prefix: str) -> Iterator[str]:
    fields = {name.removesuffix("!"): inner for name, inner in shape.items()}
    for written in list(value):
        name = camel if (camel := to_camel(written.strip())) in fields else written
        if value[written] is None:
            del value[written]
        elif name != written:
            value.setdefault(name, value.pop(written))
    for name, item in value.items():
        if inner := fields.get(name, fields.get("*")):
            yield from _conform(item, inner, prefix + name)
    for name, inner in fields.items():
        if f"{name}!" in shape and name not in value:
            yield f"{prefix}{name} is missing. Add it, as {_WORDS[inner]}."


def _check_skills(card: Json) -> Iterator[str]:
    for index, skill in enumerate(card.get("skills", [])):
        if not (skill.get("id") or skill.get("name")):
            yield f"skills[{index}].name is missing. Add it, as {_WORDS[str]}."


def _check_schemes(card: Json) -> Iterator[str]:
    for name, scheme in card.get("securitySchemes", {}).items():
        if scheme["type"] in _SCHEME_FIELDS:
            yield from _conform(scheme, _SCHEME_FIELDS[scheme["type"]], f"securitySchemes.{name}")
        else:
            yield f"securitySchemes.{name}.type must be one of {', '.join(_SCHEME_FIELDS)}."


# A2A 1.0, and the shortcuts that people take


def _standardize(card: Json) -> None:
    """Rewrites the card in the 0.3 form. What has no clear meaning is left for `_conform`."""
    if isinstance(abilities := card.get("capabilities"), list):  # what the agent can do
        del card["capabilities"]
        card.setdefault("skills", abilities)
    elif isinstance(abilities, dict) and "extendedAgentCard" in abilities:
        card.setdefault("supportsAuthenticatedExtendedCard", abilities.pop("extendedAgentCard"))
    for key in ("version", "protocolVersion"):
        if type(card.get(key)) in (int, float):
            card[key] = str(card[key])
    if isinstance(provider := card.get("provider"), str):
        card["provider"] = {"organization": provider, "url": ""}
    elif isinstance(provider, dict) and provider.keys() & {"organization", "name"}:
        card["provider"] = {"organization": provider.get("name"), "url": "", **provider}
    if isinstance(skills := card.get("skills"), list):
        card["skills"] = [_standard_skill(skill) for skill in skills]
    if isinstance(schemes := card.get("securitySchemes"), dict):
        card["securitySchemes"] = {name: _scheme(scheme) for name, scheme in schemes.items()}
    _move_requirements(card)


def _standard_skill(skill: Any) -> Any:
    if isinstance(skill, str):
        return {"name": skill}
    if isinstance(skill, dict):
        _move_requirements(skill)
        if isinstance(examples := skill.get("examples"), list):
            skill["examples"] = [
                item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)
                for item in examples
            ]
    return skill


def _scheme(scheme: Any) -> Any:
    """A2A 1.0 has no "type". It wraps the fields, as in {"httpAuthSecurityScheme": {...}}."""
    if not isinstance(scheme, dict) or "type" in scheme:
        return scheme
    # These take long to import, and few cards need them.
    from a2a.compat.v0_3.conversions import to_compat_security_scheme
    from a2a.types import SecurityScheme
    from google.protobuf.json_format import ParseDict, ParseError

    try:
        parsed = ParseDict(scheme, SecurityScheme(), ignore_unknown_fields=True)
        converted = to_compat_security_scheme(parsed)
    except (ParseError, ValueError):
        return scheme
    return converted.model_dump(mode="json", by_alias=True, exclude_none=True)


def _move_requirements(owner: Json) -> None:
    """A2A 1.0 writes {"oauth": ["read"]} as {"schemes": {"oauth": {"list": ["read"]}}}."""
    if isinstance(written := owner.pop("securityRequirements", owner.get("security")), list):
        owner["security"] = [_requirement(requirement) for requirement in written]


def _requirement(written: Any) -> Any:
    match written:
        case {"schemes": dict(schemes)}:
            return {
                name: scopes.get("list", []) if isinstance(scopes, dict) else scopes
                for name, scopes in schemes.items()
            }
    return written

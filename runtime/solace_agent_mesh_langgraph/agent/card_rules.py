"""What SAM demands of a card. It drops any other without a word."""

import json
import re
import unicodedata
import zlib
from collections.abc import Iterator
from typing import Any

from pydantic.alias_generators import to_camel

# An agent's name on the mesh, which is part of topics, of tool names and of storage keys.


MAX_NAME_BYTES = 100
MAX_TOOL_SUFFIX = 59  # models take tool names of 64 characters, and SAM puts "peer_" first


def mesh_name(name: str) -> str:
    """The name itself if a topic can hold it. Stored conversations depend on the result."""
    if re.fullmatch(r"[\w.-]+", name) and len(name.encode()) <= MAX_NAME_BYTES:
        return name
    words = safe_name(name)
    unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name))
    is_plain = re.fullmatch(r"[\w\s.,:;!?&/()'\u2019\u2013\u2014-]+", unaccented, re.ASCII)
    if is_plain and 0 < len(words) < MAX_TOOL_SUFFIX:
        return words
    # More than punctuation is lost, and "C++ Tutor" must not take the requests of "C# Tutor".
    return f"{words[:50] or 'agent'}_{zlib.crc32(name.encode()):08x}"


def safe_name(text: str) -> str:
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "_".join(re.findall(r"[\w-]+", plain))[:MAX_TOOL_SUFFIX]


# Rewrites an A2A 1.0 card, and the shortcuts that people take, in the 0.3 form that SAM reads.
#
# Whatever has no one clear meaning is left as it is, for `card_rules` to report.


Json = dict[str, Any]


def standardize(card: Json) -> None:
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
        card["skills"] = [_skill(skill) for skill in skills]
    if isinstance(schemes := card.get("securitySchemes"), dict):
        card["securitySchemes"] = {name: _scheme(scheme) for name, scheme in schemes.items()}
    _move_requirements(card)


def _skill(skill: Any) -> Any:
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


# A type, [the shape of each item], or {field: shape}. "!" marks a field that the user must write,
# and "*" stands for any field.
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


def tidy(card: dict[str, Any]) -> list[str]:
    """Brings the card into the form that SAM reads, and returns the problems left."""
    list(_conform(card, _CARD, ""))  # drops nulls, and respells snake_case fields
    standardize(card)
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
    kind: type[Any] = shape if isinstance(shape, type) else type(shape)
    if not isinstance(value, kind):
        yield f"{path} must be {_WORDS[kind]}."
    elif isinstance(shape, list):
        for index, item in enumerate(value):
            yield from _conform(item, shape[0], f"{path}[{index}]")
    elif isinstance(shape, dict):
        yield from _conform_fields(value, shape, f"{path}." if path else "")


def _conform_fields(value: dict[str, Any], shape: dict[str, Any], prefix: str) -> Iterator[str]:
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


def _check_skills(card: dict[str, Any]) -> Iterator[str]:
    for index, skill in enumerate(card.get("skills", [])):
        if not (skill.get("id") or skill.get("name")):
            yield f"skills[{index}].name is missing. Add it, as {_WORDS[str]}."


def _check_schemes(card: dict[str, Any]) -> Iterator[str]:
    for name, scheme in card.get("securitySchemes", {}).items():
        if scheme["type"] in _SCHEME_FIELDS:
            yield from _conform(scheme, _SCHEME_FIELDS[scheme["type"]], f"securitySchemes.{name}")
        else:
            yield f"securitySchemes.{name}.type must be one of {', '.join(_SCHEME_FIELDS)}."

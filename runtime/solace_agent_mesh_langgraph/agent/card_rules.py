"""What SAM demands of a card. It drops any other without a word."""

import unicodedata
from collections.abc import Iterator
from typing import Any

from pydantic.alias_generators import to_camel

from .card_names import mesh_name
from .card_variants import standardize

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

"""Rewrites an A2A 1.0 card, and the shortcuts that people take, in the 0.3 form that SAM reads.

Whatever has no one clear meaning is left as it is, for `card_rules` to report.
"""

import json
from typing import Any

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

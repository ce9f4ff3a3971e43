"""The agent's card, as callers over HTTP need it."""

import copy
import logging

from a2a.compat.v0_3.conversions import to_core_agent_card
from a2a.compat.v0_3.types import AgentCard
from google.protobuf.json_format import MessageToDict

from ..agent.definition import Agent
from ..protocol.jsonrpc import Json
from ..protocol.versions import DIALECTS
from ..settings.http import HttpSettings, discovery_url

log = logging.getLogger(__name__)

# The file's claims about addresses, logins and signatures would not be true of this card.
_REPLACED = (
    "additionalInterfaces security securitySchemes signatures supportedInterfaces "
    "supportsAuthenticatedExtendedCard"
)


def security_of(agent: Agent, settings: HttpSettings) -> Json:
    """The card's fields that say how callers log in, in A2A 0.3, which took them from OpenAPI."""
    scheme: Json = {"type": "http", "scheme": "bearer"}
    if settings.issuer:
        scheme = {"type": "openIdConnect", "openIdConnectUrl": discovery_url(settings.issuer)}
        return {
            "securitySchemes": {"oidc": scheme},
            "security": [{"oidc": [*agent.required_scopes]}],
        }
    if agent.auth and (written := (agent.project.auth or {}).get("openapi")):
        try:
            schemes = written["securitySchemes"]
            security = written.get("security") or [{name: []} for name in schemes]
            declared = {"securitySchemes": schemes, "security": security}
            write_card(agent.card, declared, settings, "", None)
            return declared
        except (ValueError, KeyError, TypeError):
            log.warning("A2A cannot declare auth.openapi, so the card asks for a bearer token.")
    declared = {"securitySchemes": {"bearer": scheme}, "security": [{"bearer": []}]}
    return declared if settings.token or agent.auth else {}


def write_card(
    card: Json, security: Json, settings: HttpSettings, url: str, version: str | None
) -> Json:
    """Unless 1.0 is asked for, gives a card that clients of both versions can read."""
    old = {name: value for name, value in card.items() if name not in _REPLACED.split()}
    old |= {"url": url, "protocolVersion": "0.3.0", "preferredTransport": "JSONRPC"}
    able = {"streaming": True, "pushNotifications": bool(settings.push_hosts)}
    old["capabilities"] = card["capabilities"] | able
    old |= copy.deepcopy(security)
    new = MessageToDict(to_core_agent_card(AgentCard.model_validate(old)))
    new["supportedInterfaces"] = [
        {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": each} for each in DIALECTS
    ]
    # Protobuf leaves out empty lists that the specification requires, and rounds numbers.
    new["skills"] = [{"tags": [], **skill} for skill in new.get("skills", [])]
    new["capabilities"]["extensions"] = old["capabilities"]["extensions"]
    if version == "1.0":
        return new
    for name, scheme in old.get("securitySchemes", {}).items():
        scheme |= new["securitySchemes"][name]
    return new | old

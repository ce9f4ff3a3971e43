"""The agent's card, as callers over HTTP need it."""

from a2a.compat.v0_3.conversions import to_core_agent_card
from a2a.compat.v0_3.types import AgentCard
from google.protobuf.json_format import MessageToDict

from ..protocol.jsonrpc import Json
from ..protocol.versions import DIALECTS
from ..settings.http import HttpSettings

# The file's claims about addresses, logins and signatures would not be true of this card.
_REPLACED = (
    "additionalInterfaces security securitySchemes signatures supportedInterfaces "
    "supportsAuthenticatedExtendedCard"
)


def write_card(card: Json, settings: HttpSettings, url: str, version: str | None) -> Json:
    """Unless 1.0 is asked for, one card that clients of both versions can read."""
    old = {name: value for name, value in card.items() if name not in _REPLACED.split()}
    old |= {"url": url, "protocolVersion": "0.3.0", "preferredTransport": "JSONRPC"}
    able = {"streaming": True, "pushNotifications": bool(settings.push_hosts)}
    old["capabilities"] = card["capabilities"] | able
    if settings.token:
        old["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
        old["security"] = [{"bearer": []}]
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

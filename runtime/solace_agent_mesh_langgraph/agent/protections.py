"""Stops the start of an agent that asks for a protection which it would not get."""

from collections.abc import Iterator

from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from ..errors import SetupError
from ..settings.config import Config
from .definition import Agent


def check_protections(agent: Agent, config: Config, *, durable: bool = True) -> None:
    """An agent that is not `durable` writes nothing to a disk."""
    problems = [*_open_doors(agent, config), *(_plain_storage(agent, config) if durable else ())]
    if problems:
        raise SetupError(*problems)


def _open_doors(agent: Agent, config: Config) -> Iterator[str]:
    http, transports = config.http, config.process.transports
    if agent.required_scopes and "solace" in transports and not config.auth.trust:
        yield (
            f"The card of {agent.name} requires scopes, which nothing proves on the mesh. Set "
            "TRUST_MANAGER_ENABLED=true here and in SAM, or SAM_TRANSPORTS=http, or take the "
            "scopes off the card."
        )
    if agent.required_scopes and "http" in transports and not (http.issuer or agent.auth):
        yield (
            f"The card of {agent.name} requires scopes, which nothing proves over HTTP. Set "
            'SAM_HTTP_OIDC_ISSUER or "auth" in langgraph.json, or take the scopes off the card.'
        )
    if "http" in transports and http.admits_strangers and not agent.required_scopes:
        yield (
            f"{http.issuer} gives a token for any audience to whoever asks, so strangers could "
            "call the agent. Name those who may in SAM_HTTP_OIDC_ALLOW, such as "
            "@example.com,role:billing, or require scopes on the card."
        )


def _plain_storage(agent: Agent, config: Config) -> Iterator[str]:
    """Even beside encrypted checkpoints, requests, replies and memories have the same text."""
    serde = getattr(agent.graph.checkpointer, "serde", None)
    wishes = {
        "LANGGRAPH_AES_KEY": config.storage.aes_key,
        '"encryption" in langgraph.json': "encryption" in agent.project.other_keys,
        "The graph's EncryptedSerializer": isinstance(serde, EncryptedSerializer),
    }
    wish = next((name for name, is_made in wishes.items() if is_made), None)
    if wish and not config.storage.allow_unencrypted:
        place = "Postgres" if config.storage.database_url else "AGENT_STATE_DIR"
        yield (
            f"{wish} asks for encryption, but the agent stores messages, replies and memories "
            f"as plain text. Put {place} and its backups on encrypted disks, and then set "
            "SAM_ALLOW_UNENCRYPTED=true."
        )

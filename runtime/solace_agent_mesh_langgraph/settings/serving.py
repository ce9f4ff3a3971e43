"""Settings of the running service: the process, the engine, the mesh, trust and peers."""

import re
from fnmatch import fnmatchcase
from hashlib import sha256
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AliasChoices, BeforeValidator, Field, field_validator, model_validator

from ..errors import SetupError
from .group import Group, Names, lower, split

MAX_QUEUE_NAME = 200
_QUEUE_NAME = re.compile(r"(?!#)[^/'<>*?&;]+(/[^/'<>*?&;]+)*")
_QUEUE_RULE = "none of ' < > * ? & ; and no empty level, slash at either end or leading #"


def _log_level(value: Any) -> str:
    """A project may set LOG_LEVEL and LOG_FORMAT for its own logger, so no value is an error."""
    level = str(value).upper()
    level = {"TRACE": "DEBUG", "WARN": "WARNING", "FATAL": "CRITICAL"}.get(level, level)
    return level if level in ("DEBUG", "WARNING", "ERROR", "CRITICAL") else "INFO"


def _log_format(value: Any) -> str:
    return "json" if str(value).lower() == "json" else "text"


class ProcessSettings(Group):
    transports: Annotated[frozenset[Literal["solace", "http"]], split, lower] = Field(
        frozenset({"solace"}), min_length=1, validation_alias="SAM_TRANSPORTS"
    )
    startup_wait: float | None = Field(None, ge=0, validation_alias="SAM_STARTUP_WAIT_SECONDS")
    shutdown_grace: float = Field(25, ge=0, validation_alias="SAM_SHUTDOWN_GRACE_SECONDS")
    log_level: Annotated[
        Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"], BeforeValidator(_log_level)
    ] = Field("INFO", validation_alias="LOG_LEVEL")
    log_format: Annotated[Literal["text", "json"], BeforeValidator(_log_format)] = Field(
        "text", validation_alias="LOG_FORMAT"
    )


class EngineSettings(Group):
    max_concurrent: int = Field(256, ge=0, validation_alias="SAM_MAX_CONCURRENT_REQUESTS")
    max_per_user: int = Field(0, ge=0, validation_alias="SAM_MAX_CONCURRENT_PER_USER")
    request_budget_mb: float = Field(0, ge=0, validation_alias="SAM_REQUEST_BUDGET_MB")
    task_timeout: float = Field(3600, ge=0, validation_alias="SAM_TASK_TIMEOUT_SECONDS")
    max_attempts: int = Field(5, ge=1, validation_alias="SAM_MAX_ATTEMPTS")
    max_model_calls: int = Field(500, ge=0, validation_alias="SAM_MAX_MODEL_CALLS")
    max_tokens: int = Field(0, ge=0, validation_alias="SAM_MAX_TOKENS")
    max_request_bytes: int = Field(10_000_000, ge=1024, validation_alias="SAM_MAX_REQUEST_BYTES")
    show_errors: bool = Field(False, validation_alias="SAM_SHOW_ERROR_DETAILS")
    show_tool_data: bool = Field(True, validation_alias="SAM_SHOW_TOOL_DATA")
    stream: str = Field("auto", validation_alias="AGENT_STREAM")
    files: Annotated[Literal["content", "reference"], lower] = Field(
        "content", validation_alias="AGENT_FILES"
    )

    @field_validator("stream")
    @classmethod
    def _is_mode_or_nodes(cls, value: str) -> str:
        if value.lower() in ("auto", "all", "none"):
            return value.lower()
        if not (nodes := [node.strip() for node in value.split(",") if node.strip()]):
            raise ValueError("give auto, all, none, or the names of nodes with commas between")
        return ",".join(nodes)


class QueueNames(NamedTuple):
    """An agent's queues. It takes requests from one of the first two, and the others are locks."""

    temporary: str
    durable: str
    lock: str
    replicas: str


class MeshSettings(Group):
    namespace: str = Field("sam-demo", validation_alias=AliasChoices("SAM_NAMESPACE", "NAMESPACE"))
    discovery_interval: float = Field(3, gt=0, validation_alias="SAM_DISCOVERY_INTERVAL_SECONDS")
    # Unset: a shared queue, or a temporary queue if the broker allows no other kind.
    queue_type: Annotated[Literal["temporary", "shared"] | None, lower] = Field(
        None, validation_alias="SAM_QUEUE_TYPE"
    )
    queue_name: str | None = Field(
        None, max_length=MAX_QUEUE_NAME, validation_alias="SAM_QUEUE_NAME"
    )
    queue_ttl_ms: int = Field(3_600_000, ge=0, validation_alias="SAM_QUEUE_TTL_MS")
    keep_alive_interval: float = Field(15, gt=0, validation_alias="SAM_KEEP_ALIVE_SECONDS")

    def queues_for(self, agent: str) -> QueueNames:
        """Raises `SetupError` if no broker would take the names."""
        name = self.queue_name or f"{self.namespace.strip('/')}/q/a2a/{agent}"
        if not _QUEUE_NAME.fullmatch(name):
            raise SetupError(
                f"SAM_NAMESPACE and the agent's name give the queue name {name!r}, but a queue's "
                f"name has {_QUEUE_RULE}. Name the queue in SAM_QUEUE_NAME."
            )
        return QueueNames(name, *(_shortened(name + end) for end in ("", "/lock", "/replicas")))

    @field_validator("queue_name")
    @classmethod
    def _is_a_queue_name(cls, name: str | None) -> str | None:
        if name and not _QUEUE_NAME.fullmatch(name):
            raise ValueError(f"give a name with {_QUEUE_RULE}")
        return name

    @field_validator("namespace")
    @classmethod
    def _fits_a_topic(cls, namespace: str) -> str:
        level = r"[^\s/*>#!\x00-\x1f][^\s/*>\x00-\x1f]*"
        if not re.fullmatch(rf"/?{level}(/{level})*/*", namespace) or len(namespace) > 100:
            raise ValueError("give SAM's NAMESPACE: up to 100 characters, with no space, * or >")
        return namespace


def _shortened(name: str) -> str:
    """Ends a name that is too long for a durable queue with a digest of the whole."""
    if len(whole := name.encode()) <= MAX_QUEUE_NAME:
        return name
    start = whole[: MAX_QUEUE_NAME - 13].decode(errors="ignore")
    return f"{start}-{sha256(whole).hexdigest()[:12]}"


class AuthSettings(Group):
    """For proving who is calling on the mesh."""

    trust: bool = Field(False, validation_alias="TRUST_MANAGER_ENABLED")
    trusted_gateways: Names = Field((), validation_alias="SAM_TRUSTED_GATEWAYS")

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.trusted_gateways and not self.trust:
            raise ValueError("SAM_TRUSTED_GATEWAYS needs TRUST_MANAGER_ENABLED=true.")
        return self


class PeerSettings(Group):
    """For calling other agents."""

    allow_list: tuple[str, ...] = Field(("*",), validation_alias="SAM_PEER_ALLOW_LIST")
    timeout: float = Field(600, gt=0, validation_alias="SAM_PEER_TIMEOUT_SECONDS")
    max_calls: int = Field(100, ge=0, validation_alias="SAM_MAX_PEER_CALLS")

    def allows(self, agent: str) -> bool:
        return any(fnmatchcase(agent, pattern) for pattern in self.allow_list)

    @field_validator("allow_list", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if set(value) & set("[]\"'"):
            raise ValueError("give names with commas between them, such as Weather,Billing*")
        # Keep an entry with a space both whole and split: it may be one display name, or two names.
        entries = [entry.strip() for entry in value.split(",") if " " in entry.strip()]
        return value.replace(",", " ").split() + entries

"""What a user can choose about the broker, and the limits that are fixed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

MAX_CONNECTIONS = 1_000
MAX_QUEUES = 1_000
MAX_CONSUMERS = 1_000  # on one connection
MAX_PUBLISHER_FLOWS = 10_000  # remembered for clients that may come back
MAX_SUBSCRIPTIONS = 10_000  # on one connection or queue
MAX_TOPIC = 250
MAX_DURABLE_NAME, MAX_TEMPORARY_NAME = 200, 250
MAX_CONTROL_FRAME = 65_536  # also the room for a message's header
MAX_UNSENT = 16_000_000  # past this, a reader is slow and gets no more messages
LOGIN_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True)
class Options:
    tls_cert: str | Path | None = None
    tls_key: str | Path | None = None

    # With none of these any login is accepted; otherwise only the ones given.
    user: str | None = None
    password: str | None = None
    tokens: Sequence[str] = ()
    tls_client_ca: str | Path | None = None

    queues: Mapping[str, Sequence[str]] = field(default_factory=dict)  # name: subscriptions
    exclusive_queues: bool = False  # the provisioned ones
    forbid_queues: Literal["durable", "all"] | None = None
    refuse_publish: Sequence[str] = ()
    refuse_count: int | None = None
    refuse_subscribe: Sequence[str] = ()
    refuse_unmatched: bool = False

    max_message_size: int = 10_000_000
    queue_quota: int = 100_000_000
    total_quota: int = 500_000_000
    max_unacked: int = 10_000
    missed_keepalives: int = 3
    linger: float = 60.0
    respect_ttl: bool = False

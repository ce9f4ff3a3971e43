"""Tasks, thread ownership and checkpoints: in memory or in Postgres."""

from ..settings.service import StorageSettings
from ..tasks import key_segment
from .contract import Store
from .memory.store import MemoryStore


def make_store(settings: StorageSettings, agent_name: str, namespace: str) -> Store:
    """The store for one agent of one namespace, not yet opened."""
    agent = f"{key_segment(namespace.strip('/'))}/{key_segment(agent_name)}"
    if settings.database_url is None:
        return MemoryStore(settings, agent)

    from .postgres.store import PostgresStore

    return PostgresStore(settings.database_url.get_secret_value(), settings, agent)

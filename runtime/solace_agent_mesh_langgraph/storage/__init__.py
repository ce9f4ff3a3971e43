"""Tasks, thread ownership and checkpoints: in memory or in Postgres."""

from ..settings.service import StorageSettings
from ..tasks import agent_key
from .contract import TaskStorage
from .memory.tasks import MemoryStorage


def make_storage(settings: StorageSettings, agent_name: str, namespace: str) -> TaskStorage:
    """The store for one agent of one namespace, not yet opened."""
    agent = agent_key(namespace, agent_name)
    if settings.database_url is None:
        return MemoryStorage(settings, agent)

    from .postgres.tasks import PostgresStorage

    return PostgresStorage(settings.database_url.get_secret_value(), settings, agent)

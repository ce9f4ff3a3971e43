"""Tasks, thread ownership and checkpoints: in memory or in Postgres."""

from collections.abc import Sequence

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


def make_storages(
    settings: StorageSettings, agent_names: Sequence[str], namespace: str
) -> list[TaskStorage]:
    """They share one pool, or one memory limit. Open the first one first, and close it last."""
    if settings.database_url is None:
        limit = settings.memory_limit_mb / len(agent_names)
        share = settings.model_copy(update={"memory_limit_mb": limit})
        return [make_storage(share, name, namespace) for name in agent_names]

    from .postgres.tasks import PostgresStorage

    first = make_storage(settings, agent_names[0], namespace)
    assert isinstance(first, PostgresStorage)
    others = (first.beside(agent_key(namespace, name), settings) for name in agent_names[1:])
    return [first, *others]

"""Tasks, thread ownership and checkpoints: in an embedded SQLite database, or in Postgres."""

from collections.abc import Sequence
from pathlib import Path

from ..settings.storage import StorageSettings
from ..tasks import agent_key
from .administration import Administration
from .contract import TaskStorage
from .sqlite.administration import SqliteAdministration
from .sqlite.files import file_of
from .sqlite.storage import SqliteStorage


def make_storages(
    settings: StorageSettings, agent_names: Sequence[str], namespace: str, folder: Path | None
) -> list[TaskStorage]:
    """One for each agent. They may share a pool, so open the first one first and close it last.

    `folder` holds the embedded databases. With none, they last only until they are closed.
    """
    agents = [agent_key(namespace, name) for name in agent_names]
    paths = [file_of(agent, folder) if folder else None for agent in agents]
    if settings.database_url is None:
        return [SqliteStorage(path, settings, a) for a, path in zip(agents, paths, strict=True)]

    from .postgres.storage import PostgresStorage

    url, storages = settings.database_url.get_secret_value(), list[PostgresStorage]()
    for agent, path in zip(agents, paths, strict=True):
        pool = storages[0].database if storages else None
        storages.append(PostgresStorage(url, settings, agent, pool, embedded=path))
    return list(storages)


def make_storage(
    settings: StorageSettings, agent_name: str, namespace: str, folder: Path | None = None
) -> TaskStorage:
    return make_storages(settings, [agent_name], namespace, folder)[0]


def make_administration(settings: StorageSettings, namespace: str, folder: Path) -> Administration:
    if settings.database_url is None:
        return SqliteAdministration(folder, settings, namespace)

    from .postgres.administration import PostgresAdministration

    return PostgresAdministration(settings.database_url.get_secret_value(), settings, namespace)

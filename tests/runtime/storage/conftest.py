import asyncio

import pytest

from solace_agent_mesh_langgraph.settings.storage import StorageSettings
from solace_agent_mesh_langgraph.storage import make_storage
from tests.runtime.storage.tools import query


@pytest.fixture
def url(postgres_server):
    url = postgres_server.new_database()
    yield url
    postgres_server.start()  # a test may have left it stopped
    query(postgres_server.url(), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture
async def open_store(tmp_path):
    """Opens a storage, the embedded one if there is no URL, and closes it after the test."""
    stores = []

    async def open_store(url=None, agent="Agent", namespace="acme", prepare=None, **settings):
        settings = StorageSettings(database_url=url, **settings)
        store = make_storage(settings, agent, namespace, tmp_path / "state")
        stores.append(store)
        if prepare:
            prepare(store)
        await store.open()
        return store

    yield open_store
    await asyncio.gather(*(store.close() for store in stores))


@pytest.fixture(params=["sqlite", "postgres"])
def either_url(request):
    return request.getfixturevalue("url") if request.param == "postgres" else None


@pytest.fixture
async def store(either_url, open_store):
    return await open_store(either_url)

import pytest

from solace_agent_mesh_langgraph.settings.storage import StorageSettings
from solace_agent_mesh_langgraph.storage import make_storage


@pytest.fixture(params=["sqlite", "postgres"])
async def storage(request):
    url = None
    if request.param == "postgres":
        url = request.getfixturevalue("postgres_server").new_database()
    storage = make_storage(StorageSettings(database_url=url), "A", "ns")
    await storage.open()
    yield storage
    await storage.close()

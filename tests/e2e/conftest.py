import pytest

from tests.support.fixtures import Site


@pytest.fixture(scope="session")
def shared_site(broker_url, tmp_path_factory):
    """The test agent with a file store, for tests that leave its process alone."""
    with Site(broker_url) as site:
        site.store = tmp_path_factory.mktemp("artifacts")
        site.agent = site.start(
            SAM_ARTIFACT_DIR=site.store,
            SAM_KEEP_ALIVE_SECONDS=0.3,
            SAM_DISCOVERY_INTERVAL_SECONDS=0.2,
            SAM_MAX_REQUEST_BYTES=1_000_000,
        )
        yield site


@pytest.fixture
async def sam(shared_site):
    async with shared_site.caller() as caller:
        yield caller

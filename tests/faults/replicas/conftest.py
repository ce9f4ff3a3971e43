import pytest

from tests.faults.replicas.cluster import Cluster


@pytest.fixture
def cluster(site, postgres_server, tmp_path):
    with Cluster(site, postgres_server.new_database(), tmp_path) as cluster:
        yield cluster

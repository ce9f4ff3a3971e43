import pytest

from tests.runtime.devbroker.lab import Lab
from tests.support.certificates import Certificates


@pytest.fixture
def lab(caplog):
    with Lab() as lab:
        lab.start()
        yield lab
    # asyncio logs what a protocol raises and closes the socket, which would pass for a clean drop.
    assert not [record for record in caplog.get_records("call") if record.name == "asyncio"]


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def stranger(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("stranger"))

import pytest

from tests.telemetry.watching import Collector


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector

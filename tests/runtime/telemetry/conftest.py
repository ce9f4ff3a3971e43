import pytest

from tests.runtime.telemetry.watching import Collector


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector

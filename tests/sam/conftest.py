"""One broker and one real SAM for the whole run."""

import pytest

from tests.sam.kit import Sam, Workflow
from tests.support.broker import BrokerProcess

WORKFLOWS = [
    Workflow("ClerkFlow", "Clerk", {"text": "string"}),
    Workflow("QuoteFlow", "Quoter", {"item": "string", "quantity": "number"}),
]


@pytest.fixture(scope="session")
def sam(tmp_path_factory):
    with (
        BrokerProcess() as broker,
        Sam(tmp_path_factory.mktemp("sam"), broker.url, WORKFLOWS) as sam,
    ):
        sam.wait_for_agents()
        yield sam


@pytest.fixture
def gateway(sam):
    return sam.gateway


def pytest_itemcollected(item):
    # SAM's start has a limit of its own: it takes minutes on a busy machine with no bytecode yet.
    item.add_marker(pytest.mark.timeout(func_only=True, timeout=120))

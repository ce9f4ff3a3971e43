"""One broker, one real SAM and one process of each agent in agents/, for the whole run."""

from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.release.sam.kit import Sam, Workflow
from tests.support.agent import AgentProcess
from tests.support.broker import BrokerProcess
from tests.support.http import HttpAgent

AGENTS = Path(__file__).parent / "agents"
WORKFLOWS = [
    Workflow("ClerkFlow", "Clerk", {"text": "string"}),
    Workflow("QuoteFlow", "Quoter", {"item": "string", "quantity": "number"}),
]


@pytest.fixture(scope="session")
def proxied():
    """Clerk once more, over HTTP, for SAM's A2A proxy."""
    with HttpAgent("agent.py:graph", directory=AGENTS / "clerk") as agent:
        yield agent


@pytest.fixture(scope="session")
def sam(tmp_path_factory, proxied):
    with (
        BrokerProcess() as broker,
        Sam(tmp_path_factory.mktemp("sam"), broker.url, WORKFLOWS, proxied.url) as sam,
    ):
        yield sam


@pytest.fixture(scope="session")
def agents(sam):
    """They start while SAM does."""
    with ExitStack() as stack:
        running = {
            name: stack.enter_context(AgentProcess(AGENTS / name.lower(), sam.agent_settings))
            for name in ("Clerk", "Quoter")
        }
        sam.wait_for_agents(*running, "Proxied")
        yield running


@pytest.fixture
def gateway(sam, agents):
    yield sam.gateway
    # Shown if the test failed.
    print(*(agent.log[-3000:] for agent in agents.values()), f"SAM's log is {sam.log}", sep="\n")


@pytest.fixture
def clerk(agents):
    return agents["Clerk"]


def pytest_itemcollected(item):
    # SAM's start has a limit of its own: it takes minutes on a busy machine with no bytecode yet.
    item.add_marker(pytest.mark.timeout(func_only=True, timeout=120))

import pytest
from langchain.agents import create_agent

from tests.runtime.graph.models.providers import Provider
from tests.support.deployment import Deployment, Listener


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


class Chat:
    """A stock agent with one tool, which notes its calls in `sent` and gives `result`."""

    def __init__(self, provider):
        self.provider, self.sent, self.result, self.streams = provider, [], "sent", True

    async def start(self, api="chat", *, middleware=(), model=None, **settings):
        def send(text: str = "") -> str:
            """Sends a mail."""
            self.sent.append(text)
            return self.result

        agent = create_agent(model or self.provider.client(api), [send], middleware=middleware)
        self.deployment = await Deployment.of(agent, **{"show_errors": False} | settings)

    async def ask(self, text, **fields):
        listener = Listener()
        listener.streams = self.streams
        outcome = await self.deployment.ask(text, listener, **fields)
        self.heard = listener.heard
        return outcome


@pytest.fixture
def chat(provider):
    return Chat(provider)

import sys

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from solace_agent_mesh_langgraph.agent.loading import load_agent
from solace_agent_mesh_langgraph.settings.agent import AgentSettings
from tests.support import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(monkeypatch):
    """Loads an example as the runtime does, and gives its graph one conversation to remember."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    async def load(name):
        agent = await load_agent(AgentSettings(directory=EXAMPLES / name), "acme")
        assert agent.graph.checkpointer is None, "langgraph dev refuses a graph that has one"
        graph = agent.graph.copy({"checkpointer": InMemorySaver()})
        return graph.with_config(configurable={"thread_id": "chat"})

    yield load
    for name, module in list(sys.modules.items()):
        if str(EXAMPLES) in str(getattr(module, "__spec__", "")):
            del sys.modules[name]

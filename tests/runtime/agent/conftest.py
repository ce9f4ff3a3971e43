import sys
from textwrap import dedent

import pytest

from solace_agent_mesh_langgraph.agent.loading import load_agents
from solace_agent_mesh_langgraph.settings.agent import AgentSettings


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes files into a folder named my_helper, and loads the agent there."""
    directory = tmp_path / "my_helper"
    directory.mkdir()
    monkeypatch.setattr(sys, "path", list(sys.path))

    async def load(files, **settings):
        for name, content in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            data = content if isinstance(content, bytes) else dedent(content).encode()
            (directory / name).write_bytes(data)
        return (await load_agents(AgentSettings(directory=directory, **settings), "acme/"))[0]

    yield load
    for name, module in list(sys.modules.items()):
        if str(directory) in str(getattr(module, "__spec__", "")):
            del sys.modules[name]

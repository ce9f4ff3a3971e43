"""The examples of the pages on writing an agent."""

import json
import shutil

from tests.manual.pages import blocks, shell
from tests.support import ROOT


def test_the_first_example_of_what_a_graph_can_do(tmp_path):
    (tmp_path / "agent.py").write_text(*blocks("docs/graphs.md", "python"))
    chat = shell(r"printf 'A room\nLyon\n' | sam-langgraph dev", tmp_path)
    assert "Which city?" in chat and "Booked a room in Lyon." in chat


def test_the_first_example_of_calling_a_peer(tmp_path):
    (tmp_path / "front.py").write_text(*blocks("docs/calling-agents.md", "python"))
    shutil.copy(ROOT / "examples/calculator/agent.py", tmp_path / "calculator.py")
    graphs = {"Front": "./front.py:graph", "Calculator": "./calculator.py:graph"}
    (tmp_path / "langgraph.json").write_text(json.dumps({"graphs": graphs}))
    assert shell("echo '6 * 7' | sam-langgraph dev", tmp_path, AGENT_GRAPH="*").strip() == "42"

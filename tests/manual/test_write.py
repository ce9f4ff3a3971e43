"""The examples of the pages on writing an agent."""

import json
import runpy
import shutil

import pytest

from solace_agent_mesh_langgraph.testing import AgentClient, File, ScriptedModel
from tests.manual.pages import blocks, shell
from tests.support import ROOT


def test_the_first_example_of_what_a_graph_can_do(tmp_path):
    (tmp_path / "agent.py").write_text(*blocks("docs/graphs.md", "python"))
    chat = shell(r"printf 'A room\nLyon\n' | sam-langgraph dev", tmp_path)
    assert "Which city?" in chat and "Booked a room in Lyon." in chat


def test_the_first_example_of_calling_a_peer(tmp_path):
    (tmp_path / "front.py").write_text(blocks("docs/calling-agents.md", "python")[0])
    shutil.copy(ROOT / "examples/calculator/agent.py", tmp_path / "calculator.py")
    graphs = {"Front": "./front.py:graph", "Calculator": "./calculator.py:graph"}
    (tmp_path / "langgraph.json").write_text(json.dumps({"graphs": graphs}))
    assert shell("echo '6 * 7' | sam-langgraph dev", tmp_path, AGENT_GRAPH="*").strip() == "42"


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Gives the graph of a page's example. Any model that it names is `example.model`."""

    def graph(page, index=0):
        file = tmp_path / "agent.py"  # the runtime reads a node's source
        file.write_text(blocks(f"docs/{page}.md", "python")[index])
        return runpy.run_path(str(file))["graph"]

    graph.model = ScriptedModel(lambda messages: "Hello there.")
    monkeypatch.setattr("langchain.agents.factory.init_chat_model", lambda *_, **__: graph.model)
    return graph


def test_asking_a_peer_from_a_node(example):
    with AgentClient(example("calling-agents", 1), peers={"Weather": lambda text: "Dry."}) as agent:
        assert agent.chat().send("Plan my day").text == "Dry."


def test_an_approval(example):
    with AgentClient(example("approvals")) as agent:
        chat = agent.chat()
        assert chat.send("Refund it").questions == ["Refund order 7?"]
        assert chat.send("yes, but only half").state == "input-required"
        assert chat.send("ok, go ahead").text == "Refunded."
        chat.send("Refund it")
        assert chat.send("no, keep it").text == "Nothing was refunded."


def test_an_approval_with_a_schema_needs_no_source():
    [code], names = blocks("docs/approvals.md", "python"), {}
    exec(code.replace('7?"', '7?", response_schema=bool'), names)
    with AgentClient(names["graph"]) as agent:
        chat = agent.chat()
        chat.send("Refund it")
        assert chat.send("hmm").state == "input-required"


def test_streaming(example):
    with AgentClient(example("streaming")) as agent:
        assert agent.chat().send("Hi").streamed == "Hello there."


def test_reading_and_sending_a_file(example):
    with AgentClient(example("files")) as agent:
        [file] = agent.chat().send("Shout", files=[File("a.txt", "text/plain", b"hi")]).files
        assert (file.name, file.content) == ("loud-a.txt", b"HI")


def test_notes_outlast_a_chat_and_stay_with_their_user(example):
    with AgentClient(example("memory")) as agent:
        agent.chat("ada").send("tea")
        agent.restart()
        assert agent.chat("ada").send("milk").text == "milk, tea"
        assert agent.chat("bob").send("coffee").text == "coffee"


def test_a_graph_for_each_run(example):
    settings = {"AGENT_CONTEXT": '{"tone": "formal"}', "AGENT_CONTEXT_REQUEST_KEYS": "tone"}
    with AgentClient(example("memory", 1), settings=settings) as agent:
        agent.chat().send("Hi")
        agent.chat().send("Hi", metadata={"context": {"tone": "warm"}})
    prompts = [prompt[0].text for prompt in example.model.prompts]
    assert prompts == ["Answer in a formal tone.", "Answer in a warm tone."]


def test_a_generator_as_an_agent(example):
    with AgentClient(example("reference/agent")) as agent:
        assert agent.chat().send("one two").streamed.split() == ["one", "two"]

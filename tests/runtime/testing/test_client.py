"""What a user's own test can do with `AgentClient`."""

import asyncio
import os
import sys
import threading

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langgraph.config import get_store, get_stream_writer
from langgraph.types import interrupt
from pydantic import BaseModel

from solace_agent_mesh_langgraph import agent_tools, ask_agent, current_task, send_file
from solace_agent_mesh_langgraph.testing import (
    AgentClient,
    PeerError,
    Reply,
    ScriptedModel,
    Step,
    tool_call,
)
from tests.support.deployment import chain, say

AGENT = """
from langgraph.graph import START, MessagesState, StateGraph

def greet(state, config):
    return {"messages": [("ai", f"%s {config['configurable']['tone']}")]}

other = StateGraph(MessagesState).add_node(greet).add_edge(START, "greet").compile()
"""


def add(a: int, b: int) -> int:
    """Adds."""
    get_stream_writer()("Adding")
    return a + b


def test_a_test_sees_the_stream_the_status_and_the_steps():
    model = ScriptedModel(tool_call("add", a=1, b=2), lambda said: f"It is {said[-1].text}.")
    with AgentClient(create_agent(model, [add])) as agent:
        reply = agent.chat().send("1 + 2?")
    assert (reply.state, reply.text, reply.streamed) == ("completed", "It is 3.", "It is 3.")
    assert reply.statuses == ["Adding"] and len(model.prompts) == 2
    assert reply.steps == [
        Step("model", "ScriptedModel", "1 + 2?", ""),
        Step("tool", "add", {"a": 1, "b": 2}, "3"),
        Step("model", "ScriptedModel", "3", "It is 3."),
    ]


def test_a_scripted_model_gives_structured_output_and_says_when_it_has_no_reply_left():
    class City(BaseModel):
        name: str

    model = ScriptedModel(tool_call("City", name="Oslo"), AIMessage("Cut"), OSError("down"))
    assert model.with_structured_output(City).invoke("Where?") == City(name="Oslo")
    assert model.invoke("And?").text == "Cut"
    with pytest.raises(OSError, match="down"):
        model.invoke("Again")
    with pytest.raises(AssertionError, match="no reply for call 4"):
        model.invoke("More")


def test_files_and_data_go_in_and_files_come_out(tmp_path):
    def shout(state):
        task = current_task()
        send_file("loud.txt", task.files[0].content.upper())
        return say(f"{task.files[0].mime_type} {task.data} {task.metadata}")

    (tmp_path / "a.csv").write_text("a,b")
    with AgentClient(chain(shout)) as agent:
        reply = agent.chat().send(data={"n": 1}, files=[tmp_path / "a.csv"], metadata={"k": 2})
    assert (reply.text, reply.files[0].content) == ("text/csv [{'n': 1}] {'k': 2}", b"A,B")


def test_the_graphs_own_exception_is_raised_unless_the_test_wants_the_failure():
    graph = chain(("divide", lambda _: 1 / 0))
    with AgentClient(graph) as agent, pytest.raises(ZeroDivisionError):
        agent.chat().send("go")
    with AgentClient(graph, raise_errors=False) as agent:
        assert agent.chat().send("go").state == "failed"


def remember(state):
    user, store = current_task().user_id, get_store()
    if interrupt("Remember?"):
        store.put((user,), "note", {"text": state["messages"][-1].text})
    return say(str([item.value["text"] for item in store.search((user,))]))


def test_a_restart_keeps_questions_and_memories_and_can_change_the_graph():
    with AgentClient(chain(remember)) as agent:
        chat = agent.chat(user="ada")
        assert chat.send("tea").questions == ["Remember?"]
        agent.restart()
        assert chat.send("yes").text == "['tea']"
        chat.send("cake")
        agent.restart(graph=chain(("renamed", remember)))
        assert "needs the node `remember`" in chat.send("yes").text
        for user, notes in (("ada", "['tea']"), ("bob", "[]")):
            (chat := agent.chat(user)).send("more")
            assert chat.send("no").text == notes


def test_a_running_task_can_be_canceled_or_goes_on_after_a_restart():
    started, runs = threading.Semaphore(0), []

    async def work(state):
        runs.append(state["messages"][-1].text)
        started.release()
        return say("done") if len(runs) == 3 else await asyncio.Future()

    with AgentClient(chain(work)) as agent:
        chat = agent.chat()
        assert chat.start("first").state == "working" and started.acquire(timeout=30)
        assert chat.cancel().state == "canceled"
        assert chat.start("second") and started.acquire(timeout=30)
        agent.restart()
        assert (chat.wait().text, runs) == ("done", ["first", "second", "second"])


def test_a_question_can_be_canceled():
    with AgentClient(chain(remember)) as agent:
        (chat := agent.chat()).send("tea")
        assert chat.cancel().state == "canceled"
        assert chat.send("yes").state == "input-required"


def away(text):
    raise PeerError("Away did not answer.")


async def later(text):
    return {"echo": text}


def test_peers_are_functions():
    async def call(state):
        reply = await ask_agent(state["messages"][-1].text, "hello", ask_user=True)
        return say(f"{reply.text}{reply.data}")

    def asks(text):
        return Reply("Asks", "input-required", "Sure?") if text == "hello" else f"got {text}"

    peers = {"Upper": str.upper, "https://x.example": later, "Away": away, "Asks": asks}
    with AgentClient(chain(call), peers=peers) as agent:
        said = [agent.chat().send(name).text for name in ("Upper", "https://x.example", "Away")]
        assert said == ["HELLO[]", "[{'echo': 'hello'}]", "The agent failed. Away did not answer."]
        chat = agent.chat()
        assert [chat.send(text).text for text in ("Asks", "y")] == ["Asks asks: Sure?", "got y[]"]
        with pytest.raises(LookupError, match="stand-in"):
            agent.chat().send("Unknown")


def test_a_model_finds_the_peers_that_the_test_names():
    ask = tool_call("ask_agent", agent="Upper", task="hi")
    model = ScriptedModel(tool_call("list_agents"), ask, lambda said: said[-1].text)
    with AgentClient(create_agent(model, agent_tools()), peers={"Upper": str.upper}) as agent:
        assert agent.chat().send("go").text == "HI"


async def test_folders_keep_their_own_settings_and_leave_the_environment_alone(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("SAM_DATABASE_URL", "postgresql://production.invalid/db")
    monkeypatch.setattr("sys.path", [*sys.path])
    before = dict(os.environ)
    for word in ("Hello", "Bye"):
        (folder := tmp_path / word).mkdir()
        (folder / "agent.py").write_text(AGENT % word)
        (folder / ".env").write_text(
            'AGENT_GRAPH=agent.py:other\nAGENT_CONTEXT={"tone": "warm"}\nSAM_TRANSPORTS=nonsense\n'
        )
        async with AgentClient(folder) as agent:
            assert (await agent.chat().asend("hi")).text == f"{word} warm"
        assert {path.name for path in folder.iterdir()} <= {"agent.py", ".env", "__pycache__"}
    assert dict(os.environ) == before
    assert "loop" not in [thread.name for thread in threading.enumerate()]

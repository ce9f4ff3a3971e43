"""An artifact that a checkpoint cannot hold does not fail the turn."""

import threading
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send, interrupt

from tests.runtime.graph.scripted import Scripted, call
from tests.support.deployment import Deployment, OwnSaver, chain, say

LOCK = threading.Lock()
LOOP = []
LOOP.append(LOOP)


def analyst(artifact, seen, **options):
    @tool(response_format="content_and_artifact")
    def query():
        """Runs a query."""
        return "3 rows", artifact

    def script(prompt):
        if prompt[-1].type != "tool":
            return call("query")
        seen[:] = [each.artifact for each in prompt if each.type == "tool"]
        return "There are 3 rows."

    return create_agent(Scripted(script=script), [query], **options)


@pytest.mark.parametrize(
    ("artifact", "kept"),
    [
        (LOCK, None),
        ({"rows": 3, "frame": LOCK}, {"rows": 3, "frame": None}),
        (LOOP, None),
        ([1, 2], [1, 2]),
    ],
)
@pytest.mark.parametrize("is_own", [False, True])
async def test_the_turn_keeps_it_and_later_turns_get_what_could_be_stored(
    store, artifact, kept, is_own
):
    seen = []
    graph = analyst(artifact, seen, checkpointer=OwnSaver() if is_own else None)
    deployment = await Deployment.of(graph, store)
    for _ in range(2):
        assert (await deployment.ask("count")).content.text == "There are 3 rows."
    assert seen[0] == kept and seen[1] is artifact


async def test_it_may_be_on_its_way_to_a_paused_node(store):
    def fetch(state):
        return {"messages": [ToolMessage("3 rows", tool_call_id="1", artifact=LOCK)]}

    def confirm(state):
        return say(f"{state['messages'][-1].text}: {interrupt('Keep them?')}")

    graph = StateGraph(MessagesState).add_node(fetch).add_node(confirm).add_edge(START, "fetch")
    graph.add_conditional_edges("fetch", lambda state: Send("confirm", state))
    deployment = await Deployment.of(graph, store)
    assert (await deployment.ask("count")).state == "input-required"
    assert (await deployment.ask("yes")).content.text == "3 rows: yes"


async def test_any_other_value_is_not_dropped_in_silence(store):
    class State(TypedDict):
        messages: list
        lock: object

    def keep(state):
        return {"lock": {"held": [1, threading.RLock()]}}

    outcome = await (await Deployment.of(chain(keep, state=State), store)).ask("go")
    assert (
        outcome.state == "failed"
        and "key `lock` holds a value of type `RLock`" in outcome.content.text
    )

"""Two steps, of which the message's first word chooses the second. Each is noted in a journal."""

import asyncio
import json
import os
import time
from pathlib import Path

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

FOLDER, REPLICA = Path(os.environ["FOLDER"]), os.environ["REPLICA"]


def note(step, state):
    text = next(each.text for each in reversed(state["messages"]) if each.type == "human")
    with (FOLDER / "journal").open("a") as journal:
        journal.write(json.dumps([step, text, REPLICA, time.time()]) + "\n")


def say(text):
    return {"messages": [("ai", text)]}


async def first(state):
    note("first", state)
    return say("first done")


async def second(state):
    note("second", state)
    return say(f"done by {REPLICA}")


async def hold(state):
    """Until the test opens this replica's gate."""
    note("hold", state)
    while not (FOLDER / f"gate-{REPLICA}").exists():
        await asyncio.sleep(0.02)
    return say(f"done by {REPLICA}")


async def history(state):
    return say(json.dumps([message.text for message in state["messages"][:-2]]))


async def crash(state):
    note("crash", state)
    await asyncio.sleep(0.8)
    os._exit(3)


async def slow(state):
    """Outlasts a crash that starts beside it."""
    note("slow", state)
    await asyncio.sleep(1.6)
    return say("done")


async def one_node(state):
    return say(f"{interrupt('First?')} then {interrupt('Second?')}")


async def two_nodes(state):
    return say(interrupt("First?"))


async def later_node(state):
    return say(f"{state['messages'][-1].text} then {interrupt('Second?')}")


def subgraph(*nodes):
    builder = StateGraph(MessagesState).add_sequence(nodes)
    return builder.add_edge(START, nodes[0].__name__).compile()


async def route(state):
    word = state["messages"][-2].text.partition(" ")[0]
    if word == "ponder":
        await hold(state)
    return word if word in builder.nodes else "second"


builder = StateGraph(MessagesState)
for node in (first, second, hold, history, crash, slow, one_node, two_nodes, later_node):
    builder.add_node(node)
builder.add_node("inner_node", subgraph(one_node))
builder.add_node("inner_nodes", subgraph(two_nodes, later_node))
builder.add_node("late_question", subgraph(hold, two_nodes))
builder.add_edge(START, "first").add_conditional_edges("first", route)
graph = builder.add_edge("two_nodes", "later_node").compile()

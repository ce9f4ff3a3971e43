"""Makes the file that the message names, and blocks for as long as it exists."""

import time
from pathlib import Path

from langgraph.graph import START, MessagesState, StateGraph


def in_thread(state):
    flag = Path(state["messages"][-1].text.partition(" ")[2])
    flag.touch()
    while flag.exists():
        time.sleep(0.01)
    return {"messages": [("ai", "free")]}


async def on_loop(state):
    return in_thread(state)


builder = StateGraph(MessagesState).add_node(in_thread).add_node(on_loop)
builder.add_conditional_edges(START, lambda state: state["messages"][-1].text.split()[0])
graph = builder.compile()

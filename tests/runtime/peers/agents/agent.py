"""Calls other agents. A message is the name of a node, and that node's arguments as JSON."""

import asyncio
import json
import os
from pathlib import Path

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from solace_agent_mesh_langgraph import agent_tools, ask_agent, current_task, handoff

builder = StateGraph(MessagesState)


def command(node):
    builder.add_node(node.__name__, node)
    return node


def arguments(state):
    """An attached text file follows them in the message."""
    return json.JSONDecoder().raw_decode(state["messages"][-1].text.partition(" ")[2])[0]


def report(*replies):
    plain = [reply.as_dict() for reply in replies]
    text = json.dumps(plain if len(plain) > 1 else plain[0], default=bytes.decode)
    return {"messages": [AIMessage(text)]}


@command
async def call(state):
    return report(await ask_agent(**arguments(state), files=current_task().files))


@command
def sync(state):
    return report(asyncio.run(ask_agent(**arguments(state))))


@command
async def together(state):
    return report(*await asyncio.gather(*(ask_agent(**each) for each in arguments(state))))


@command
async def crash_once(state):
    reply, crashed = await ask_agent(**arguments(state)), Path(os.environ["CRASH_FILE"])
    if not crashed.exists():
        crashed.touch()
        os._exit(3)
    return report(reply)


@command
async def countdown(state):
    left = arguments(state)
    below = (await ask_agent("Caller", f"countdown {left - 1}")).text if left else "liftoff"
    return {"messages": [AIMessage(f"{left} {below}")]}


@command
def sync_countdown(state):
    return asyncio.run(countdown(state))


@command
async def shout(state):
    loud = current_task().files[0].content.decode().upper()
    file = {"type": "text-plain", "text": loud, "mime_type": "text/plain"}
    return {"messages": [AIMessage([file | {"extras": {"filename": "loud.txt"}}])]}


@command
async def draft(state):
    file = {"type": "text-plain", "text": "Dear Bob", "extras": {"filename": "draft.txt"}}
    return {"messages": [AIMessage([file])]}


@command
async def approve(state):
    return {"messages": [AIMessage(f"sent: {interrupt('Send the attached?')}")]}


@command
async def mix_up(state):
    """Answers a question that a later request has closed, and then the open one."""
    first = await ask_agent(arguments(state), "confirm")
    second = await ask_agent(arguments(state), "ask")
    late = await ask_agent(arguments(state), "yes", answering=first)
    return report(second, late, await ask_agent(arguments(state), "Lyon", answering=second))


@command
async def tools(state):
    calls = [
        {"name": n, "args": a, "id": f"call-{n}-{i}"} for i, (n, a) in enumerate(arguments(state))
    ]
    return {"messages": [AIMessage("", tool_calls=calls)]}


def insists(state):
    return state["messages"][-3].text.endswith("and insist")


@command
async def insist(state):
    call = {"name": "peer_Tester", "args": {"task": "yes"}, "id": "insisting"}
    return {"messages": [AIMessage("", tool_calls=[call])]}


@command
async def results(state):
    told = [[m.status, m.text] for m in state["messages"] if isinstance(m, ToolMessage)]
    return {"messages": [AIMessage(json.dumps(told))]}


builder.add_node("use_tools", ToolNode(agent_tools("Tester", "EchoAgent") + agent_tools()))
builder.add_node("use_own_tools", ToolNode(agent_tools("Tester", ask_user=False)))
builder.add_node("own_tools", tools).add_edge("own_tools", "use_own_tools")
builder.add_conditional_edges("use_own_tools", lambda s: "insist" if insists(s) else "results")
builder.add_edge("insist", "use_own_tools")
builder.add_node("handoff", handoff("Tester"))
builder.add_edge("draft", "approve")
builder.add_edge("tools", "use_tools").add_edge("use_tools", "results")


def route(state):
    word = state["messages"][-1].text.split()[0]
    return word if word in builder.nodes else "handoff"


graph = builder.add_conditional_edges(START, route).compile()

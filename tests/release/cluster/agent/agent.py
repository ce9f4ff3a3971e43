"""Reports each step to the ledger before taking it, and answers with its conversation's length."""

import asyncio
import json
import os
import signal
import socket
import uuid

from langgraph.graph import START, MessagesState, StateGraph

POD, PROCESS = socket.gethostname(), uuid.uuid4().hex
STEP_SECONDS = 0.5


async def work(step, state):
    reader, writer = await asyncio.open_connection(*os.environ["LEDGER"].split(":"))
    writer.write(json.dumps([state["messages"][-1].text, step, POD, PROCESS]).encode() + b"\n")
    order = await reader.read()
    writer.close()
    if order == b"crash":
        os.kill(os.getpid(), signal.SIGKILL)
    await asyncio.sleep(STEP_SECONDS)


async def first(state):
    await work(0, state)


async def second(state):
    await work(1, state)


async def third(state):
    await work(2, state)
    return {"messages": [("ai", f"{state['messages'][-1].text} after {len(state['messages'])}")]}


builder = StateGraph(MessagesState).add_sequence([first, second, third])
graph = builder.add_edge(START, "first").compile()

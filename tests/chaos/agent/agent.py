"""Every run of a step has a mark of its own, which goes into the history and into a journal."""

import asyncio
import json
import os
import random
import time
import uuid
from pathlib import Path

from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import interrupt

JOURNAL = Path(os.environ["FOLDER"], "journal")


def subject(state):
    return next(each.text for each in reversed(state["messages"]) if each.type == "human")


async def work(step, state, answer="-"):
    text, mark = subject(state), uuid.uuid4().hex[:12]
    entry = [text, step, state["messages"][-1].text, os.getpid(), time.time()]
    with JOURNAL.open("a") as journal:
        journal.write(json.dumps(entry) + "\n")
    await asyncio.sleep(random.Random(text + step).uniform(0, float(os.environ["STEP_SECONDS"])))
    return {"messages": [("ai", f"{text} {step} {answer} {mark}")]}


async def plan(state):
    return await work("plan", state)


async def reserve(state):
    return await work("reserve", state)


async def approve(state):
    return await work("approve", state, interrupt(f"Ship {subject(state)}?"))


async def ship(state):
    return await work("ship", state)


async def history(state):
    return {"messages": [("ai", json.dumps([each.text for each in state["messages"][:-1]]))]}


builder = StateGraph(MessagesState).add_node(history)
builder.add_sequence([plan, reserve]).add_sequence([approve, ship])
builder.add_conditional_edges(START, lambda s: "history" if subject(s) == "history" else "plan")
builder.add_conditional_edges("reserve", lambda s: "approve" if "order" in subject(s) else END)
graph = builder.compile()

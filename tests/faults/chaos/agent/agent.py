"""Every run of a step has a mark of its own, which goes into the history and into a journal."""

import asyncio
import base64
import hashlib
import json
import os
import random
import time
import uuid
from pathlib import Path

from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import interrupt

JOURNAL = Path(os.environ["FOLDER"], "journal")


def request(state):
    return next(each for each in reversed(state["messages"]) if each.type == "human")


def subject(state):
    return request(state).text


def file_digest(state):
    """From the state, so after an approval or a takeover the file comes from the database."""
    files = [block["base64"] for block in request(state).content_blocks if "base64" in block]
    return hashlib.sha256(base64.b64decode(files[0])).hexdigest()[:12] if files else "-"


def is_held():
    """True for one step of the whole run. It hangs, so that a kill is sure to interrupt it."""
    try:
        JOURNAL.with_name("held").symlink_to(os.environ["HOLDER"])
    except (FileExistsError, KeyError):
        return False
    return True


async def work(step, state, answer="-"):
    text, mark = subject(state), uuid.uuid4().hex[:12]
    entry = [text, step, state["messages"][-1].text, os.getpid(), time.time()]
    with JOURNAL.open("a") as journal:
        journal.write(json.dumps(entry) + "\n")
    if step == "reserve" and is_held():
        await stall(state)
    longest = float(os.environ["STEP_SECONDS"]) / (10 if "chat" in text else 1)
    await asyncio.sleep(random.Random(text + step).uniform(0, longest))
    return {"messages": [("ai", f"{text} {step} {answer} {mark}")]}


async def plan(state):
    return await work("plan", state)


async def reserve(state):
    return await work("reserve", state)


async def approve(state):
    return await work("approve", state, interrupt(f"Ship {subject(state)}?"))


async def ship(state):
    return await work("ship", state, file_digest(state))


async def stall(state):
    await asyncio.Event().wait()


def first_step(state):
    text = subject(state)
    return "history" if text == "history" else "stall" if "stall" in text else "plan"


async def history(state):
    return {"messages": [("ai", json.dumps([each.text for each in state["messages"][:-1]]))]}


builder = StateGraph(MessagesState).add_node(history).add_node(stall)
builder.add_sequence([plan, reserve]).add_sequence([approve, ship])
builder.add_conditional_edges(START, first_step)
builder.add_conditional_edges("reserve", lambda s: "approve" if "order" in subject(s) else END)
graph = builder.compile()

"""Answers with a digest of the conversation so far. The message's first word adds a step."""

import asyncio
import json
import os
from pathlib import Path

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

FOLDER = Path(os.environ["FOLDER"])


def last_word(state):
    return next(m.text for m in reversed(state["messages"]) if m.type == "human").split()[0]


async def first(state):
    with (FOLDER / "journal").open("a") as journal:
        journal.write(last_word(state) + "\n")


async def wait(state):
    if last_word(state) == "ask":
        return {"messages": [("ai", "got " + interrupt("Well?"))]}
    if last_word(state) == "hold":
        (FOLDER / "holding").touch()
        while not (FOLDER / "gate").exists():
            await asyncio.sleep(0.02)
    return None


async def answer(state):
    said, files = [], []
    for message in state["messages"]:
        if message.type == "human" or message.text.startswith("got "):
            said.append(message.text.split()[message.type == "ai"])
        files += [block["base64"] for block in message.content_blocks if "base64" in block]
    return {"messages": [("ai", json.dumps({"said": said, "files": files}))]}


inner = StateGraph(MessagesState).add_node(wait).add_edge(START, "wait").compile()
builder = StateGraph(MessagesState).add_sequence([first, ("inner", inner), answer])
graph = builder.add_edge(START, "first").compile()

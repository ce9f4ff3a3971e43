"""An agent that does what the first word of a message says, and echoes anything else."""

import asyncio
import base64
import contextlib
import json
import os
import sys
import time
from dataclasses import asdict
from typing import Literal

from langchain_core.messages import AIMessage
from langgraph.config import get_config, get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send, interrupt
from models import Speaker
from pydantic import BaseModel

from solace_agent_mesh_langgraph import current_task

builder = StateGraph(MessagesState)


def command(node):
    builder.add_node(node.__name__, node)
    return node


def say(content):
    return {"messages": [AIMessage(content)]}


def argument():
    return current_task().text.partition(" ")[2]


def note(line):
    """Leaves a trace outside the process, by which a test counts what really ran."""
    if path := os.environ.get("TRACE_FILE"):
        with open(path, "a") as trace:  # noqa: PTH123
            trace.write(f"{line}\n")


@command
async def echo(state):
    return say(f"echo: {state['messages'][-1].text}")


@command
async def history(state):
    return say(json.dumps([message.text for message in state["messages"][:-1]]))


@command
async def inspect(state):
    task = asdict(current_task())
    for file in task["files"]:
        file["content"] = file["content"] and file["content"].hex()
    thread_id = get_config()["configurable"]["thread_id"]
    return say(json.dumps({"content": state["messages"][-1].content, "thread": thread_id, **task}))


@command
async def silent(state):
    return {}


@command
async def fail(state):
    raise ValueError("the password is hunter2")


@command
def leave(state):
    sys.exit(3)


@command
async def abort(state):
    raise KeyboardInterrupt


@command
async def sleep(state):
    seconds = float(argument().split()[0])
    get_stream_writer()("sleeping")
    await asyncio.sleep(seconds)
    return say("awake")


@command
def block(state):
    seconds = float(argument())
    get_stream_writer()("sleeping")
    time.sleep(seconds)
    return say("awake")


@command
async def stubborn(state):
    get_stream_writer()("sleeping")
    for _ in range(100):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0.05)
    return say("too late")


@command
async def speak(state):
    return {"messages": [await Speaker(pieces=json.loads(argument()), pause=0.001).ainvoke("")]}


@command
async def count(state):
    pieces = [str(number % 10) for number in range(int(argument()))]
    return {"messages": [await Speaker(pieces=pieces).ainvoke("")]}


@command
def rewrap(state):
    return say(Speaker(pieces=["one ", "answer"]).invoke("").text)


@command
async def think(state):
    await Speaker(pieces=["private ", "plan"]).with_config(tags=["nostream"]).ainvoke("")
    pieces = [
        [{"type": "reasoning", "reasoning": "hmm", "index": 0}],
        [{"type": "text", "text": "pub", "index": 1}],
        [{"type": "text", "text": "lic", "index": 1}],
    ]
    return {"messages": [await Speaker(pieces=pieces).ainvoke("")]}


@command
async def duet(state):
    singers = (Speaker(pieces=[letter] * 20, pause=0.002) for letter in "ab")
    return {"messages": await asyncio.gather(*(singer.ainvoke("") for singer in singers))}


async def inner_speech(state):
    return {"messages": [await Speaker(pieces=["from ", "within"], pause=0.06).ainvoke("")]}


def inner_question(state):
    return say(f"inner got {interrupt('Inner question?')}")


def subgraph(node):
    return StateGraph(MessagesState).add_node(node).add_edge(START, node.__name__).compile()


builder.add_node("nested", subgraph(inner_speech))
asking = subgraph(inner_question)


@command
def invoke(state):
    return asking.invoke(state)


@command
async def ask(state):
    return say(f"got {json.dumps(interrupt('Which city?'))}")


@command
async def twice(state):
    return say(f"{interrupt('First?')} then {interrupt({'question': 'Second?', 'cost': 42})}")


@command
async def confirm(state):
    return say("done" if interrupt("Delete it?", response_schema=bool) else "kept")


@command
async def hesitate(state):
    get_stream_writer()("thinking")
    await asyncio.sleep(1)
    return say("done" if interrupt("Delete it?") else "kept")


@command
async def link(state):
    return say([{"type": "file", "url": argument(), "mime_type": "application/pdf"}])


@command
async def choose(state):
    return say(interrupt("Which size?", response_schema=Literal["small", "large"]))


class Address(BaseModel):
    city: str
    floor: int


@command
async def address(state):
    return say(f"floor {interrupt('Where to?', response_schema=Address).floor}")


@command
async def side(name):
    return say(f"{name}={interrupt(f'Go {name}?')}")


@command
async def file(state):
    content = base64.b64encode(b"a,b\n" * int(argument() or 1)).decode()
    block = {"type": "file", "base64": content, "mime_type": "text/csv"}
    return say([{"type": "text", "text": "Here."}, block | {"extras": {"filename": "out.csv"}}])


@command
async def long(state):
    return say("x" * int(argument()))


@command
async def steps(state):
    note("first")
    return say("first done")


@command
async def second_step(state):
    note("second")
    get_stream_writer()("second")
    await asyncio.sleep(float(state["messages"][-2].text.split()[1]))
    return say("second done")


@command
async def crash(state):
    note("crash")
    os._exit(3)


def route(state):
    word = state["messages"][-1].text.partition(" ")[0].partition("\n")[0]
    if word == "both":
        return [Send("side", "left"), Send("side", "right")]
    return word if word in builder.nodes else "echo"


builder.add_conditional_edges(START, route)
builder.add_edge("steps", "second_step")
graph = builder.compile()


def with_sqlite():
    import sqlite3

    from langgraph.checkpoint.sqlite import SqliteSaver

    connection = sqlite3.connect(os.environ["SQLITE_FILE"], check_same_thread=False)
    return builder.compile(checkpointer=SqliteSaver(connection))


def with_postgres():
    import psycopg
    from langgraph.checkpoint.postgres import PostgresSaver

    saver = PostgresSaver(psycopg.connect(os.environ["OWN_DATABASE"], autocommit=True))
    saver.setup()
    return builder.compile(checkpointer=saver)


def with_breakpoint():
    return builder.compile(interrupt_before=["second_step"])

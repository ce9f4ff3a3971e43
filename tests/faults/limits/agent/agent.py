"""Does what the first word of a message says. Its answers tell how much ran at once."""

import asyncio
import os
import time
from pathlib import Path

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from solace_agent_mesh_langgraph import ask_agent, current_task

FOLDER = Path(os.environ.get("FOLDER", "/nowhere"))
running = []  # the bytes of each task's files


def say(text):
    return {"messages": [("ai", str(text))]}


def note():
    with (FOLDER / "journal").open("a") as journal:
        journal.write(f"{os.getpid()} {current_task().user_id}\n")


async def weigh(state):
    task = current_task()
    running.append(size := sum(len(file.content) for file in task.files))
    together = sum(running)
    await asyncio.sleep(float(task.text.split()[1]))
    running.remove(size)
    return say(together)


async def recall(state):
    running.append(size := sum(len(str(message.content)) for message in state["messages"]))
    together = sum(running)
    await asyncio.sleep(0.1)
    running.remove(size)
    return say(together)


async def wait(state):
    note()
    while not (FOLDER / "gate").exists():
        await asyncio.sleep(0.02)
    return await weigh(state)


async def ask(state):
    return say(interrupt("Go on?"))


def hang():
    note()
    while not (FOLDER / "gate").exists():
        time.sleep(1)


async def fan(state):
    """Uses the threads in which sync nodes run, many at a time."""
    await asyncio.gather(*(asyncio.to_thread(hang) for _ in range(int(current_task().text[4:]))))


async def relay(state):
    return say((await ask_agent("Tester", "weigh 0", files=current_task().files)).text)


async def cycle(state):
    note()
    calls = [ask_agent(os.environ["NEXT"], f"cycle {side}") for side in ("left", "right")]
    return say(await asyncio.gather(*calls, return_exceptions=True))


builder = StateGraph(MessagesState)
for node in (weigh, recall, wait, ask, fan, relay, cycle):
    builder.add_node(node)
builder.add_conditional_edges(START, lambda _: current_task().text.split()[0])
graph = builder.compile()

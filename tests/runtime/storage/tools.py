"""Requests, graphs and a small stand-in for the engine."""

import asyncio
import inspect
import operator
import uuid
from typing import Annotated, TypedDict

import psycopg
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from solace_agent_mesh_langgraph.tasks import Content, Outcome, Request

TABLES = [
    "sam_turns",
    "sam_task_counts",
    "sam_conversations",
    "sam_leases",
    "sam_chunks",
    "sam_peer_contexts",
    "checkpoints",
    "checkpoint_blobs",
    "checkpoint_writes",
]


def request(context="chat", task=None, **fields):
    defaults = {"user_id": "ann", "content": Content("hi"), "origin": "solace"}
    task, message = task or uuid.uuid4().hex, uuid.uuid4().hex
    return Request(task, context, message, **defaults | fields)


def outcome(state="completed", text="done", **fields):
    return Outcome(state, Content(text), **fields)


class Log(TypedDict):
    log: Annotated[list, operator.add]


def chain(*nodes, state=Log):
    builder = StateGraph(state).add_sequence([(f"n{i}", node) for i, node in enumerate(nodes)])
    return builder.add_edge(START, "n0")


async def note(state):
    return {"log": ["noted"]}


async def ask(state):
    return {"log": [interrupt("well?")]}


def config(lease):
    return {"configurable": {"thread_id": lease.thread_id, "checkpoint_ns": ""}}


async def invoke(lease, builder, input, durability="sync"):
    graph = builder.compile(checkpointer=lease.checkpointer)
    keys = {"configurable": {"thread_id": lease.thread_id}}
    return await graph.ainvoke(input, keys, durability=durability)


async def run_turn(store, builder, input, message=None):
    message = message or request()
    lease = await until(lambda: store.claim(message))
    state = await invoke(lease, builder, input)
    await lease.finish(outcome("input-required" if "__interrupt__" in state else "completed"))
    return state


async def write(lease):
    return await lease.checkpointer.aput(config(lease), empty_checkpoint(), {"step": 0}, {})


async def saved(store, message):
    """The latest checkpoint of the message's thread."""
    lease = await store.claim(message)
    found = await lease.checkpointer.aget_tuple(config(lease))
    await lease.release()
    return found


async def until(check, seconds=30):
    async with asyncio.timeout(seconds):
        while True:
            result = check()
            if result := await result if inspect.isawaitable(result) else result:
                return result
            await asyncio.sleep(0.02)


def query(url, statement, *parameters):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters or None)
        return cursor.fetchall() if cursor.description else None


def row_counts(url):
    return {table: query(url, f"SELECT count(*) FROM {table}")[0][0] for table in TABLES}

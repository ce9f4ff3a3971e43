"""A graph with nothing around it: `bare.py GRAPH URL_OR_FILE`. Reads one load to a line."""

import asyncio
import base64
import json
import os
import re
import sys
import time
import uuid
from contextlib import AsyncExitStack

import graphs


async def run(graph, load):
    """Gives the seconds to the first token."""
    content = load["text"] or os.urandom(250).hex()
    if load["file_bytes"]:
        encoded = base64.b64encode(bytes(load["file_bytes"])).decode()
        file = {"type": "file", "base64": encoded, "mime_type": "application/octet-stream"}
        content = [{"type": "text", "text": content}, file]
    began, first = time.perf_counter(), None
    async for mode, chunk in graph.astream(
        {"messages": [{"role": "user", "content": content}]},
        {
            "configurable": {"thread_id": load["context"] or uuid.uuid4().hex},
            "recursion_limit": 1000,
        },
        stream_mode=["messages", "values"],
    ):
        if mode == "values":
            state = chunk
        elif first is None:
            first = time.perf_counter() - began
    assert re.fullmatch(load["answer"], state["messages"][-1].text)
    return first


async def checkpointer(stack, database):
    if database.startswith("postgresql:"):
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver as Saver
    else:
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver as Saver

    saver = await stack.enter_async_context(Saver.from_conn_string(database))
    await saver.setup()
    return saver


async def main(name, database):
    builder = getattr(graphs, name)
    async with AsyncExitStack() as stack:
        saver = await checkpointer(stack, database)
        graph = (builder() if callable(builder) else builder).compile(checkpointer=saver)

        async def work(load, due):
            return [await run(graph, load) for _ in due]

        for load in map(json.loads, sys.stdin):
            due = iter(range(load["count"]))
            firsts = await asyncio.gather(*(work(load, due) for _ in range(load["in_flight"])))
            print(json.dumps([each for worker in firsts for each in worker]), flush=True)


asyncio.run(main(*sys.argv[1:]))

"""Runs an agent in which a turn stalls for good before the write that its metadata numbers.

One SIGKILL then crashes many turns, each at a different point.
"""

import asyncio
import os
from collections import Counter
from pathlib import Path

from solace_agent_mesh_langgraph.cli import main
from solace_agent_mesh_langgraph.engine.turn import active_turn
from solace_agent_mesh_langgraph.graph.checkpointer import ThreadSaver
from solace_agent_mesh_langgraph.mesh.reply import MeshChannel

writes = Counter()


def stall_before(owner, name, request_of):
    original = getattr(owner, name)

    async def method(self, *args, **options):
        request = request_of(self)
        writes[request.turn_id] += 1
        if writes[request.turn_id] >= request.metadata.get("stall_at", float("inf")):
            Path(os.environ["FOLDER"], f"stalled-{request.task_id}").touch()
            await asyncio.Event().wait()
        return await original(self, *args, **options)

    setattr(owner, name, method)


for name in ("aput", "aput_writes"):
    stall_before(ThreadSaver, name, lambda _: active_turn.get().request)
for name in ("prepare", "deliver"):  # before the outcome is stored, and before it is sent
    stall_before(MeshChannel, name, lambda channel: channel._request)
main()

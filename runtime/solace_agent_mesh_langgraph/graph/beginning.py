"""Makes a thread ready for a new request, and gives the graph's input for it."""

from typing import Any

from langchain_core.messages import BaseMessage

from ..agent.definition import Agent
from ..agent.user_code import awaited
from ..engine.current import running_task
from ..tasks import Request
from . import inputs
from .history import messages_in
from .repair import with_history
from .threads import GraphThread


async def first_input(
    agent: Agent, thread: GraphThread, request: Request
) -> tuple[Any, list[BaseMessage]]:
    """Also gives the history before this turn."""
    values, marks = thread.state and thread.state.values, thread.marks
    is_copy = bool(request.branch) and thread.state is None
    if is_copy:
        values, marks = await thread.conversation_values()
    thread.mark(request.turn_id)
    thread.omit_lost_steps()
    thread.saver.omit(inputs.stale_keys(agent))
    task = running_task.get()
    if agent.input_mapper:
        given = await awaited(agent.input_mapper(task))
    else:
        given = inputs.graph_input(agent, task, request.turn_id)
    if isinstance(given, dict) and isinstance(new := given.get("messages"), list):
        messages = with_history(agent.graph, thread.saver, values, marks, new, is_copy=is_copy)
        given = given | {"messages": messages}
    return given, messages_in(values)

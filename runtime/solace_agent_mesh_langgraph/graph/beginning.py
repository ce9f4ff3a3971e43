"""Makes a thread ready for a new request, and gives the graph's input for it."""

from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from ..agent.definition import Agent
from ..agent.importing import awaited
from ..engine.current import running_task
from ..protocol.sam import scheduled_run
from ..tasks import Request
from . import inputs, shape
from .changes import state_keys
from .compat import empty_deltas
from .history import as_declared, has_messages, messages_in
from .repair import repaired, with_history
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
    _forget(agent, thread, request)
    task = running_task.get()
    if agent.input_mapper:
        given = await awaited(agent.input_mapper(task))
    else:
        given = inputs.graph_input(agent, task, request.turn_id)
    run = [] if thread.state or values else _scheduled_run(agent, request)
    if isinstance(given, list) and has_messages(given):
        given = [*run, *given]
    elif isinstance(given, dict) and isinstance(new := given.get("messages"), list):
        messages = with_history(agent.graph, thread.saver, values, marks, new, is_copy=is_copy)
        given = given | {"messages": [*run, *messages]}
    return given, messages_in({"messages": run} if run else values)


def _scheduled_run(agent: Agent, request: Request) -> list[Any]:
    """The history with which a chat starts, if it goes on from a run of SAM's scheduler."""
    messages: list[BaseMessage] = [
        (HumanMessage if role == "user" else AIMessage)(text, id=f"{request.turn_id}-run-{number}")
        for number, (role, text) in enumerate(scheduled_run(request))
    ]
    return as_declared(agent.graph, messages)


def keeps_state(agent: Agent) -> bool:
    graph = agent.graph
    asks_to = agent.keep_state or graph.checkpointer
    return bool(asks_to or agent.takes_messages or shape.is_functional(graph))


def _forget(agent: Agent, thread: GraphThread, request: Request) -> None:
    """Drops what the new request must not take over from the last one."""
    graph, is_fresh = agent.graph, not keeps_state(agent)
    stale = {"structured_response"}
    if is_fresh and thread.state:
        values = thread.state.values if isinstance(thread.state.values, dict) else {}
        kept = {
            k: v for k, v in values.items() if shape.is_chat(graph, k) or shape.is_history(k, v)
        }
        stale |= state_keys(graph) - kept.keys()
        for key in kept if thread.ended_as == "failed" else ():
            if key not in empty_deltas(graph, {key}):  # whose value is not in the checkpoint
                kept[key] = repaired(kept[key], thread.marks)
                thread.saver.amend(key, kept[key])
        thread.state = thread.state._replace(values=kept)
    thread.saver.omit(stale)
    thread.saver.begin(request.turn_id if is_fresh else None, empty_deltas(graph, stale))

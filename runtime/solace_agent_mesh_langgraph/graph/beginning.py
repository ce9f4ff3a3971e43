"""Makes a thread ready for a new request, and gives the graph's input for it.

On the way it keeps the history fit for a model, so that one bad turn does not fail all later ones.
Whatever is taken out of the history leaves a note in its place.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langgraph.channels import BinaryOperatorAggregate

from ..agent.definition import Agent, Graph
from ..agent.importing import awaited
from ..engine.current import running_task
from ..protocol.sam import scheduled_run
from ..tasks import Request
from . import inputs, shape
from .checkpointer import ThreadSaver
from .compat import empty_deltas
from .messages import (
    as_declared,
    as_message,
    files_in,
    has_messages,
    messages_in,
    open_tool_calls,
    stored_messages,
)
from .models.replies import ending_of
from .thread import ENDED_AS, LAST_EARLIER_MESSAGE, REPAIR, TURN, GraphThread

KEPT = 200  # characters of a text that was too long
_TEXT_FILE = re.compile(r'<file name=".*</file>', re.DOTALL)  # as `messages.text_for` writes it
_REMOVED = "\n\n[An attached file was removed, since the agent failed on the message that had it.]"
_TOO_LONG = "… [The rest was left out, since it was too long for the model.]"
_NOT_TAKEN = "[This was left out, since the model's provider did not accept it.]"
_NO_REPLY = "[The model gave no reply.]"

Edits = Iterator[tuple[int, str]]  # the position of a message, and the text to put there


async def first_input(
    agent: Agent, thread: GraphThread, request: Request
) -> tuple[Any, list[BaseMessage]]:
    """Gives the input, and the history before this turn."""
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
        messages = _with_history(agent.graph, thread.saver, values, marks, new, is_copy=is_copy)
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
        stale |= shape.state_keys(graph) - kept.keys()
        for key in kept if thread.ended_as == "failed" else ():
            if key not in empty_deltas(graph, {key}):  # whose value is not in the checkpoint
                kept[key] = _repaired(kept[key], thread.marks)
                thread.saver.amend(key, kept[key])
        thread.state = thread.state._replace(values=kept)
    thread.saver.omit(stale)
    thread.saver.begin(request.turn_id if is_fresh else None, empty_deltas(graph, stale))


def _with_history(
    graph: Graph,
    saver: ThreadSaver,
    state: Any,
    marks: Mapping[str, Any],
    new: list[Any],
    *,
    is_copy: bool,
) -> list[Any]:
    """The input for `messages` that adds the `new` ones to a history that a model accepts.

    The state `is_copy` if it comes from another thread, and `marks` are those of its checkpoint.
    """
    history, messages = stored_messages(state), messages_in(state)
    edits = dict((*_of_replies(messages), *_of_failed_turn(messages, marks)))
    for index, text in edits.items():
        history[index] = _with_text(history[index], messages[index], text)
        messages[index] = as_message(history[index])
    closing = as_declared(graph, _closing_results(messages))
    if is_copy or shape.overwrites_messages(graph):
        return [*history, *closing, *new]
    if edits and isinstance(graph.channels["messages"], BinaryOperatorAggregate):
        saver.amend("messages", history)  # since its reducer may only append
        return [*closing, *new]
    return [*(history[index] for index in edits if messages[index].id), *closing, *new]


def _repaired(history: list[Any], marks: Mapping[str, Any]) -> list[Any]:
    """Repairs a history that a graph keeps under a key of its own, after a turn has failed."""
    messages = list(map(as_message, history))
    edits = dict(_of_failed_turn(messages, marks))
    return [
        _with_text(m, messages[i], edits[i]) if i in edits else m for i, m in enumerate(history)
    ]


def _of_replies(messages: list[BaseMessage]) -> Edits:
    """Rewords the replies that providers refuse: empty, with a broken call, or with our file."""
    for index, reply in enumerate(messages):
        if not isinstance(reply, AIMessage) or reply.tool_calls:
            continue
        if (
            isinstance(reply.content, str)
            and reply.content.strip()
            and not reply.invalid_tool_calls
        ):
            continue
        is_answered = any(each.type == "tool" for each in messages[index + 1 : index + 2])
        if names := [file.name for file in files_in(reply)]:
            if "model_provider" not in reply.response_metadata:
                yield index, f"{reply.text}\n\n[Files sent: {', '.join(names)}]".lstrip()
        elif not is_answered and (reply.invalid_tool_calls or not reply.text.strip()):
            yield index, reply.text.strip() or _NO_REPLY


def _of_failed_turn(messages: list[BaseMessage], marks: Mapping[str, Any]) -> Edits:
    if marks.get(ENDED_AS) != "failed" or (repair := marks.get(REPAIR)) == "nothing":
        return
    turn = range(_start_of_turn(messages, marks), len(messages))
    # A reply with tool calls has to stay, or their results would be refused.
    given = [index for index in turn if not getattr(messages[index], "tool_calls", None)]
    if repair == "untaken":
        taken = max((index for index in turn if _shows_acceptance(messages[index])), default=-1)
        yield from ((index, _NOT_TAKEN) for index in given if index > taken)
    elif repair == "long":
        long = (index for index in given if len(str(messages[index].content)) > 2 * KEPT)
        yield from ((index, _without_files(messages[index])[:KEPT] + _TOO_LONG) for index in long)
    else:
        asked = _unanswered(messages)
        # A model that went on to call a tool has probably taken the message, unless it fails again.
        if len(asked) != 1 or not any(each.type == "tool" for each in messages[asked[0] :]):
            texts = ((index, _without_files(messages[index])) for index in asked)
            yield from ((index, text) for index, text in texts if text != messages[index].text)


def _start_of_turn(messages: list[BaseMessage], marks: Mapping[str, Any]) -> int:
    """The position of the failed turn's first message. With no ids, that of the user's last."""
    mark = marks.get(LAST_EARLIER_MESSAGE)  # for a new request, the id of its own message
    for index, message in enumerate(messages):
        if mark and message.id == mark:
            return index if mark == marks.get(TURN) else index + 1
    return max((i for i, each in enumerate(messages) if each.type == "human"), default=0)


def _shows_acceptance(message: BaseMessage) -> bool:
    """Whether a model has answered with it, and so has taken what came before."""
    if not isinstance(message, AIMessage) or ending_of(message) in ("filtered", "refused"):
        return False
    return bool(message.tool_calls or message.response_metadata)


def _unanswered(messages: list[BaseMessage]) -> list[int]:
    """The positions of the user's messages since the last answer."""
    found: list[int] = []
    for index, message in reversed(list(enumerate(messages))):
        if message.type == "human":
            found.append(index)
        elif found and isinstance(message, AIMessage) and not message.tool_calls:
            break
    return found


def _without_files(message: BaseMessage) -> str:
    texts = (
        each["text"] if each["type"] == "text" else _REMOVED for each in message.content_blocks
    )
    return _TEXT_FILE.sub(_REMOVED, "".join(texts))


def _with_text(stored: Any, message: BaseMessage, text: str) -> Any:
    """In the form in which the graph has stored it."""
    if isinstance(stored, dict):
        return stored | {"content": text}
    if isinstance(stored, tuple | list):
        return stored[0], text
    if isinstance(message, AIMessage):  # without the provider's own record of the reply
        return AIMessage(text, id=message.id, name=message.name)
    return text if isinstance(stored, str) else message.model_copy(update={"content": text})


def _closing_results(messages: list[BaseMessage]) -> list[BaseMessage]:
    """A result for each tool call that has none, since providers refuse such a history."""
    text = "This call was interrupted, and may or may not have taken effect."
    return [
        ToolMessage(text, tool_call_id=call["id"], name=call["name"], status="error")
        for call in open_tool_calls(messages)
    ]

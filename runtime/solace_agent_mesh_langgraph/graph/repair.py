"""Keeps a chat's history fit for a model, so that one bad turn does not fail all later ones."""

import re
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.channels import BinaryOperatorAggregate

from . import shape
from .checkpointer import ThreadSaver
from .history import as_declared, messages_in, open_tool_calls, stored_messages
from .threads import ENDED_AS

_TEXT_FILE = re.compile(r'<file name=".*</file>', re.DOTALL)  # as `inputs` writes one
_REMOVED = "\n\n[An attached file was removed, since the agent failed on the message that had it.]"


def with_history(
    graph: Any,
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
    stored, messages = stored_messages(state), messages_in(state)
    closing = as_declared(graph, _closing_results(messages))
    edits = _without_last_uploads(stored, messages) if marks.get(ENDED_AS) == "failed" else {}
    history = [edits.get(index, each) for index, each in enumerate(stored)]
    if is_copy or shape.overwrites_messages(graph):
        return [*history, *closing, *new]
    if edits and isinstance(graph.channels["messages"], BinaryOperatorAggregate):
        saver.amend("messages", history)  # since its reducer may only append
        return [*closing, *new]
    return [*edits.values(), *closing, *new]


def _without_last_uploads(stored: list[Any], messages: list[BaseMessage]) -> dict[int, Any]:
    """The user's last messages, by position. A file that a model refused would fail every turn."""
    edits: dict[int, Any] = {}
    for index in _unanswered(messages):
        if (text := _without_files(message := messages[index])) != message.text:
            edit = {"content": text}
            if isinstance(held := stored[index], dict):
                edits[index] = held | edit
            else:
                edits[index] = text if isinstance(held, str) else message.model_copy(update=edit)
    return edits


def _unanswered(messages: list[BaseMessage]) -> list[int]:
    """The positions of the user's messages since the last answer."""
    found: list[int] = []
    for index, message in reversed(list(enumerate(messages))):
        if message.type == "human":
            found.append(index)
        elif found and isinstance(message, AIMessage) and not message.tool_calls:
            break
    # A model that went on to call a tool has probably taken the message, unless it fails again.
    was_taken = len(found) == 1 and any(each.type == "tool" for each in messages[found[0] :])
    return [] if was_taken else found


def _without_files(message: BaseMessage) -> str:
    texts = (
        each["text"] if each["type"] == "text" else _REMOVED for each in message.content_blocks
    )
    return _TEXT_FILE.sub(_REMOVED, "".join(texts))


def _closing_results(messages: list[BaseMessage]) -> list[BaseMessage]:
    """Model providers refuse a history in which a tool call has no result."""
    text = "This call was interrupted, and may or may not have taken effect."
    return [
        ToolMessage(text, tool_call_id=call["id"], name=call["name"], status="error")
        for call in open_tool_calls(messages)
    ]

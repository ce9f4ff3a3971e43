"""Reads the message history in a graph's state, and keeps it fit for a model."""

import re
from collections.abc import Mapping
from typing import Any, cast

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    HumanMessage,
    ToolMessage,
    convert_to_messages,
    convert_to_openai_messages,
)
from langgraph.channels import BinaryOperatorAggregate

from . import shape
from .checkpointer import ThreadSaver

_USUAL_TYPES = {AIMessage, HumanMessage, ToolMessage}
_TEXT_FILE = re.compile(r'<file name=".*</file>', re.DOTALL)  # as `inputs` writes one
# Open models put their reasoning before the answer, in the same text.
_THOUGHTS = re.compile(r"\s*<(think|thinking)>.*?</\1>\s*", re.DOTALL)
_REMOVED = "\n\n[An attached file was removed, since the agent failed on the message that had it.]"


def has_messages(state: Any) -> bool:
    """Whether it is a state with `messages`, or an entrypoint's bare list of them."""
    if isinstance(state, list):
        return bool(state) and all(isinstance(each, BaseMessage) for each in state)
    return isinstance(state, Mapping) and "messages" in state


def stored_messages(state: Any) -> list[Any]:
    if not has_messages(state):
        return []
    found = state if isinstance(state, list) else state["messages"]
    return list(found if isinstance(found, list | tuple) else filter(None, [found]))


def messages_in(state: Any) -> list[BaseMessage]:
    return [as_message(each) for each in stored_messages(state)]


def as_message(stored: Any) -> BaseMessage:
    if type(stored) in _USUAL_TYPES:  # converting each costs a sixth of a long chat's turn
        return cast(BaseMessage, stored)
    try:
        [message] = convert_to_messages([stored])
    except (ValueError, NotImplementedError):  # a graph may keep records of its own there
        return ChatMessage(content="", role="unknown")
    is_reply = isinstance(message, ChatMessage) and message.role in ("assistant", "ai")
    return AIMessage(message.content, id=message.id) if is_reply else message


def as_declared(graph: Any, messages: list[BaseMessage]) -> list[Any]:
    """In the form in which the graph keeps its messages."""
    kind = shape.message_type(graph)
    if kind is dict:
        return [*convert_to_openai_messages(messages)]
    return [str(each.text) if kind is str else each for each in messages]


def without_thoughts(text: str) -> str:
    return text[found.end() :] if (found := _THOUGHTS.match(text)) else text


def text_of(message: BaseMessage) -> str:
    """What it says to the user."""
    return without_thoughts(str(message.text))


def hands_back(message: BaseMessage) -> bool:
    """Whether it is the "Transferring back" that langgraph-supervisor adds for a worker."""
    return bool(message.response_metadata.get("__is_handoff_back"))


def open_tool_calls(messages: list[BaseMessage]) -> list[dict[str, Any]]:
    """The calls of the last model turn that have no result."""
    answered = set()
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
        elif isinstance(message, AIMessage):
            calls = (*message.tool_calls, *message.invalid_tool_calls)
            return [dict(call) for call in calls if call["id"] and call["id"] not in answered]
        else:
            break
    return []


def with_history(
    graph: Any, saver: ThreadSaver, state: Any, new: list[Any], *, is_copy: bool, has_failed: bool
) -> list[Any]:
    """The input for `messages` that adds the `new` ones to a history that a model accepts.

    The state `is_copy` if it comes from another thread, and `has_failed` if its last turn did.
    """
    stored, messages = stored_messages(state), messages_in(state)
    closing = as_declared(graph, _closing_results(messages))
    edits = _without_last_uploads(stored, messages) if has_failed else {}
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


def added_since(messages: list[BaseMessage], earlier: set[str | None]) -> list[BaseMessage]:
    """The messages after the last one whose id is among the `earlier` ones."""
    for index in reversed(range(len(messages))):
        if messages[index].id and messages[index].id in earlier:
            return messages[index + 1 :]
    return messages


def continues(messages: list[BaseMessage], earlier: list[BaseMessage]) -> bool:
    """Equality of messages ignores their ids, so those are compared too."""
    start = messages[: len(earlier)]
    return [each.id for each in start] == [each.id for each in earlier] and start == earlier

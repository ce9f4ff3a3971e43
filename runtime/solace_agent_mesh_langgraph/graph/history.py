"""Reads the message history in a graph's state."""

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

from . import shape

_USUAL_TYPES = {AIMessage, HumanMessage, ToolMessage}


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

"""Reads the message history in a graph's state."""

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    ToolMessage,
    convert_to_messages,
)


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
    return [
        AIMessage(each.content, id=each.id)
        if isinstance(each, ChatMessage) and each.role in ("assistant", "ai")
        else each
        for each in convert_to_messages(stored_messages(state))
    ]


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


def closing_results(messages: list[BaseMessage]) -> list[BaseMessage]:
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

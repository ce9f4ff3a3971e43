"""Reads the message history in a graph's state."""

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages


def messages_in(state: Any) -> list[BaseMessage]:
    found = state.get("messages") if isinstance(state, Mapping) else None
    return convert_to_messages(found if isinstance(found, list | tuple) else filter(None, [found]))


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

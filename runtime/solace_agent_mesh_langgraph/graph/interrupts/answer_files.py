"""Puts the files that came with an answer into the history, where a model reads them.

They stay out of what `interrupt()` returns: a node could take a word in a file for a yes, and not
every provider takes a file in a tool's result.
"""

from collections.abc import Collection
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.channels import LastValue

from ..compat import EndingStep
from ..history import as_declared, messages_in, open_tool_calls, stored_messages

ONLY_FILES = "(See the attached file.)"  # the answer, if the user has written nothing


class AnswerFiles:
    """Adds its messages at the end of the first step at which they fit a graph's history."""

    def __init__(
        self, graph: Any, messages: list[BaseMessage], askers: Collection[str], *, is_consent: bool
    ) -> None:
        """`askers` fills with the namespaces of the nodes that have taken an answer."""
        self._messages = list(zip(messages, as_declared(graph, messages), strict=True))
        self._askers, self._is_consent = askers, is_consent
        self._served: set[str] = set()  # the namespaces of the graphs that have the messages

    def __call__(self, step: EndingStep) -> None:
        place, channel = step.namespace, step.channels.get("messages")
        has_asked = not place or any(each.startswith(f"{place}|") for each in self._askers)
        if channel is None or not has_asked or place in self._served:
            return
        before = stored_messages({"messages": channel.get() if channel.is_available() else []})
        written = [m for each in step.written("messages") for m in _listed(each)]
        overwrites = isinstance(channel, LastValue)
        after = (written or before) if overwrites else before + written
        history = messages_in({"messages": after})
        # After a yes or a no, the next node may take the last message for the draft that it was to.
        if open_tool_calls(history) or (self._is_consent and not written):
            return
        self._served.add(place)
        ids = {message.id for message in history}
        new = [held for each, held in self._messages if each.id not in ids and held not in after]
        if new and overwrites:
            step.overwrite("messages", after + new)
        elif new:
            # What the step wrote stays last, but nothing may come between a call and its result.
            has_open_calls = bool(open_tool_calls(history[: len(before)]))
            step.write("messages", new, first=not has_open_calls)


def _listed(write: Any) -> list[Any]:
    """A pair such as ("user", "hello") is one message."""
    return write if isinstance(write, list) else [write]

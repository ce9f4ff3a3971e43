"""Finds the reply among the messages that a turn has added."""

from collections.abc import Container

from langchain_core.messages import AIMessage, BaseMessage

from ..tasks import Content
from .blocks import files_in
from .history import hands_back
from .models.wording import text_of

_MAX_CLOSING_LENGTH = 120


def from_messages(added: list[BaseMessage], direct_tools: Container[str | None] = ()) -> Content:
    """The text of this turn's last model message, and the files of all of them.

    A `return_direct` tool speaks for the model.
    """
    answers = [
        each
        for each in added
        if isinstance(each, AIMessage) or (each.type == "tool" and each.name in direct_tools)
    ]
    files = [file for message in answers for file in files_in(message)]
    texts = [each for each in answers if text_of(each).strip() or hands_back(each)]
    if len(texts) > 2 and hands_back(texts[-2]) and not hands_back(texts[-1]):
        worker, _, supervisor = map(text_of, texts[-3:])
        if len(supervisor) <= _closing_length(worker):
            return Content(f"{worker}\n\n{supervisor}", [], files)
    return Content(next((text_of(m) for m in texts[::-1] if not hands_back(m)), ""), [], files)


def _closing_length(answer: str) -> int:
    """A supervisor's reply up to this long cannot have retold its worker's `answer`."""
    return min(_MAX_CLOSING_LENGTH, len(answer) // 2)

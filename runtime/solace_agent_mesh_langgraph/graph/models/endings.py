"""How a model's reply ended, and what that means for the answer."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage

from ...errors import TaskError
from .wording import text_of

Ending = Literal["cut", "filtered", "refused", "malformed", "paused", "empty"]

# OpenAI and its like, Anthropic, Gemini, Bedrock and Ollama, in their own words.
_REASON_KEYS = "finish_reason normalized_finish_reason stop_reason stopReason done_reason".split()
_REASONS: dict[Ending, re.Pattern[str]] = {
    "refused": re.compile("refusal"),
    "filtered": re.compile("content_filter|guardrail|safety|recitation|blocklist|prohibited|spii"),
    "cut": re.compile("length|max_(output_)?tokens|context_window"),
    "malformed": re.compile("malformed|unexpected_tool_call"),
    "paused": re.compile("pause_turn"),
}
_NOTES: dict[Ending | None, str] = {
    "cut": "*This answer is incomplete: it was cut off at the model's token limit.*",
    "filtered": "*This answer is incomplete: the model's provider filtered it.*",
    "refused": "*This answer is incomplete: the model refused to go on.*",
}
_FAILURES: dict[Ending, str] = {
    "cut": "The model reached its token limit before it had written an answer. Ask for less.",
    "filtered": "The model's provider blocked the reply. Try other words.",
    "refused": "The model refused the request.",
    "malformed": "The model made a tool call that is not valid, so it was not run. Try again.",
    "paused": "The model paused a long search, and the agent did not let it go on. Ask for less.",
    "empty": "The model gave an empty reply, so the work may be unfinished. Try again.",
}
CUT_CALL = "The model's reply was cut off in a tool call, so the tool was not run. Ask for less."
LEFT_OUT = "What it was last given has been left out of this chat, so that the chat can go on."

# What the next turn has to take out of the history: this turn's long texts, or whatever the model
# has not taken, or nothing, not even uploads.
Repair = Literal["long", "untaken", "nothing"]


class ModelFailure(TaskError):
    def __init__(self, kind: str, text: str, repair: Repair = "nothing") -> None:
        super().__init__(text)
        self.kind, self.repair = kind, repair


def ending_of(reply: AIMessage) -> Ending | None:
    """None for a whole reply."""
    metadata = reply.response_metadata
    given = [metadata.get(key) for key in _REASON_KEYS]
    given.append(_field(metadata.get("incomplete_details"), "reason"))
    reasons = " ".join(map(str, filter(None, given))).lower()
    if _field(metadata.get("prompt_feedback"), "block_reason"):
        return "filtered"
    if ending := next((each for each, words in _REASONS.items() if words.search(reasons)), None):
        return ending
    if _refusal(reply):
        return "refused"
    if reply.tool_calls:
        return None
    return "malformed" if reply.invalid_tool_calls else "empty" if says_nothing(reply) else None


def says_nothing(reply: BaseMessage) -> bool:
    blocks: list[Any] = reply.content if isinstance(reply.content, list) else []
    kinds = (str(block.get("type")) for block in blocks if isinstance(block, dict))
    has_file = any(kind.startswith(("image", "audio", "file", "video")) for kind in kinds)
    return not (has_file or text_of(reply).strip())


def failure_of(reply: AIMessage, said: str) -> ModelFailure:
    """For the last reply of a turn that has no answer. `said` is what the model said before."""
    ending = ending_of(reply) or "empty"
    text = f"The model refused: {_refusal(reply)}" if _refusal(reply) else _FAILURES[ending]
    if ending == "cut" and reply.invalid_tool_calls:
        text = CUT_CALL
    if ending in ("filtered", "refused"):
        return ModelFailure(ending, f"{text}\n\n{LEFT_OUT}", "untaken")
    return ModelFailure(ending, f"{text} Until then, it said:\n\n{said}" if said else text)


def with_notes(answer: str, replies: Iterable[AIMessage], source: AIMessage | None) -> str:
    """Says so if the answer quotes a reply that broke off, or was made from such a `source`."""
    notes: dict[str, None] = {}
    for reply in (each for each in replies if ending_of(each) in _NOTES):
        text = text_of(reply).strip()
        is_label = len(text.split()) < 2 and text.isascii()  # from a call that allows one token
        if text == answer.strip() or (not is_label and (reply is source or text in answer)):
            notes[_NOTES[ending_of(reply)]] = None
    return "\n\n".join((answer.rstrip(), *notes)) if notes else answer


def _field(record: Any, name: str) -> Any:
    """A node may have put anything under the name that a provider uses."""
    return record.get(name) if isinstance(record, dict) else None


def _refusal(reply: AIMessage) -> str:
    blocks = (block for block in reply.content if isinstance(block, dict))
    words = [block.get("refusal") for block in blocks] if isinstance(reply.content, list) else []
    explanation = _field(reply.response_metadata.get("stop_details"), "explanation")
    found = (reply.additional_kwargs.get("refusal"), *words, explanation)
    return " ".join(dict.fromkeys(map(str, filter(None, found))))

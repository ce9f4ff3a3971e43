"""Reads a model's reply: what it says to the user, whole or piece by piece, and how it ended."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal
from urllib.parse import quote

from langchain_core.messages import AIMessage, BaseMessage

from ...errors import TaskError

# Open models put their reasoning before the answer. A chat template may have opened it for them.
_OPENING = re.compile(r"<think(?:ing)?>")
_CLOSING = re.compile(r"</think(?:ing)?>")
_LONE_CLOSING = re.compile(r"""(?<![`"'])</think(?:ing)?>(?![`.,]| [a-z])""")  # and not a mention
_OPENED_BY_TEMPLATE = re.compile(r"(?i)\br1\b|qwq|qwen.*thinking")
_PART_OF_AN_OPENING = re.compile(r"\s*(<\w{0,8})?")
_SENTENCE_SEAM = re.compile(r"[.!?:][A-Z#]")


def text_of(message: BaseMessage) -> str:
    """Without its reasoning, and with the sources that it cites as links."""
    text = without_thoughts(_Blocks().join(message.content))
    cited = {url: title for url, title in _citations(message) if url not in text} if text else {}
    links = "\n".join(f"- {_link(url, title)}" for url, title in cited.items())
    return f"{text.rstrip()}\n\nSources:\n{links}" if links else text


def without_thoughts(text: str) -> str:
    """Drops the reasoning at the start, even if it was cut off. A later tag is only a quotation."""
    is_opened = _OPENING.match(text.lstrip())
    thoughts, *answer = (_CLOSING if is_opened else _LONE_CLOSING).split(text, maxsplit=1)
    if is_opened or (answer and not _OPENING.search(thoughts)):
        return answer[0].lstrip() if answer else ""
    return text


class Wording:
    """Gives for each chunk of a message the text that `text_of` will have there."""

    def __init__(self, model: str, prompt: list[BaseMessage]) -> None:
        """Foresees reasoning with no opening tag, which would look like an answer."""
        last = next((each.content for each in reversed(prompt) if each.type == "ai"), "")
        had_no_opening = isinstance(last, str) and "</think>" in last and "<think>" not in last
        self._thinks = bool(had_no_opening or _OPENED_BY_TEMPLATE.search(model))
        self._blocks, self._held, self._speaks = _Blocks(), "", False

    def add(self, chunk: BaseMessage) -> str:
        text = self._blocks.join(chunk.content)
        if self._speaks:
            return text
        self._held += text
        if self._thinks or _OPENING.match(self._held.lstrip()):
            _, *answer = _CLOSING.split(self._held, maxsplit=1)
            self._thinks = not answer
            self._held = answer[0] if answer else self._held[-len("</thinking>") :]
        if self._thinks or _PART_OF_AN_OPENING.fullmatch(self._held):
            return ""
        self._speaks = True
        return self._held.lstrip()


class _Blocks:
    """Joins text blocks. Providers split them at citations too, so only some seams are breaks."""

    def __init__(self) -> None:
        self._end = ""  # the last character so far
        self._index: Any = None  # of the block that it came from
        self._has_gap = False  # whether another kind of block has come since
        self._commentary: set[Any] = set()  # OpenAI's notes on the way to the answer

    def join(self, content: str | list[Any]) -> str:
        return content if isinstance(content, str) else "".join(map(self._text, content))

    def _text(self, block: str | dict[str, Any]) -> str:
        if isinstance(block, str):
            return block
        index = block.get("index", object())
        if (block.get("phase") or (block.get("extras") or {}).get("phase")) == "commentary":
            self._commentary.add(index)
        if block.get("type") != "text" or index in self._commentary:
            self._has_gap = True
            return ""
        if not (text := str(block.get("text") or "")):
            return ""
        seam = self._end + text[0] if self._end and index != self._index else " "
        is_break = seam == seam.strip() and (self._has_gap or _SENTENCE_SEAM.match(seam))
        self._end, self._index, self._has_gap = text[-1], index, False
        return f"\n\n{text}" if is_break else text


def _citations(message: BaseMessage) -> Iterator[tuple[str, str]]:
    listed = message.additional_kwargs.get("citations")  # Perplexity's
    cited: list[Any] = [{"url": url} for url in listed] if isinstance(listed, list) else []
    if isinstance(message.content, list) or "grounding_metadata" in message.response_metadata:
        blocks: list[Any] = message.content_blocks
        cited += (note for block in blocks for note in block.get("annotations") or ())
    for each in cited:
        if isinstance(each, dict) and str(each.get("url")).startswith(("https://", "http://")):
            yield each["url"], str(each.get("title") or each["url"])


def _link(url: str, title: str) -> str:
    """In Markdown. Both come from a web page, so neither may break out of the link."""
    label = re.sub(r"([][\\<>`])", r"\\\1", " ".join(title.split()))
    return f"[{label}]({quote(url, safe=':/?#@!$&*+,;=%')})"


# How a model's reply ended, and what that means for the answer.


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
    refusal = _refusal(reply)
    text = f"The model refused: {refusal}" if refusal else _FAILURES[ending]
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
    """Checks for a dict, since a node may have put anything under a provider's name."""
    return record.get(name) if isinstance(record, dict) else None


def _refusal(reply: AIMessage) -> str:
    blocks = (block for block in reply.content if isinstance(block, dict))
    words = [block.get("refusal") for block in blocks] if isinstance(reply.content, list) else []
    explanation = _field(reply.response_metadata.get("stop_details"), "explanation")
    found = (reply.additional_kwargs.get("refusal"), *words, explanation)
    return " ".join(dict.fromkeys(map(str, filter(None, found))))

"""What a model's message says to the user, whole or piece by piece."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from langchain_core.messages import BaseMessage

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
    """Reasoning that was cut off has no closing tag. A tag further into the text is only quoted."""
    is_opened = _OPENING.match(text.lstrip())
    thoughts, *answer = (_CLOSING if is_opened else _LONE_CLOSING).split(text, maxsplit=1)
    if is_opened or (answer and not _OPENING.search(thoughts)):
        return answer[0].lstrip() if answer else ""
    return text


class Wording:
    """Gives for each chunk of a message the text that `text_of` will have there."""

    def __init__(self, model: str, prompt: list[BaseMessage]) -> None:
        """Reasoning with no opening tag looks like an answer, so it has to be foreseen."""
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

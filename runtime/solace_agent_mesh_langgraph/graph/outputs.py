"""Turns what a graph produced into the content of a reply."""

import base64
import mimetypes
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from ..agent.definition import Agent
from ..jsontext import dump, jsonable
from ..tasks import Content, File, Outcome, Question
from . import shape
from .history import has_messages
from .interrupts.questions import ask

NO_ANSWER = "The agent finished without an answer."
_DATA_URI = re.compile(r"data:([^;,]*)[^,]*;base64,")
_FILE_BLOCKS = ("file", "image", "audio", "video", "text-plain")


def from_state(agent: Agent, values: Any, added: list[BaseMessage]) -> Content:
    if not has_messages(values):
        return from_value(values)
    data = None
    if isinstance(values, Mapping):
        rest = {key: value for key, value in values.items() if key != "messages"}
        data = rest.get("structured_response", None if agent.takes_messages else rest or None)
    return from_messages(added, data, shape.direct_tools(agent.graph))


def question(pending: list[Question], added: list[BaseMessage]) -> Outcome:
    """A draft that is up for approval goes out with the question."""
    draft = from_messages(added)
    outcome = ask(pending, "" if draft.text == NO_ANSWER else draft.text)
    return replace(outcome, content=replace(outcome.content, files=draft.files))


def from_messages(
    added: list[BaseMessage], structured: Any = None, direct_tools: Container[str | None] = ()
) -> Content:
    """The text of this turn's last model message, and the files of all of them.

    A `return_direct` tool speaks for the model.
    """
    answers = [
        each
        for each in added
        if isinstance(each, AIMessage) or (each.type == "tool" and each.name in direct_tools)
    ]
    text = next((str(m.text) for m in reversed(answers) if m.text.strip()), "")
    files = [file for message in answers for file in files_in(message)]
    if structured is not None:
        described = from_value(structured)
        return Content(text or described.text, described.data, files)
    return Content(text or ", ".join(file.name for file in files) or NO_ANSWER, [], files)


def from_value(value: Any) -> Content:
    """Data also goes out as text, since people and calling models read nothing else."""
    if isinstance(value, AIMessage):
        return from_messages([value])
    if value is None or isinstance(value, str):
        return Content(NO_ANSWER if value in (None, "") else str(value))
    data = jsonable(value)
    return Content(f"```json\n{dump(data, indent=2)}\n```", [data])


def files_in(message: BaseMessage) -> Iterator[File]:
    if isinstance(message.content, str):
        return
    blocks: list[Any] = message.content_blocks
    for block in blocks:
        if block["type"] not in _FILE_BLOCKS:
            continue
        if inline := _DATA_URI.match(block.get("url") or ""):
            block = block | {"mime_type": inline[1], "base64": block["url"][inline.end() :]}
        names = (block, block.get("extras") or {}, block.get("metadata") or {})
        name = next((n[key] for n in names for key in ("filename", "name") if n.get(key)), "")
        mime_type = block.get("mime_type") or mimetypes.guess_type(name)[0] or File.mime_type
        name = name or block["type"] + (mimetypes.guess_extension(mime_type) or "")
        if block.get("base64") is not None:
            yield File(name, mime_type, base64.b64decode(block["base64"]))
        elif block.get("text") is not None:
            yield File(name, mime_type, block["text"].encode(errors="replace"))
        elif block.get("url"):
            yield File(name, mime_type, uri=block["url"])

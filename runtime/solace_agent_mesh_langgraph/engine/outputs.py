"""Turns what a graph produced into the content of a reply."""

import base64
import mimetypes
import re
from collections.abc import Container, Iterator
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from ..jsontext import dump, jsonable
from ..tasks import Content, File

NO_ANSWER = "The agent finished without an answer."
_DATA_URI = re.compile(r"data:([^;,]*)[^,]*;base64,")
_FILE_BLOCKS = ("file", "image", "audio", "video", "text-plain")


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
        return Content(value or NO_ANSWER)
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

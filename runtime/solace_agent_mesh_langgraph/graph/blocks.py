"""Files as the content blocks of a message, and back."""

import base64
import mimetypes
import re
from collections.abc import Iterator
from html import escape
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage

from ..engine.current import Task
from ..jsontext import dump
from ..tasks import File

_TEXT_TYPES = ("json", "xml", "yaml", "toml", "csv", "javascript", "x-sh", "sql")
_DATA_URI = re.compile(r"data:([^;,]*)[^,]*;base64,")
_FILE_BLOCKS = ("file", "image", "audio", "video", "text-plain")


def user_message(task: Task, message_id: str) -> HumanMessage:
    """Plain text stays a string, which every model and hand-written node can read."""
    if not task.data and not task.files:
        return HumanMessage(task.text, id=message_id)
    texts = filter(None, (task.text, *map(dump, task.data)))
    blocks: list[Any] = [{"type": "text", "text": text} for text in texts]
    blocks += map(_block, task.files)
    for block in [block for block in blocks if block["type"] == "text"][1:]:
        block["text"] = "\n\n" + block["text"]  # `message.text` joins blocks with nothing between
    return HumanMessage(blocks, id=message_id)


def _block(file: File) -> dict[str, Any]:
    family = file.mime_type.partition("/")[0]
    kind = family if family in ("image", "audio", "video") else "file"
    block = {"type": kind, "mime_type": file.mime_type, "extras": {"filename": file.name}}
    if file.content is None:
        return block | {"url": file.uri}
    media_type = file.mime_type.partition(";")[0]
    if family == "text" or (kind == "file" and media_type.endswith(_TEXT_TYPES)):
        text = file.content.decode("utf-8-sig", errors="replace")
        return {"type": "text", "text": f'<file name="{escape(file.name)}">\n{text}\n</file>'}
    return block | {"base64": base64.b64encode(file.content).decode()}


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

"""A graph's messages: the history in its state, and files as content blocks and back."""

import base64
import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.message import Message
from html import escape
from typing import Any, cast

from charset_normalizer import from_bytes
from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    HumanMessage,
    ToolMessage,
    convert_to_messages,
    convert_to_openai_messages,
)

from ..agent.definition import Graph
from ..engine.current import Task
from ..jsontext import dump, footprint
from ..protocol.media_types import UNKNOWN, extension_of, type_of
from ..tasks import File
from . import shape

_USUAL_TYPES = {AIMessage, HumanMessage, ToolMessage}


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
    return [as_message(each) for each in stored_messages(state)]


def as_message(stored: Any) -> BaseMessage:
    if type(stored) in _USUAL_TYPES:  # to convert these costs a sixth of a long chat's turn
        return cast(BaseMessage, stored)
    try:
        [message] = convert_to_messages([stored])
    except (ValueError, NotImplementedError):  # a graph may keep records of its own there
        return ChatMessage(content="", role="unknown")
    is_reply = isinstance(message, ChatMessage) and message.role in ("assistant", "ai")
    return AIMessage(message.content, id=message.id) if is_reply else message


def as_declared(graph: Graph, messages: list[BaseMessage]) -> list[Any]:
    """In the form in which the graph keeps its messages."""
    kind = shape.message_type(graph)
    if kind is dict:
        return [*convert_to_openai_messages(messages)]
    return [str(each.text) if kind is str else each for each in messages]


def hands_back(message: BaseMessage) -> bool:
    """Whether it is the "Transferring back" that langgraph-supervisor adds for a worker."""
    return bool(message.response_metadata.get("__is_handoff_back"))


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


def added_since(messages: list[BaseMessage], earlier: set[str | None]) -> list[BaseMessage]:
    """The messages after the last one whose id is among the `earlier` ones."""
    for index in reversed(range(len(messages))):
        if messages[index].id and messages[index].id in earlier:
            return messages[index + 1 :]
    return messages


def continues(messages: list[BaseMessage], earlier: list[BaseMessage]) -> bool:
    """Whether the messages start with the `earlier` ones. `==` ignores ids, so they come first."""
    start = messages[: len(earlier)]
    return [each.id for each in start] == [each.id for each in earlier] and start == earlier


def size_of_state(values: Any) -> int:
    """The bytes in the messages, and in text or bytes under a key of their own."""
    fields = values.values() if isinstance(values, dict) else ()
    held = [value for value in fields if isinstance(value, str | bytes)]
    held += [getattr(message, "content", message) for message in stored_messages(values)]
    return footprint(held)


# Files as the content blocks of a message, and back.


_DATA_URI = re.compile(r"data:([^;,]*)[^,]*;base64,")
_FILE_BLOCKS = ("file", "image", "audio", "video", "text-plain")
# How the files begin that every provider takes. Providers refuse these under any other label.
_SIGNATURES = {
    "application/pdf": rb"\s*%PDF",
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}
# LangChain gives OpenAI the subtype as the format, which has to be mp3 or wav.
_AUDIO = {"audio/mpeg": "audio/mp3", "audio/x-wav": "audio/wav", "audio/wave": "audio/wav"}
# The encodings to guess among. If all of Python's were tried, a DOS code page would often win.
_ENCODINGS = [
    *("ascii", "utf_8", "utf_16", "utf_32"),
    *(f"cp{page}" for page in (1252, 1250, 1251, *range(1253, 1259), 874, 932, 949, 950)),
    *("gb18030", "euc_jp", "koi8_r"),
]


def user_message(task: Task, message_id: str) -> HumanMessage:
    """Plain text stays a string, which every model and hand-written node can read."""
    if not task.data and not task.files:
        return HumanMessage(task.text, id=message_id)
    texts = filter(None, (task.text, *map(dump, task.data)))
    blocks: list[Any] = [{"type": "text", "text": text} for text in texts]
    for number, file in enumerate(task.files):
        place = task.task_id, task.message_id, number
        blocks.append(_block(file, place, by_reference=task.files_by_reference))
    for block in [block for block in blocks if block["type"] == "text"][1:]:
        block["text"] = "\n\n" + block["text"]  # `message.text` joins blocks with nothing between
    return HumanMessage(blocks, id=message_id)


def text_for(file: File, *, by_reference: bool) -> str | None:
    """The text that stands for the file in a message, unless it goes as a block of its own."""
    if by_reference:
        size = f"at {file.uri}" if file.content is None else f"{len(file.content):,} bytes"
        text = escape(f"[{file.mime_type}, {size}. Its content is not shown here.]", quote=False)
    elif (
        file.content is None
        or _signed_type(file.content)
        or (decoded := _decoded(file.content, file.mime_type)) is None
        or _is_binary(decoded)
    ):
        return None
    else:
        text = decoded
    return f'<file name="{escape(file.name)}">\n{text}\n</file>'


def _decoded(content: bytes, label: str) -> str | None:
    header = Message()
    header["Content-Type"] = label
    with suppress(LookupError, ValueError):  # the charset is unknown, or does not fit the bytes
        return content.decode(header.get_content_charset("utf-8")).removeprefix("\ufeff")
    if (found := from_bytes(content, cp_isolation=_ENCODINGS).best()) is None:
        return None
    if found.encoding.startswith(("ascii", "utf")):
        return str(found)
    return f"[Read as {found.encoding}. That is a guess, so some letters may be wrong.]\n{found}"


def _is_binary(text: str) -> bool:
    """Binary data can decode too, but into many zeros or undecodable bytes. An export has a few."""
    return "\0" in text and text.count("\0") + text.count("\ufffd") > len(text) / 10


def _block(file: File, place: object, *, by_reference: bool) -> dict[str, Any]:
    """`place` is unique in the conversation."""
    if text := text_for(file, by_reference=by_reference):
        return {"type": "text", "text": text}
    media_type = _media_type(file)
    family = media_type.partition("/")[0]
    kind = family if family in ("image", "audio", "video") else "file"
    extras = {"filename": file.name}
    if kind == "file":
        extras["name"] = _document_name(file.name, place)
    block = {"type": kind, "mime_type": media_type, "extras": extras}
    if file.content is None:
        return block | {"url": file.uri}
    return block | {"base64": base64.b64encode(file.content).decode()}


def _media_type(file: File) -> str:
    """The type of a binary file. A label that calls it text is wrong, and is passed over."""
    label = file.mime_type.partition(";")[0].strip().lower()
    if file.content is None:
        return label
    labels = _signed_type(file.content), label, type_of(file.name)
    found = (each for each in labels if each and each != UNKNOWN and not each.startswith("text/"))
    return _AUDIO.get(media_type := next(found, UNKNOWN), media_type)


def _signed_type(content: bytes) -> str | None:
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, content)), None)


def _document_name(name: str, place: object) -> str:
    """Bedrock takes up to 200 plain characters, and each name only once in a conversation."""
    words = " ".join(re.findall(r"[A-Za-z0-9-]+", name))[:180]
    return " ".join([*words.split(), f"({hashlib.sha256(ascii(place).encode()).hexdigest()[:8]})"])


def files_in(message: BaseMessage) -> Iterator[File]:
    if isinstance(message.content, str):
        return
    blocks: list[Any] = message.content_blocks
    for block in blocks:
        if block["type"] not in _FILE_BLOCKS:
            continue
        if inline := _DATA_URI.match(given := block.get("url") or str(block.get("base64"))):
            block = block | {"mime_type": inline[1], "base64": given[inline.end() :]}
        names = (block, block.get("extras") or {}, block.get("metadata") or {})
        name = next((n[key] for n in names for key in ("filename", "name") if n.get(key)), "")
        mime_type = block.get("mime_type") or type_of(name)
        name = name or block["type"] + extension_of(mime_type)
        if block.get("base64") is not None:
            yield File(name, mime_type, base64.b64decode(block["base64"]))
        elif block.get("text") is not None:
            yield File(name, mime_type, block["text"].encode(errors="replace"))
        elif block.get("url"):
            yield File(name, mime_type, uri=block["url"])

"""A2A 0.3 message parts, to and from `Content`."""

import base64
import mimetypes
from typing import Any

from ..tasks import Content, File

Json = dict[str, Any]


def read_parts(parts: Any) -> Content:
    """Raises `ValueError`, naming the part at fault."""
    if not isinstance(parts, list):
        raise ValueError("parts must be a list")
    texts, data, files = [], [], []
    for index, part in enumerate(parts):
        match part:
            case {"text": str(text)} if part.get("kind", "text") == "text":
                texts.append(text)
            case {"data": value} if part.get("kind", "data") == "data":
                data.append(value)
            case {"file": dict(file)} if part.get("kind", "file") == "file":
                files.append(_read_file(file, index))
            case _:
                raise ValueError(f"parts[{index}] is not a text, data or file part")
    return Content("\n".join(filter(None, texts)), data, files)


def _read_file(file: Json, index: int) -> File:
    name = str(file.get("name") or "file")
    mime_type = str(file.get("mimeType") or mimetypes.guess_type(name)[0] or File.mime_type)
    match file:
        case {"bytes": str(encoded)}:
            try:
                content = base64.b64decode("".join(encoded.split()), validate=True)
            except ValueError:
                raise ValueError(f"parts[{index}].file.bytes is not base64") from None
            return File(name, mime_type, content)
        case {"uri": str(uri)}:
            return File(name, mime_type, uri=uri)
    raise ValueError(f"parts[{index}].file needs bytes or a uri")


def write_parts(content: Content) -> list[Json]:
    texts = [text_part(content.text)] if content.text else []
    return [*texts, *map(data_part, content.data), *map(file_part, content.files)]


def text_part(text: str) -> Json:
    return {"kind": "text", "text": text}


def data_part(value: Any) -> Json:
    """A2A 0.3 takes only an object."""
    return {"kind": "data", "data": value if isinstance(value, dict) else {"value": value}}


def file_part(file: File) -> Json:
    source = (
        {"uri": file.uri}
        if file.content is None
        else {"bytes": base64.b64encode(file.content).decode()}
    )
    return {"kind": "file", "file": {"name": file.name, "mimeType": file.mime_type, **source}}

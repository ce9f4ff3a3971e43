"""A message's parts, to and from `Content`.

Parts are plain JSON here, since protobuf would turn 42 into 42.0 and round a 64-bit id.
"""

import base64
import string
from contextlib import suppress
from typing import Any, Literal

from pydantic_core import SchemaValidator, core_schema

from ..tasks import Content, File, Question
from .jsonrpc import Json
from .media_types import type_of

# SAM writes A2A 0.3, but does not mark the data that it wraps.
Form = Literal["1.0", "0.3", "sam"]

# In 0.3 a data part takes only an object. The A2A SDK wraps any other value, with this mark.
_WRAPPED = "data_part_compat"
# Pydantic decodes base64 four times as fast as the standard library.
_BASE64 = SchemaValidator(core_schema.bytes_schema(), {"val_json_bytes": "base64"})
_WITHOUT_SPACE = str.maketrans("", "", string.whitespace)


def read_parts(parts: Any, between: str = "\n") -> Content:
    """Takes any form. Raises `ValueError`, naming the part at fault."""
    if not isinstance(parts, list):
        raise ValueError("parts must be a list")
    texts, data, files = [], [], []
    for index, part in enumerate(parts):
        kind = part.get("kind") if isinstance(part, dict) else None
        match part, kind:
            case {"text": str(text)}, None | "text":
                texts.append(text)
            case {"raw": str(encoded)}, None:
                files.append(_file(part, _decode(encoded, f"parts[{index}].raw"), None))
            case {"url": str(uri)}, None:
                files.append(_file(part, None, uri))
            case {"file": {"bytes": str(encoded)} as file}, None | "file":
                files.append(_file(file, _decode(encoded, f"parts[{index}].file.bytes"), None))
            case {"file": {"uri": str(uri)} as file}, None | "file":
                files.append(_file(file, None, uri))
            case {"data": {"value": value}, "metadata": {"data_part_compat": True}}, None | "data":
                data.append(value)
            case {"data": value}, None | "data":
                data.append(value)
            case _:
                raise ValueError(f"parts[{index}] needs text, data, or a file's bytes or address")
    return Content(between.join(filter(None, texts)), data, files)


def write_parts(content: Content, form: Form = "sam") -> list[Json]:
    """Never empty, since A2A demands a part."""
    others = [
        *(data_part(value, form) for value in content.data),
        *(file_part(file, form) for file in content.files),
    ]
    return [text_part(content.text, form), *others] if content.text or not others else others


def text_part(text: str, form: Form = "sam") -> Json:
    return {"text": text} if form == "1.0" else {"kind": "text", "text": text}


def data_part(value: Any, form: Form = "sam") -> Json:
    if form == "1.0":
        return {"data": value}
    if isinstance(value, dict):
        return {"kind": "data", "data": value}
    mark = {"metadata": {_WRAPPED: True}} if form == "0.3" else {}
    return {"kind": "data", "data": {"value": value}, **mark}


def file_part(file: File, form: Form = "sam") -> Json:
    linked = file.content is None
    source = file.uri if file.content is None else base64.b64encode(file.content).decode()
    if form == "1.0":
        return {
            "url" if linked else "raw": source,
            "filename": file.name,
            "mediaType": file.mime_type,
        }
    about = {"name": file.name, "mimeType": file.mime_type, "uri" if linked else "bytes": source}
    return {"kind": "file", "file": about}


def write_questions(questions: list[Question]) -> list[Json]:
    """The data that goes with a question's text, if there is a question."""
    interrupts = [{"id": each.id, "value": each.value} for each in questions]
    return [{"type": "input_required", "interrupts": interrupts}] if interrupts else []


def read_questions(data: Any) -> list[Question]:
    match data:
        case {"type": "input_required", "interrupts": [*interrupts]}:
            asked = [each for each in interrupts if isinstance(each, dict)]
            return [Question(str(each.get("id")), each.get("value")) for each in asked]
    return []


def _file(about: Json, content: bytes | None, uri: str | None) -> File:
    name = str(about.get("name") or about.get("filename") or "file")
    given = filter(None, map(about.get, ("mimeType", "mime_type", "mediaType", "media_type")))
    return File(name, str(next(given, None) or type_of(name)), content, uri)


def _decode(encoded: str, where: str) -> bytes:
    """Also takes the URL-safe alphabet and no padding, as protobuf does, and line breaks."""
    with suppress(ValueError):
        return bytes(_BASE64.validate_python(encoded))
    digits = encoded.translate(_WITHOUT_SPACE)
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        raise ValueError(f"{where} is not base64") from None

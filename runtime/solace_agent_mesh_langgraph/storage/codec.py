"""Requests and outcomes as bytes. Both storages use it, so both keep the very same values.

Stored records outlive releases, so the format only ever grows. It is described in
docs/contributing/storage-format.md.
"""

import json
import math
from dataclasses import asdict
from typing import Any

from .. import jsontext
from ..errors import TaskError
from ..tasks import (
    CancelOrder,
    Content,
    File,
    Identity,
    Outcome,
    PeerContext,
    PushConfig,
    Question,
    Request,
    Requester,
    StepRecord,
    Steps,
    TurnRecord,
    Usage,
)
from .contract import Outline, Record, Span

FORMAT = 1


def encode_request(request: Request) -> bytes:
    record = _Writer()
    return record.close(
        task_id=request.task_id,
        context_id=request.context_id,
        message_id=request.message_id,
        user_id=request.user_id,
        content=record.content(request.content),
        origin=request.origin,
        metadata=record.value(request.metadata),
        route=record.value(request.route),
        delegator=request.delegator,
        parent_task_id=request.parent_task_id,
        branch=request.branch,
        withdraws=request.withdraws,
        sent_at=request.sent_at,
        **({"identity": record.value(vars(request.identity))} if request.identity else {}),
    )


def decode_request(data: bytes) -> Request:
    fields = _read(data)
    return Request(
        task_id=fields["task_id"],
        context_id=fields["context_id"],
        message_id=fields["message_id"],
        user_id=fields["user_id"],
        content=_content(fields["content"]),
        origin=fields["origin"],
        metadata=fields["metadata"],
        route=fields["route"],
        delegator=fields["delegator"],
        parent_task_id=fields["parent_task_id"],
        branch=fields["branch"],
        withdraws=fields["withdraws"],
        sent_at=fields["sent_at"],
        identity=_identity(fields["identity"]) if "identity" in fields else None,
    )


def encode_outcome(outcome: Outcome) -> bytes:
    record = _Writer()
    used = {model: each for model, each in outcome.usage.items() if each.last_input_tokens}
    windows = {m: [each.last_input_tokens, each.max_input_tokens] for m, each in used.items()}
    steps = [[*vars(step).values()] for step in outcome.steps.kept]
    return record.close(
        state=outcome.state,
        content=record.content(outcome.content),
        questions=[
            [q.id, record.value(q.value), record.value(q.schema)] for q in outcome.questions
        ],
        usage=[[model, *usage.tokens.values()] for model, usage in outcome.usage.items()],
        ended_at=outcome.ended_at,
        **({"windows": record.value(windows)} if windows else {}),
        **({"pause": record.value(outcome.pause)} if outcome.pause else {}),
        **({"steps": steps} if steps else {}),
        **({"traceback": outcome.steps.traceback} if outcome.steps.traceback else {}),
    )


def decode_outcome(data: bytes) -> Outcome:
    fields = _read(data)
    windows = fields.get("windows", {})
    steps = [StepRecord(*row[: len(StepRecord.__match_args__)]) for row in fields.get("steps", ())]
    return Outcome(
        state=fields["state"],
        content=_content(fields["content"]),
        questions=[Question(*question) for question in fields["questions"]],
        usage={
            model: Usage(*counts, *windows.get(model, ())) for model, *counts in fields["usage"]
        },
        ended_at=fields["ended_at"],
        pause=fields.get("pause", {}),
        steps=Steps(steps, fields.get("traceback", "")),
    )


def decode_turn(request: bytes, outcome: bytes | None, attempts: int) -> TurnRecord:
    return TurnRecord(
        decode_request(request), decode_outcome(outcome) if outcome else None, attempts
    )


def decode_outline(request: bytes, outcome: bytes | None, attempts: int) -> Outline:
    """Takes only the JSON of each record, which is the part before its zero byte."""
    turn = decode_turn(request, outcome, attempts)
    turn_id = turn.request.turn_id
    # Finding the spans parses a record again, so do it only for one that has files.
    uploads = file_spans(request, turn_id, "request") if turn.request.content.files else []
    has_replies = turn.outcome and turn.outcome.content.files
    replies = file_spans(outcome, turn_id, "outcome") if outcome and has_replies else []
    return Outline(turn, uploads, replies)


def file_spans(text: bytes, turn_id: str, record: Record) -> list[Span | None]:
    """Takes a record's JSON. A file that is only an address has no span."""
    places = (held and held["$"] for _, _, held, _ in decode_fields(text)["content"]["files"])
    return [each and Span(turn_id, record, len(text) + 1 + each[1], each[2]) for each in places]


def encode_id(text: str) -> bytes:
    return _encode_json(text)


def encode_fields(record: PushConfig | PeerContext | CancelOrder) -> bytes:
    return _encode_json(asdict(record))


def decode_fields(data: bytes) -> Any:
    return json.loads(data.decode("utf-8", "surrogatepass"))


def decode_order(data: bytes) -> CancelOrder:
    fields = decode_fields(data)
    return CancelOrder(fields["task_id"], Requester(**fields["requester"]))


def _encode_json(value: Any) -> bytes:
    return jsontext.encode(value, "surrogatepass")


class _Writer:
    """Builds one record: JSON, then any raw bytes, which so need no base64."""

    def __init__(self) -> None:
        self._attachments: list[bytes | bytearray] = []
        self._attached = 0

    def close(self, **fields: Any) -> bytes:
        text = _encode_json({"format": FORMAT, **fields})
        return b"".join([text, b"\0", *self._attachments]) if self._attachments else text

    def content(self, content: Content) -> dict[str, Any]:
        files = [[f.name, f.mime_type, self.value(f.content), f.uri] for f in content.files]
        return {"text": content.text, "data": self.value(content.data), "files": files}

    def value(self, value: Any) -> Any:
        try:
            return self._tagged(value)
        except RecursionError:
            raise TaskError("The data is nested too deeply to be stored.") from None

    def _tagged(self, value: Any) -> Any:
        """Wraps whatever plain JSON would refuse or change as {"$": [kind, ...]}."""
        if value is None or isinstance(value, str):
            return value
        if isinstance(value, dict):
            if "$" not in value and all(isinstance(key, str) for key in value):
                return dict(zip(value, map(self._tagged, value.values()), strict=True))
            return {"$": ["map", *([self._tagged(k), self._tagged(v)] for k, v in value.items())]}
        if isinstance(value, list):
            return list(map(self._tagged, value))
        if isinstance(value, int):
            return value if value.bit_length() <= 64 else {"$": ["int", hex(value)]}
        if isinstance(value, float):
            return value if math.isfinite(value) else {"$": ["float", str(value)]}
        if isinstance(value, tuple):
            return {"$": ["tuple", *map(self._tagged, value)]}
        if isinstance(value, bytes | bytearray):
            self._attachments.append(value)
            self._attached += len(value)
            return {"$": ["bytes", self._attached - len(value), len(value)]}
        raise TaskError(f"A value of type {type(value).__name__} cannot be stored. Use JSON types.")


def _read(data: bytes) -> Any:
    text, _, attachments = data.partition(b"\0")

    def untagged(item: dict[str, Any]) -> Any:
        match item.get("$"):
            case None:
                return item
            case ["map", *pairs]:
                return dict(pairs)
            case ["int", digits]:
                return int(digits, 16)
            case ["float", name]:
                return float(name)
            case ["tuple", *items]:
                return tuple(items)
            case ["bytes", start, length]:
                return attachments[start : start + length]
        raise ValueError("A stored record holds a kind of value that this release does not know.")

    fields = json.loads(text.decode("utf-8", "surrogatepass"), object_hook=untagged)
    if fields["format"] != FORMAT:
        raise ValueError(f"A stored record has format {fields['format']}. Upgrade this agent.")
    return fields


def _identity(fields: dict[str, Any]) -> Identity:
    return Identity(*(fields[name] for name in Identity.__match_args__))


def _content(fields: dict[str, Any]) -> Content:
    return Content(fields["text"], fields["data"], [File(*file) for file in fields["files"]])

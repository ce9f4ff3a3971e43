"""Turns without their files' bytes. A record keeps those after its JSON and a zero byte."""

from typing import Literal, NamedTuple

from ..tasks import TurnRecord
from .codec import decode_fields, decode_turn

Record = Literal["request", "outcome"]


class Span(NamedTuple):
    """Where a file's bytes lie."""

    turn_id: str
    record: Record
    start: int
    size: int


class Outline(NamedTuple):
    turn: TurnRecord  # whose files are empty
    # One for each file. It is None for a file that is only an address.
    uploads: list[Span | None]
    replies: list[Span | None]


def decode_outline(request: bytes, outcome: bytes | None, attempts: int) -> Outline:
    """Takes the JSON of each record."""
    turn = decode_turn(request, outcome, attempts)
    turn_id = turn.request.turn_id
    replies = _spans(outcome, turn_id, "outcome") if outcome else []
    return Outline(turn, _spans(request, turn_id, "request"), replies)


def _spans(text: bytes, turn_id: str, record: Record) -> list[Span | None]:
    places = (held and held["$"] for _, _, held, _ in decode_fields(text)["content"]["files"])
    return [each and Span(turn_id, record, len(text) + 1 + each[1], each[2]) for each in places]

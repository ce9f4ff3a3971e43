"""Short, masked texts for a graph's values and errors. A large value costs no more than a small."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from itertools import takewhile
from pathlib import PurePath
from traceback import TracebackException
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage
from langgraph.types import Command
from pydantic import BaseModel

from ...agent.importing import _keep_user_frames
from ...auth.masking import mask, mask_text
from ...jsontext import dump

MAX_EXCERPT = 200  # characters
MAX_TRACEBACK = 4000
_MASKED_LENGTH = 1000  # more is masked than is kept, since a secret's name may come after it


def excerpt(value: Any) -> str:
    try:
        masked = mask(_Sampler().sample(value), _MASKED_LENGTH)
        return mask_text(masked if isinstance(masked, str) else dump(masked), MAX_EXCERPT)
    except Exception:  # reading a value runs the user's code, and must not fail the step
        return f"<{type(value).__name__}>"


def traceback_of(error: BaseException) -> str:
    """With only the user's frames. A long one loses its middle."""
    report = TracebackException.from_exception(error, lookup_lines=False)
    _keep_user_frames(report)
    text = "\n".join(mask_text(part.rstrip("\n"), _MASKED_LENGTH) for part in report.format())
    half = MAX_TRACEBACK // 2
    return text if len(text) <= MAX_TRACEBACK else f"{text[:half]}\n…\n{text[-half:]}"


class _Sampler:
    """Gives the start of a value as JSON. An opaque object may hold a secret, so shows its type."""

    def __init__(self) -> None:
        self._room = 3 * MAX_EXCERPT

    def sample(self, value: Any) -> Any:
        self._room -= 4
        match value:
            case str():
                self._room -= min(len(value), MAX_EXCERPT)
                return value
            case None | int() | float():
                return value
            case date() | Decimal() | Enum() | PurePath() | UUID():
                return self.sample(str(value))
            case BaseException():
                return self.sample(f"{type(value).__name__}: {value}")
            case BaseMessage():
                calls = [call["name"] for call in getattr(value, "tool_calls", ())]
                return self.sample({value.type: value.text} | ({"calls": calls} if calls else {}))
            case Mapping():
                items = takewhile(self._has_room, value.items())
                return {str(self.sample(key))[:MAX_EXCERPT]: self.sample(v) for key, v in items}
            case [_, *_, BaseMessage() | {"role": _}]:  # often the whole history, so show its end
                return [f"{len(value) - 1} more", self.sample(value[-1])]
            case list() | tuple() | set() | frozenset():
                return [self.sample(each) for each in takewhile(self._has_room, value)]
            case BaseModel():
                names = [name for name, field in type(value).model_fields.items() if field.repr]
            case Command(update=dict(update)):  # a tool's, whose node shows the other keys
                return self.sample(update.get("messages"))
            # LangGraph's runtimes have a stream writer, and their context is never stored.
            case _ if is_dataclass(value) and not hasattr(value, "stream_writer"):
                names = [field.name for field in fields(value) if field.repr]
            case _:
                return f"<{type(value).__name__}>"
        return self.sample({name: v for name in names if (v := getattr(value, name)) is not None})

    def _has_room(self, _: Any) -> bool:
        return self._room > 0

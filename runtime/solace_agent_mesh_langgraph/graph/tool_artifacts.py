"""What a checkpoint cannot hold, such as a DataFrame, is named, or dropped from an artifact."""

import copy
from collections import deque
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send
from pydantic import BaseModel

_MAX_DEPTH = 16  # an artifact, or the state around it, may contain itself


def without_unstorable(value: Any, serde: SerializerProtocol, depth: int = 0) -> Any:
    """A copy, since the running graph keeps its artifacts. With none to drop, `value` itself."""

    def clean(parts: dict[Any, Any]) -> dict[Any, Any]:
        """The parts that had to change."""
        cleaned = {key: without_unstorable(part, serde, depth + 1) for key, part in parts.items()}
        return {key: part for key, part in cleaned.items() if part is not parts[key]}

    if isinstance(value, ToolMessage) and value.artifact is not None:
        kept = _storable_part(value.artifact, serde)
        return value if kept is value.artifact else value.model_copy(update={"artifact": kept})
    if isinstance(value, str | BaseMessage | type) or depth > _MAX_DEPTH:
        return value
    if isinstance(value, dict):
        return value | changed if (changed := clean(value)) else value
    if isinstance(value, list | tuple | deque):
        if not (changed := clean(dict(enumerate(value)))):
            return value
        items = [changed.get(index, each) for index, each in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    if changed := clean({name: getattr(value, name) for name in _attributes(value)}):
        value = copy.copy(value)
        for name, part in changed.items():
            object.__setattr__(value, name, part)  # which a frozen class allows too
    return value


def explain_unstorable(values: Iterable[tuple[str, Any]], serde: SerializerProtocol) -> str:
    """Names the first key that cannot be stored, and the type at fault. Empty if there is none."""
    path: list[str] = []
    kind = ""
    for _ in range(_MAX_DEPTH):
        if not (found := next((each for each in values if not _is_storable(each[1], serde)), None)):
            break
        key, value = found
        path, kind = [*path, key], type(value).__name__
        if isinstance(value, list | tuple | set | deque):
            values = [("", each) for each in value]
        else:
            named = {name: getattr(value, name) for name in _attributes(value)}
            values = (value if isinstance(value, dict) else named).items()
    name = next((str(key) for key in path if key not in ("", "arg") and str(key)[:2] != "__"), "")
    return kind and (
        f"{f'The state key `{name}`' if name else 'A result'} holds a value of type `{kind}`, "
        "which cannot be stored. Keep plain data there, and such objects outside the state."
    )


def _attributes(value: Any) -> list[str]:
    if isinstance(value, BaseModel):
        return list(type(value).model_fields)
    if is_dataclass(value):
        return [field.name for field in fields(value)]
    return ["arg"] if isinstance(value, Send) else []


def _storable_part(artifact: Any, serde: SerializerProtocol) -> Any:
    if _is_storable(artifact, serde):
        return artifact
    if isinstance(artifact, dict):
        kept = {key: part if _is_storable(part, serde) else None for key, part in artifact.items()}
        return kept if _is_storable(kept, serde) else None
    return None


def _is_storable(artifact: Any, serde: SerializerProtocol) -> bool:
    try:
        serde.dumps_typed(ToolMessage("", tool_call_id="", artifact=artifact))
    except TypeError:
        return False
    return True

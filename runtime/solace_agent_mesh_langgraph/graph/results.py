"""Tells the results that a task has left in the state from those of earlier tasks."""

import base64
from collections import Counter
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any
from zlib import crc32

from ..agent.definition import Agent
from ..jsontext import encode, jsonable
from ..protocol.media_types import type_of
from ..tasks import File
from .history import stored_messages
from .keys import result_keys

# A Deep Agent moves what is too large for its prompt into these.
_OWN_FOLDERS = {"blobs", "conversation_history", "large_tool_results"}


class Results:
    """`stale` has a digest of each value and file that was there before. Checkpoints carry it."""

    def __init__(self, agent: Agent, stale: Mapping[str, int] | None) -> None:
        graph = agent.graph
        self.stale = dict(stale or {})
        self.keys = result_keys(agent)
        self._has_files = "files" in graph.channels
        self.is_needed = bool(self.keys) or self._has_files
        # Early Deep Agents keep bare text there, which in another graph could mean anything.
        self._takes_text_files = "todos" in graph.channels
        self._is_new_task = stale is None
        self._start: Mapping[str, Any] = {}

    def start(self, values: Any, given: Any, *, is_new_turn: bool) -> None:
        """Files go out with each turn, and values until the task has ended. Input is no result."""
        states = [each for each in (values, given) if isinstance(each, Mapping)]
        self._start = {key: value for each in states for key, value in each.items()}
        if self._is_new_task:
            self.stale |= {key: _digest(value) for key, value in self._values(self._start).items()}
        for state in states if is_new_turn else ():
            self.stale |= {f"/{path}": _digest(file) for path, file in self._files(state).items()}

    def note(self, update: Any) -> None:
        """A value that is worked out again is new. One that a node only hands back is not."""
        written = update if isinstance(update, Mapping) else {}
        # A subgraph, or a node that returns its whole state, hands back the conversation too.
        had = stored_messages(self._start)
        is_whole = bool(had) and had[0] in stored_messages(written)
        for key, value in written.items():
            is_other = value is not self._start.get(key)
            if not isinstance(value, str):  # text alone is neither copied nor shared on the way
                is_other = not is_whole and (is_other or isinstance(value, int))
            if is_other:
                self.stale.pop(key, None)

    def values(self, state: Any) -> dict[str, Any]:
        found = self._values(state).items()
        return {k: v for k, v in found if k not in self.stale or self.stale[k] != _digest(v)}

    def files(self, state: Any) -> list[File]:
        found = self._files(state)
        paths = [path for path in found if self.stale.get(f"/{path}") != _digest(found[path])]
        names = Counter(PurePosixPath(path).name for path in found)
        return [_file(path, found[path], names) for path in paths]

    def _values(self, state: Any) -> dict[str, Any]:
        values = state if isinstance(state, Mapping) else {}
        return {key: values[key] for key in self.keys if values.get(key) is not None}

    def _files(self, state: Any) -> dict[str, Mapping[str, Any]]:
        stored = state.get("files") if self._has_files and isinstance(state, Mapping) else None
        found = {}
        for path, file in stored.items() if isinstance(stored, Mapping) else ():
            entry = {"content": file} if self._takes_text_files and isinstance(file, str) else file
            is_file = isinstance(entry, Mapping) and isinstance(entry.get("content"), str | list)
            if is_file and not _OWN_FOLDERS.intersection(PurePosixPath(str(path)).parent.parts):
                found[str(path)] = entry
        return found


def _digest(value: Any) -> int:
    return crc32(
        value.encode(errors="replace") if isinstance(value, str) else encode(jsonable(value))
    )


def _file(path: str, stored: Mapping[str, Any], names: Counter[str]) -> File:
    name = PurePosixPath(path).name
    name = name if names[name] == 1 else path.strip("/").replace("/", "_")
    text = stored["content"] if isinstance(stored["content"], str) else "\n".join(stored["content"])
    is_binary = stored.get("encoding") == "base64"
    mime_type = type_of(name, File.mime_type if is_binary else "text/plain")
    content = base64.b64decode(text) if is_binary else text.encode(errors="replace")
    return File(name, mime_type, content)

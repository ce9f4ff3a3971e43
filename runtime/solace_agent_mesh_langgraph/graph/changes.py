"""Finds the stored work and values that do not fit the graph after a new deployment.

LangGraph passes over both in silence: it skips a node that is gone, and loads an object whose
class is gone as a dict.
"""

import pkgutil
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

import ormsgpack
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send, StateSnapshot
from pydantic import BaseModel, ValidationError

from ..compat import EDGE_PREFIX, JOIN_PREFIX, TASKS
from .checkpointer import ThreadSaver

# In a checkpoint's metadata: the state keys that the graph had already lost when it wrote there.
RETIRED_KEYS = "sam_retired"


@dataclass(frozen=True)
class Misfit:
    what: str  # as the user is told
    channel: str = ""  # which has to be dropped, or it would fail every later turn


async def unfit_values(graph: Any, saver: ThreadSaver, latest: CheckpointTuple) -> list[Misfit]:
    """These would spoil any turn, not only one that resumes."""
    found = await _missing_classes(saver, latest)
    schema = graph.builder.state_schema if hasattr(graph, "builder") else None
    if not found and isinstance(schema, type) and issubclass(schema, BaseModel):
        stored = latest.checkpoint["channel_values"]
        try:
            schema.model_validate(
                {key: stored[key] for key in schema.model_fields if key in stored}
            )
        except ValidationError as error:
            keys = {str(each["loc"][0]) for each in error.errors() if each["loc"]} & stored.keys()
            found = [
                Misfit(f"the earlier type of `{schema.__name__}.{k}`", k) for k in sorted(keys)
            ]
    return found


async def unfit_steps(
    graph: Any, saver: ThreadSaver, saved: CheckpointTuple, state: StateSnapshot
) -> AsyncIterator[Misfit]:
    """What an unfinished run needs and the graph lacks, in its subgraphs too."""
    for misfit in (*_missing_nodes(graph, saved), *_renamed_keys(graph, saved)):
        yield misfit
    subgraphs = dict(graph.get_subgraphs())
    for task in state.tasks:
        if isinstance(task.state, StateSnapshot) and (
            inner := await saver.aget_tuple(task.state.config)
        ):
            for misfit in await _missing_classes(saver, inner):
                yield Misfit(misfit.what)
            async for misfit in unfit_steps(subgraphs[task.name], saver, inner, task.state):
                yield Misfit(misfit.what)


def triggers(saved: CheckpointTuple) -> set[str]:
    """The channels that say what runs next."""
    written = {*saved.checkpoint["channel_values"], *(w[1] for w in saved.pending_writes or ())}
    return {name for name in written if name.startswith((EDGE_PREFIX, JOIN_PREFIX, TASKS))}


def retired_keys(graph: Any, saved: CheckpointTuple) -> list[str]:
    stored = saved.checkpoint["channel_values"].keys() - triggers(saved)
    return sorted(stored - graph.channels.keys())


def _missing_nodes(graph: Any, saved: CheckpointTuple) -> Iterator[Misfit]:
    pending = (write[1:] for write in saved.pending_writes or ())
    for channel, value in (*saved.checkpoint["channel_values"].items(), *pending):
        nodes = []
        if channel == TASKS:
            sends = value if isinstance(value, list | tuple) else [value]
            nodes = [send.node for send in sends if isinstance(send, Send)]
        elif channel.startswith(EDGE_PREFIX):
            nodes = [channel.removeprefix(EDGE_PREFIX)]
        elif channel.startswith(JOIN_PREFIX) and value and channel not in graph.channels:
            sources, _, target = channel.removeprefix(JOIN_PREFIX).rpartition(":")
            yield Misfit(f"the edge from `{'` and `'.join(sources.split('+'))}` to `{target}`")
        yield from (Misfit(f"the node `{node}`") for node in nodes if node not in graph.nodes)


def _renamed_keys(graph: Any, saved: CheckpointTuple) -> Iterator[Misfit]:
    """A key that is gone was only removed, unless the graph has an empty one to take its place."""
    keys = graph.builder.channels.keys() if hasattr(graph, "builder") else set()
    if keys - saved.checkpoint["channel_versions"].keys():
        known: Any = saved.metadata.get(RETIRED_KEYS, ())
        lost = (key for key in retired_keys(graph, saved) if key not in known)
        yield from (Misfit(f"the state key `{key}`") for key in lost)


async def _missing_classes(saver: ThreadSaver, saved: CheckpointTuple) -> list[Misfit]:
    marked = await saver.with_serde(_ClassFinder(saver.serde)).aget_tuple(saved.config) or saved
    pending = (write[1:] for write in marked.pending_writes or ())
    return [
        # A message is whole enough with a dict in the place of its artifact.
        Misfit(each.what, "" if channel == "messages" else channel)
        for channel, value in (*marked.checkpoint["channel_values"].items(), *pending)
        for each in _marks_in(value)
    ]


class _ClassFinder:
    """Loads a value that holds a missing class as plain lists, with a `Misfit` in its place."""

    def __init__(self, serde: SerializerProtocol) -> None:
        self._serde = serde
        self.dumps_typed = serde.dumps_typed

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        if data[0] == "msgpack" and any(_marks_in(marked := self._unpack(data[1]))):
            return marked
        return self._serde.loads_typed(data)

    def _unpack(self, data: bytes) -> Any:
        return ormsgpack.unpackb(data, ext_hook=self._object, option=ormsgpack.OPT_NON_STR_KEYS)

    def _object(self, code: int, data: bytes) -> Any:
        match value := self._unpack(data):
            case [str(module), str(name), _, *_]:
                try:
                    pkgutil.resolve_name(f"{module}:{name}")
                except (ImportError, AttributeError):
                    return Misfit(f"the class `{module}.{name}`")
                except ValueError:  # no name of a class: a generic's, or an array's fields
                    pass
        return value


def _marks_in(value: Any) -> Iterator[Misfit]:
    if isinstance(value, Misfit):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _marks_in(each)

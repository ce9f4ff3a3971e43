"""Tells one deployment of a graph from the next, and finds stored work that no longer fits.

LangGraph passes over such work in silence: it skips a node that is gone, and loads an object whose
class is gone as a dict. The checks run only on a checkpoint that has another fingerprint.
"""

import dataclasses
import hashlib
import inspect
import pkgutil
import re
import sys
import sysconfig
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

import ormsgpack
from langgraph.channels import BinaryOperatorAggregate, LastValue
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send, StateSnapshot
from pydantic import BaseModel, ValidationError

from ..agent import inspection
from ..agent.definition import Graph
from . import shape
from .checkpointer import ThreadSaver
from .compat import EDGE_PREFIX, JOIN_PREFIX, STAND_INS, TASKS

# In a checkpoint's metadata: the state keys of the graph that wrote it, and of its subgraphs.
STATE_KEYS = "sam_keys"


def fingerprint(graph: Graph) -> str:
    """A digest of the graph's names and of the user's source files."""
    graphs = shape.with_subgraphs(graph)
    digests = []
    for file in {*_own_modules(), *(file for each in graphs for file in _node_files(each))}:
        with suppress(OSError):  # code that was typed in has no file
            digests.append(hashlib.sha256(Path(file).read_bytes()).digest())
    return _digest(graphs, sorted(digests))


def variant(original: str, graph: Graph) -> str:
    """The fingerprint of another graph from the same code. It reads no file."""
    return _digest(shape.with_subgraphs(graph), original)


def _digest(graphs: list[Graph], code: object) -> str:
    names = [(sorted(each.nodes), sorted(each.channels)) for each in graphs]
    return hashlib.sha256(ascii((names, code)).encode()).hexdigest()[:12]


def _own_modules() -> Iterator[str]:
    installed = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")]
    others = (*installed, str(Path(__file__).parents[1]))
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and not file.startswith(others):
            yield file


def _node_files(graph: Graph) -> Iterator[str]:
    """The files of the nodes and tools, which count even if the project is an installed package."""
    for owner in (*(node.bound for node in graph.nodes.values()), *inspection.tools_in(graph)):
        for name in ("func", "afunc", "coroutine"):
            if inspect.isfunction(function := inspect.unwrap(vars(owner).get(name) or print)):
                yield function.__code__.co_filename


@dataclasses.dataclass(frozen=True)
class Misfit:
    what: str  # as the user is told
    channel: str = ""  # which has to be dropped, or it would fail every later turn


async def unfit_values(graph: Graph, saver: ThreadSaver, latest: CheckpointTuple) -> list[Misfit]:
    """The stored values that would fail any turn, not only one that resumes."""
    return await _unfit_classes(saver, latest) or [
        *invalid_fields(graph, latest),
        *_unfit_channels(graph, latest),
    ]


def invalid_fields(graph: Graph, saved: CheckpointTuple) -> list[Misfit]:
    """The stored values that a Pydantic state refuses."""
    builder = shape.builder_of(graph)
    schema: Any = builder and builder.state_schema
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        return []
    stored = {
        key: value
        for key, value in saved.checkpoint["channel_values"].items()
        if key in schema.model_fields
        and not isinstance(value, STAND_INS)
        and isinstance(graph.channels.get(key), LastValue | BinaryOperatorAggregate)
    }
    try:
        schema.model_validate(stored)
    except ValidationError as error:
        keys = {str(each["loc"][0]) for each in error.errors() if each["loc"]} & stored.keys()
        return [Misfit(f"the earlier type of `{schema.__name__}.{k}`", k) for k in sorted(keys)]
    return []


async def unfit_steps(
    graph: Graph, saver: ThreadSaver, saved: CheckpointTuple, state: StateSnapshot
) -> AsyncIterator[Misfit]:
    """What an unfinished run needs and the graph lacks, in its subgraphs too."""
    for misfit in (*_missing_nodes(graph, saved), *_renamed_keys(graph, saved)):
        yield misfit
    subgraphs: dict[str, Any] = dict(graph.get_subgraphs())
    for task in state.tasks:
        if isinstance(task.state, StateSnapshot) and (
            inner := await saver.aget_tuple(task.state.config)
        ):
            for misfit in await _unfit_classes(saver, inner):
                yield Misfit(misfit.what)
            async for misfit in unfit_steps(subgraphs[task.name], saver, inner, task.state):
                yield Misfit(misfit.what)


def triggers(saved: CheckpointTuple) -> set[str]:
    """The channels that say what runs next."""
    written = {*saved.checkpoint["channel_values"], *(w[1] for w in saved.pending_writes or ())}
    return {name for name in written if name.startswith((EDGE_PREFIX, JOIN_PREFIX, TASKS))}


def _written(saved: CheckpointTuple) -> list[tuple[str, Any]]:
    """Each channel with its value, and then the writes of the unfinished step."""
    pending = (write[1:] for write in saved.pending_writes or ())
    return [*saved.checkpoint["channel_values"].items(), *pending]


def _unfit_channels(graph: Graph, saved: CheckpointTuple) -> Iterator[Misfit]:
    for name, value in saved.checkpoint["channel_values"].items():
        channel: Any = graph.channels.get(name)
        try:
            if channel and name.startswith((EDGE_PREFIX, JOIN_PREFIX)):
                channel.from_checkpoint(value)  # `defer=True` changes how these are stored
            elif isinstance(channel, BinaryOperatorAggregate) and channel.is_available():
                empty = type(channel.get())()
                if not isinstance(value, (type(empty), *STAND_INS)):
                    channel.operator(value, empty)
        except Exception:
            kind = "type" if name in shape.state_keys(graph) else "`defer` setting"
            yield Misfit(f"the earlier {kind} of `{name.rpartition(':')[2]}`", name)


def _missing_nodes(graph: Graph, saved: CheckpointTuple) -> Iterator[Misfit]:
    for channel, value in _written(saved):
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


def _renamed_keys(graph: Graph, saved: CheckpointTuple) -> Iterator[Misfit]:
    """A key that is gone was only removed, unless the graph has a new one to take its place."""
    # Release 1.0 did not record the keys, so there any key with no value may be new.
    in_use = saved.checkpoint["channel_versions"].keys() - triggers(saved)
    recorded: Any = saved.metadata.get(STATE_KEYS, in_use)
    if shape.state_keys(graph) - set(recorded):
        lost = (key for key, _ in _written(saved) if key in recorded and key not in graph.channels)
        yield from (Misfit(f"the state key `{key}`") for key in lost)


async def _unfit_classes(saver: ThreadSaver, saved: CheckpointTuple) -> list[Misfit]:
    marked = await saver.with_serde(_ClassChecker(saver.serde)).aget_tuple(saved.config) or saved
    return [
        # The history is kept: a message is still usable with a dict in the place of its artifact.
        Misfit(each.what, "" if channel == "messages" else channel)
        for channel, value in _written(marked)
        for each in _misfits_in(value)
    ]


class _ClassChecker:
    """A serializer that puts a `Misfit` in the place of each object that cannot be rebuilt."""

    def __init__(self, serde: SerializerProtocol) -> None:
        self._serde = serde
        self.dumps_typed = serde.dumps_typed

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        if data[0] == "msgpack" and any(_misfits_in(marked := self._unpack(data[1]))):
            return marked
        return self._serde.loads_typed(data)

    def _unpack(self, data: bytes) -> Any:
        return ormsgpack.unpackb(data, ext_hook=self._object, option=ormsgpack.OPT_NON_STR_KEYS)

    def _object(self, code: int, data: bytes) -> Any:
        match value := self._unpack(data):
            case [str(module), str(name), stored, *_]:
                try:
                    if not _can_rebuild(pkgutil.resolve_name(f"{module}:{name}"), stored):
                        return Misfit(f"the earlier form of the class `{module}.{name}`")
                except (ImportError, AttributeError):
                    if not _is_local_class(module, name):
                        return Misfit(f"the class `{module}.{name}`")
                except ValueError:  # not a class's name: a generic's, or an array's fields
                    pass
        return value


def _can_rebuild(kind: Any, stored: Any) -> bool:
    """Whether the class still takes what is stored. If not, LangGraph loads None or half of it."""
    if not isinstance(kind, type):
        return True
    if issubclass(kind, BaseModel) and isinstance(stored, dict):
        fields = kind.model_fields.items()
        needed = (name for name, field in fields if field.is_required() and not field.exclude)
        return all(name in stored for name in needed)
    if dataclasses.is_dataclass(kind) and isinstance(stored, dict):
        declared = {field.name: field for field in dataclasses.fields(kind)}
        added = (field for name, field in declared.items() if name not in stored)
        is_required = (f.default is f.default_factory is dataclasses.MISSING for f in added)
        return stored.keys() <= declared.keys() and not any(is_required)
    if issubclass(kind, Enum) and isinstance(stored, str | int):
        try:
            kind(stored)
        except ValueError:
            return False
    return True


def _is_local_class(module: str, name: str) -> bool:
    """Whether it is made in a function or a class. Such a class never loaded, so is no change."""
    with suppress(KeyError, OSError, TypeError):
        made = rf"^[ \t]+class {name}\b|create_model\(\s*[\"']{name}[\"']"
        return bool(re.search(made, inspect.getsource(sys.modules[module]), re.MULTILINE))
    return False


def _misfits_in(value: Any) -> Iterator[Misfit]:
    if isinstance(value, Misfit):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _misfits_in(each)

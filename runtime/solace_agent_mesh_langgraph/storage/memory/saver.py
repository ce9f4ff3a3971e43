"""One thread's checkpoints in memory. With a saver each, no thread's cost depends on another."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver

# What Python spends on keys, tuples and dictionaries around the serialised values, in bytes.
_PER_THREAD = 1500
_PER_ENTRY = 450


@dataclass(slots=True)
class Checkpoints:
    """The tables of an `InMemorySaver`, which pass from one lease's saver to the next."""

    storage: defaultdict[str, Any] = field(default_factory=lambda: defaultdict(_namespaces))
    writes: defaultdict[Any, Any] = field(default_factory=lambda: defaultdict(dict))
    blobs: dict[Any, Any] = field(default_factory=dict)
    transcripts: dict[Any, Any] = field(default_factory=dict)
    transcript_entries: dict[Any, Any] = field(default_factory=dict)

    def prune(self, thread_id: str) -> None:
        """Drops what no later turn can read, without which a chat would grow quadratically."""
        namespaces = self.storage[thread_id]
        if sum(map(len, namespaces.values())) <= 1:
            return
        root = max(namespaces[""], default=None)
        kept_blobs: set[Any] = set()
        kept_whole: set[str] = set()
        for name, checkpoints in list(namespaces.items()):
            if not checkpoints:
                del namespaces[name]
                continue
            latest = max(checkpoints)
            checkpoint, metadata = map(InMemorySaver.serde.loads_typed, checkpoints[latest][:2])
            # Only the namespace of one subgraph call has a colon. It ends with the root's step.
            if ":" in name and metadata.get("parents", {}).get("") != root:
                del namespaces[name]
            elif "counters_since_delta_snapshot" in metadata:
                kept_whole.add(name)  # a DeltaChannel is rebuilt from its ancestors' writes
            else:
                namespaces[name] = {latest: checkpoints[latest]}
                versions = checkpoint["channel_versions"].items()
                kept_blobs.update((thread_id, name, *version) for version in versions)
        _keep(self.blobs, lambda key: key in kept_blobs or key[1] in kept_whole)
        _keep(self.writes, lambda key: key[2] in namespaces.get(key[1], ()))
        _keep(self.transcripts, lambda key: key[1] in namespaces)
        _keep(self.transcript_entries, lambda key: key[1] in namespaces)

    def size(self) -> int:
        values = list(self.blobs.values())
        for namespaces in self.storage.values():
            for checkpoints in namespaces.values():
                for checkpoint, metadata, _ in checkpoints.values():
                    values += checkpoint, metadata
        for writes in self.writes.values():
            values += (write[2] for write in writes.values())
        for entries in self.transcript_entries.values():
            values += (entry[1] for entry in entries.values())
        return _PER_THREAD + _PER_ENTRY * len(values) + sum([len(data) for _, data in values])


class MemorySaver(InMemorySaver):
    """A lease's view of the checkpoints. `fence` raises once the lease has ended."""

    def __init__(self, checkpoints: Checkpoints, fence: Callable[[], None]) -> None:
        self.storage = checkpoints.storage
        self.writes = checkpoints.writes
        self.blobs = checkpoints.blobs
        self.transcripts = checkpoints.transcripts
        self.transcript_entries = checkpoints.transcript_entries
        self._fence = fence

    def put(self, *args: Any, **kwargs: Any) -> RunnableConfig:
        self._fence()
        return super().put(*args, **kwargs)

    def put_writes(self, *args: Any, **kwargs: Any) -> None:
        self._fence()
        super().put_writes(*args, **kwargs)

    def delete_thread(self, thread_id: str) -> None:
        self._fence()
        super().delete_thread(thread_id)


def _namespaces() -> defaultdict[str, Any]:
    return defaultdict(dict)


def _keep(table: dict[Any, Any], wanted: Callable[[Any], bool]) -> None:
    for key in [key for key in table if not wanted(key)]:
        del table[key]

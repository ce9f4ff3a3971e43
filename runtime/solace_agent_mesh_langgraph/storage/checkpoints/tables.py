"""What the checkpointer needs from a database: the rows of one thread."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

from ..chunks.format import Link

Serialised = tuple[str, bytes]  # the serialiser's type, and its bytes
Row = dict[str, Any]  # by column, with a value's `type` and `blob` among them
Chunks = Mapping[Link, bytes]  # each after those that it links to


class WriteRow(NamedTuple):
    """These sort in the order in which a step applies its writes."""

    task_path: str
    task_id: str
    idx: int
    channel: str
    type: str
    blob: bytes


class CheckpointRow(NamedTuple):
    namespace: str
    id: str
    parent_id: str | None
    checkpoint: Any  # JSON, with no channel values
    blobs: dict[str, Serialised]  # by channel
    writes: list[WriteRow]


class ThreadTables(Protocol):
    """A write stores its rows whole or not at all, and raises `LeaseLost` with no lease."""

    thread_id: str

    async def checkpoint(self, namespace: str, checkpoint_id: str | None) -> CheckpointRow | None:
        """With no id, the latest."""

    async def checkpoints(
        self, namespace: str | None, checkpoint_id: str | None, before: str | None
    ) -> list[CheckpointRow]:
        """A page of those that were written before the id `before`, the latest first."""

    async def delta_history(
        self, namespace: str, checkpoint_id: str | None, channel: str
    ) -> list[tuple[Serialised | None, list[WriteRow]]]:
        """The channel's value and writes in each of a checkpoint's ancestors, oldest first.

        It goes back to the nearest ancestor that holds a value.
        """

    async def versions(self, namespace: str, channel: str) -> dict[str, Serialised]: ...

    async def follow(self, links: Collection[Link]) -> dict[bytes, bytes | None]:
        """The chunk or the uploaded file that each link stands for."""

    async def present(self, links: Collection[Link]) -> list[bytes]:
        """Those whose chunks are stored."""

    async def put_checkpoint(
        self,
        namespace: str,
        checkpoint_id: str,
        parent_id: str | None,
        checkpoint: str,
        metadata: str,
        blobs: list[Row],
        chunks: Chunks,
    ) -> None:
        """`checkpoint` and `metadata` are JSON. A blob has a `channel` and a `version`."""

    async def put_writes(
        self,
        namespace: str,
        checkpoint_id: str | None,
        task_id: str,
        task_path: str,
        writes: list[Row],
        chunks: Chunks,
    ) -> None:
        """A write has a `channel` and an `idx`. Only one with a negative `idx` replaces another."""

    async def clear(self) -> None: ...

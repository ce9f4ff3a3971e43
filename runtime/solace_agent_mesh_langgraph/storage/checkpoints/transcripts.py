"""The entries of LangGraph's `TranscriptChannel`, kept among the channels' values.

A transcript is a channel of its own there. Each version is an entry's position, and version 0
says from which transcript it forked, and where.
"""

from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from ...graph import compat
from .values import ThreadValues

TRANSCRIPT_PREFIX = "sam_transcript:"


class Transcripts:
    def __init__(self, values: ThreadValues) -> None:
        self._values = values
        # Each transcript's last position, and the checkpoint that wrote it, under this lease.
        self._heads: dict[tuple[str, str], tuple[int, str]] = {}

    def blobs(
        self, namespace: str, checkpoint_id: str, write: compat.TranscriptWrite
    ) -> list[tuple[dict[str, Any], Any]]:
        if write.entries:
            key = namespace, write.transcript_id
            head, writer = self._heads.get(key, (0, checkpoint_id))
            if write.base < head and writer != checkpoint_id:  # LangGraph then forks
                raise compat.TranscriptConflictError(
                    f"transcript {write.transcript_id} has moved on"
                )
            self._heads[key] = write.head, checkpoint_id
        values = {entry.seq: [entry.message_id, entry.value] for entry in write.entries}
        if write.parent_transcript_id is not None:
            values[0] = [write.parent_transcript_id, write.fork_seq]
        channel = TRANSCRIPT_PREFIX + write.transcript_id
        return [({"channel": channel, "version": seq}, value) for seq, value in values.items()]

    async def read(
        self, namespace: str, ref: compat.TranscriptRef, serde: SerializerProtocol
    ) -> compat.Transcript:
        entries: list[compat.TranscriptEntry] = []
        has_later_entries = False
        transcript_id, head = ref
        while True:
            channel = TRANSCRIPT_PREFIX + transcript_id
            rows = await self._values.tables.versions(namespace, channel)
            if transcript_id == ref.transcript_id:
                has_later_entries = any(int(seq) > head for seq in rows)
            stored = {int(seq): value for seq, value in rows.items() if int(seq) <= head}
            loaded = await self._values.read(serde, list(stored.values()))
            values = dict(zip(stored, loaded, strict=True))
            fork = values.pop(0, None)
            entries += [compat.TranscriptEntry(seq, *value) for seq, value in values.items()]
            if fork is None:
                break
            transcript_id, head = fork[0], min(head, fork[1])
        if len(entries) != ref.head:
            raise ValueError(f"transcript {ref.transcript_id} lacks some of its {ref.head} entries")
        entries.sort(key=lambda entry: entry.seq)
        return compat.Transcript(ref.transcript_id, entries, has_later_entries)

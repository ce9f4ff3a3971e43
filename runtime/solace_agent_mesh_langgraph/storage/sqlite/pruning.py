"""Drops the checkpoints and chunks that no later turn can read."""

import json
from sqlite3 import Connection

from ..checkpoints.transcripts import TRANSCRIPT_PREFIX
from ..chunks.format import TYPE_PREFIX, links_in

_SMALLEST_SWEEP = 16_000  # bytes

# SQLite takes the other columns from the row that has the maximum.
_LATEST = """SELECT namespace, max(number), id, metadata FROM checkpoints
    WHERE thread = ? GROUP BY namespace ORDER BY namespace"""
_HERE = "thread = ?1 AND namespace = ?2"
# Older checkpoints are asked too, since a changed graph no longer counts a former DeltaChannel.
_DELTA_CHANNELS = f"""SELECT DISTINCT key
    FROM checkpoints, json_each(metadata, '$.counters_since_delta_snapshot') WHERE {_HERE}"""
# Goes back from the checkpoint ?3 for as long as the channel ?4 has a version but no value.
_SNAPSHOT = f"""WITH RECURSIVE chain (number, parent_id, checkpoint) AS (
        SELECT number, parent_id, checkpoint FROM checkpoints WHERE number = ?3
        UNION ALL SELECT parent.number, parent.parent_id, parent.checkpoint FROM chain
        CROSS JOIN json_each(chain.checkpoint, '$.channel_versions') v ON v.key = ?4
        CROSS JOIN checkpoints parent ON {_HERE} AND parent.id = chain.parent_id
        WHERE NOT EXISTS (
            SELECT 1 FROM blobs WHERE {_HERE} AND channel = ?4 AND version = CAST(v.value AS TEXT))
    ) SELECT min(number) FROM chain"""
_DELETE_WRITES = f"""DELETE FROM writes WHERE {_HERE}
    AND checkpoint_id NOT IN (SELECT id FROM checkpoints WHERE {_HERE})"""
_DELETE_BLOBS = f"""DELETE FROM blobs WHERE {_HERE}
    AND channel NOT GLOB '{TRANSCRIPT_PREFIX}*' AND (channel, version) NOT IN (
        SELECT key, CAST(value AS TEXT)
        FROM checkpoints, json_each(checkpoint, '$.channel_versions') WHERE {_HERE})"""
# A conversation's threads are its own, and the branches that add a slash and an id to it.
THREADS = "(thread = ?1 OR thread > ?1 || '/' AND thread < ?1 || '0')"
_ROOTS = f"""SELECT blob FROM blobs WHERE {THREADS} AND type GLOB '{TYPE_PREFIX}*'
    UNION ALL SELECT blob FROM writes WHERE {THREADS} AND type GLOB '{TYPE_PREFIX}*'"""


def prune_thread(db: Connection, thread: str) -> None:
    """Keeps the latest checkpoint of the graph, and of each subgraph that can be resumed.

    A DeltaChannel is rebuilt from the writes since its snapshot, so those checkpoints stay too.
    """
    root = None
    for namespace, number, latest, metadata in db.execute(_LATEST, (thread,)).fetchall():
        root, here = root if namespace else latest, (thread, namespace)
        # Only the namespace of one call of a subgraph has a colon. It ends with the root's step.
        if ":" in namespace and json.loads(metadata).get("parents", {}).get("") != root:
            for table in ("checkpoints", "blobs", "writes"):
                db.execute(f"DELETE FROM {table} WHERE {_HERE}", here)
            continue
        snapshots = (
            db.execute(_SNAPSHOT, (*here, number, channel)).fetchone()[0]
            for (channel,) in db.execute(_DELTA_CHANNELS, here).fetchall()
        )
        older = f"DELETE FROM checkpoints WHERE {_HERE} AND number < ?3"
        if db.execute(older, (*here, min(snapshots, default=number))).rowcount:
            db.execute(_DELETE_WRITES, here)
            db.execute(_DELETE_BLOBS, here)


def sweep_chunks(db: Connection, conversation: str) -> None:
    """Looks only once the chunks have doubled, so that a long chat's turns cost no more."""
    key = (conversation,)
    [(swept, added)] = db.execute(
        "SELECT swept_bytes, added_bytes FROM conversations WHERE conversation = ?", key
    )
    if added < max(swept, _SMALLEST_SWEEP):
        return
    rows = db.execute("SELECT link, links, length(chunk) FROM chunks WHERE conversation = ?", key)
    unreached = {link: (links, size) for link, links, size in rows}
    pending, kept = [link for (blob,) in db.execute(_ROOTS, key) for link in links_in(blob)], 0
    while pending:
        links, size = unreached.pop(pending.pop(), (b"", 0))
        pending += links_in(links)
        kept += size
    db.executemany(
        "DELETE FROM chunks WHERE conversation = ? AND link = ?",
        ((conversation, link) for link in unreached),
    )
    db.execute(
        "UPDATE conversations SET swept_bytes = ?, added_bytes = 0 WHERE conversation = ?",
        (kept, conversation),
    )

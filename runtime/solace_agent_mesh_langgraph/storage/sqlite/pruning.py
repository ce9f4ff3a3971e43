"""Drops the checkpoints and chunks that no later turn can read."""

import json
from sqlite3 import Connection

from ..checkpoints.transcripts import TRANSCRIPT_PREFIX
from ..chunks.format import TYPE_PREFIX, links_in

_SMALLEST_SWEEP = 16_000  # bytes

# SQLite takes the other columns from the row that has the maximum.
_LATEST = """SELECT namespace, max(number), id, metadata, checkpoint FROM checkpoints
    WHERE thread = ? GROUP BY namespace ORDER BY namespace"""
_DELETE_BLOBS = f"""DELETE FROM blobs WHERE rowid IN (
    SELECT rowid FROM blobs WHERE thread = ?1 AND namespace = ?2
    AND channel NOT GLOB '{TRANSCRIPT_PREFIX}*' AND (channel, version) NOT IN (
        SELECT key, CAST(value AS TEXT) FROM json_each(?3, '$.channel_versions')))"""
# A conversation's threads are its own, and the branches that add a slash and an id to it.
THREADS = "(thread = ?1 OR thread > ?1 || '/' AND thread < ?1 || '0')"
_ROOTS = f"""SELECT blob FROM blobs WHERE {THREADS} AND type GLOB '{TYPE_PREFIX}*'
    UNION ALL SELECT blob FROM writes WHERE {THREADS} AND type GLOB '{TYPE_PREFIX}*'"""


def prune_thread(db: Connection, thread: str) -> None:
    """Keeps the latest checkpoint of the graph, and of each subgraph that can be resumed."""
    root = None
    for namespace, _, latest, text, checkpoint in db.execute(_LATEST, (thread,)).fetchall():
        root, metadata = root if namespace else latest, json.loads(text)
        here, keys = "WHERE thread = ?1 AND namespace = ?2", (thread, namespace)
        # Only the namespace of one call of a subgraph has a colon. It ends with the root's step.
        if ":" in namespace and metadata.get("parents", {}).get("") != root:
            for table in ("checkpoints", "blobs", "writes"):
                db.execute(f"DELETE FROM {table} {here}", keys)
        # A DeltaChannel is rebuilt from the writes of all the checkpoints since its snapshot.
        elif "counters_since_delta_snapshot" not in metadata:
            db.execute(f"DELETE FROM checkpoints {here} AND id <> ?3", (*keys, latest))
            db.execute(f"DELETE FROM writes {here} AND checkpoint_id <> ?3", (*keys, latest))
            db.execute(_DELETE_BLOBS, (*keys, checkpoint))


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

"""The changes to turns and conversations. Each runs inside one transaction."""

import time
from sqlite3 import Connection
from typing import NamedTuple

from ...tasks import Outcome, Request, key_segment
from .checkpoints import delete_thread
from .pruning import THREADS, prune_thread, sweep_chunks

RECORDS = """SELECT request, outcome, attempts
    FROM turns JOIN requests USING (number) LEFT JOIN outcomes USING (number)"""
# Without these hints, SQLite may read all the turns of a long chat to find the few that are open.
UNFINISHED, PAUSED = "turns INDEXED BY unfinished_turns", "turns INDEXED BY paused_turns"
_COLUMNS = "number, conversation, thread, state, begun, attempts, canceled, holder, lease"


class TurnRow(NamedTuple):
    number: int
    conversation: str
    thread: str
    state: str | None = None  # of its outcome
    begun: bool = False
    attempts: int = 0
    canceled: bool = False
    holder: int | None = None
    lease: int | None = None


def find(db: Connection, request: Request) -> TurnRow | None:
    row = db.execute(f"SELECT {_COLUMNS} FROM turns WHERE turn = ?", (request.turn_id,)).fetchone()
    return TurnRow(*row) if row else None


def begun_in(db: Connection, conversation: str) -> list[TurnRow]:
    """The turns that have run and not ended. A thread has at most one."""
    statement = (
        f"SELECT {_COLUMNS} FROM {UNFINISHED} WHERE conversation = ? AND state IS NULL AND begun"
    )
    return list(map(TurnRow._make, db.execute(statement, (conversation,))))


def add(db: Connection, request: Request, record: bytes, holder: int | None = None) -> TurnRow:
    use(db, request.conversation)
    names = request.turn_id, key_segment(request.origin), key_segment(request.task_id)
    number = db.execute(
        """INSERT INTO turns (turn, origin, task, conversation, thread, changed_at, holder)
        VALUES (?, ?, ?, ?, ?, ?, ?)""",
        (*names, request.conversation, request.thread, request.sent_at, holder),
    ).lastrowid
    assert number
    db.execute("INSERT INTO requests VALUES (?, ?)", (number, record))
    return TurnRow(number, request.conversation, request.thread)


def use(db: Connection, conversation: str) -> None:
    """Retention counts from here."""
    db.execute(
        """INSERT INTO conversations (conversation, used_at) VALUES (?1, ?2)
        ON CONFLICT (conversation) DO UPDATE SET used_at = ?2""",
        (conversation, time.time()),
    )


def end(db: Connection, turn: TurnRow, outcome: Outcome, record: bytes, paused: bool) -> None:
    use(db, turn.conversation)
    db.execute("INSERT INTO outcomes VALUES (?, ?)", (turn.number, record))
    db.execute(
        """UPDATE turns SET state = ?, changed_at = ?, paused = ?, holder = NULL, lease = NULL
        WHERE number = ?""",
        (outcome.state, outcome.ended_at, paused, turn.number),
    )


def finish(db: Connection, turn: TurnRow, outcome: Outcome, record: bytes) -> None:
    conversation, thread, is_paused = (
        turn.conversation,
        turn.thread,
        outcome.state == "input-required",
    )
    db.execute(
        f"UPDATE {PAUSED} SET paused = 0 WHERE conversation = ? AND paused AND thread = ?",
        (conversation, thread),
    )
    end(db, turn, outcome, record, is_paused)
    if thread != conversation and not is_paused:
        delete_thread(db, thread)
    if not begun_in(db, conversation):  # a running branch reads the conversation's own thread too
        for each in {conversation, thread}:
            prune_thread(db, each)
        sweep_chunks(db, conversation)


def release(db: Connection, holder: int, lease: int) -> None:
    db.execute(
        f"""UPDATE {UNFINISHED} SET attempts = attempts - 1, holder = NULL, lease = NULL
        WHERE state IS NULL AND holder = ? AND lease = ?""",
        (holder, lease),
    )


def erase(db: Connection, conversation: str) -> list[bytes] | None:
    """Gives its peer contexts, or None if there was no such conversation."""
    key, where = (conversation,), "WHERE conversation = ?"
    if not db.execute(f"DELETE FROM conversations {where}", key).rowcount:
        return None
    peers = db.execute(f"SELECT peer FROM peer_contexts {where} ORDER BY number", key).fetchall()
    for table in ("checkpoints", "blobs", "writes"):
        db.execute(f"DELETE FROM {table} WHERE {THREADS}", key)
    for table in ("requests", "outcomes"):
        db.execute(f"DELETE FROM {table} WHERE number IN (SELECT number FROM turns {where})", key)
    for table in ("turns", "chunks", "push_configs", "peer_contexts"):
        db.execute(f"DELETE FROM {table} {where}", key)
    return [peer for (peer,) in peers]

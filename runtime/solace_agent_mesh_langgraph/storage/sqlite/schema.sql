-- The current schema of an agent's file, which docs/contributing/storage-format.md describes. A new file gets all
-- of this. An older one gets its tables from migrations/, and then all from "Triggers" on.

-- One row. `holder` is a random number that the serving process draws as it starts.
CREATE TABLE agent (key TEXT NOT NULL, secret BLOB NOT NULL, holder INTEGER);

-- The two sizes tell when it pays to look for chunks that nothing links to.
CREATE TABLE conversations (
    conversation TEXT PRIMARY KEY,
    used_at REAL NOT NULL,
    swept_bytes INTEGER NOT NULL DEFAULT 0,
    added_bytes INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

-- A turn is in the hands of the process `holder`, which runs it if there is a `lease`.
-- It is `followed` once its task has a later turn.
CREATE TABLE turns (
    number INTEGER PRIMARY KEY,
    turn TEXT NOT NULL UNIQUE,
    origin TEXT NOT NULL,
    task TEXT NOT NULL,
    conversation TEXT NOT NULL,
    thread TEXT NOT NULL,
    changed_at REAL NOT NULL,
    state TEXT,
    attempts INTEGER NOT NULL DEFAULT 0,
    begun INTEGER NOT NULL DEFAULT 0,
    canceled INTEGER NOT NULL DEFAULT 0,
    paused INTEGER NOT NULL DEFAULT 0,
    holder INTEGER,
    lease INTEGER,
    followed INTEGER NOT NULL DEFAULT 0,
    caller TEXT AS (origin || '/' || substr(conversation, 1, instr(conversation, '/') - 1))
);
CREATE INDEX turns_by_task ON turns (task);
CREATE INDEX turns_by_conversation ON turns (conversation);
CREATE INDEX unfinished_turns ON turns (conversation) WHERE state IS NULL;
CREATE INDEX paused_turns ON turns (conversation) WHERE paused;
CREATE INDEX ended_tasks ON turns (caller, changed_at) WHERE state IS NOT NULL AND NOT followed;
CREATE INDEX ended_tasks_by_state ON turns (caller, state, changed_at)
    WHERE state IS NOT NULL AND NOT followed;

-- How many of a caller's tasks have an outcome of this state, in the `span` seconds from `start`.
CREATE TABLE task_counts (
    caller TEXT,
    span INTEGER,
    start INTEGER,
    state TEXT,
    tasks INTEGER NOT NULL,
    PRIMARY KEY (caller, span, start, state)
) WITHOUT ROWID;

-- Apart from their turns, since SQLite writes a whole row again to change one column.
CREATE TABLE requests (number INTEGER PRIMARY KEY, request BLOB NOT NULL);
CREATE TABLE outcomes (number INTEGER PRIMARY KEY, outcome BLOB NOT NULL);

CREATE TABLE push_configs (
    number INTEGER PRIMARY KEY,
    conversation TEXT NOT NULL,
    task BLOB NOT NULL,
    id BLOB NOT NULL,
    config BLOB NOT NULL,
    UNIQUE (conversation, task, id)
);

CREATE TABLE peer_contexts (
    number INTEGER PRIMARY KEY,
    conversation TEXT NOT NULL,
    peer BLOB NOT NULL,
    UNIQUE (conversation, peer)
);

-- An operator's cancel, for as long as the command waits.
CREATE TABLE cancels (id TEXT PRIMARY KEY, expires_at REAL NOT NULL, cancel BLOB NOT NULL);

-- `number` orders them. An id holds the time, and a clock can be set back.
CREATE TABLE checkpoints (
    number INTEGER PRIMARY KEY,
    thread TEXT NOT NULL,
    namespace TEXT NOT NULL,
    id TEXT NOT NULL,
    parent_id TEXT,
    metadata TEXT NOT NULL,
    checkpoint TEXT NOT NULL,
    UNIQUE (thread, namespace, id)
);
CREATE INDEX checkpoints_in_order ON checkpoints (thread, namespace);

CREATE TABLE blobs (
    thread TEXT,
    namespace TEXT,
    channel TEXT,
    version TEXT,
    type TEXT NOT NULL,
    blob BLOB NOT NULL,
    PRIMARY KEY (thread, namespace, channel, version)
) WITHOUT ROWID;

CREATE TABLE writes (
    thread TEXT,
    namespace TEXT,
    checkpoint_id TEXT,
    task_path TEXT NOT NULL,
    task_id TEXT,
    idx INTEGER,
    channel TEXT NOT NULL,
    type TEXT NOT NULL,
    blob BLOB NOT NULL,
    PRIMARY KEY (thread, namespace, checkpoint_id, task_id, idx)
) WITHOUT ROWID;

-- `links` repeats those of the chunk, so that a sweep reads no text.
CREATE TABLE chunks (
    conversation TEXT,
    link BLOB,
    links BLOB NOT NULL,
    chunk BLOB NOT NULL,
    PRIMARY KEY (conversation, link)
);

-- LangGraph's store. `prefix` is the namespace, with a period after each label.
CREATE TABLE items (
    prefix TEXT,
    key TEXT,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    ttl_minutes REAL,
    expires_at REAL,
    fields TEXT NOT NULL,
    vectors BLOB NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (prefix, key)
);
CREATE INDEX expiring_items ON items (expires_at) WHERE expires_at IS NOT NULL;

-- Written and emptied again, to learn whether a full disk has room.
CREATE TABLE trials (filling BLOB);

-- Triggers keep `followed` and `task_counts` right. Inserting into this view changes a count.
CREATE VIEW IF NOT EXISTS count_changes (caller, state, changed_at, change) AS
SELECT NULL, NULL, NULL, NULL;
CREATE TRIGGER IF NOT EXISTS change_count INSTEAD OF INSERT ON count_changes BEGIN
    INSERT INTO task_counts VALUES
        (new.caller, 60, CAST(new.changed_at AS INTEGER) / 60 * 60, new.state, new.change),
        (new.caller, 86400, CAST(new.changed_at AS INTEGER) / 86400 * 86400, new.state, new.change)
    ON CONFLICT (caller, span, start, state) DO UPDATE SET tasks = tasks + new.change;
END;

CREATE TRIGGER IF NOT EXISTS drop_empty_count AFTER UPDATE ON task_counts WHEN new.tasks = 0 BEGIN
    DELETE FROM task_counts
    WHERE caller = new.caller AND span = new.span AND start = new.start AND state = new.state;
END;

CREATE TRIGGER IF NOT EXISTS follow_earlier_turns AFTER INSERT ON turns BEGIN
    UPDATE turns SET followed = 1 WHERE task = new.task AND number < new.number
    AND NOT followed AND origin || conversation = new.origin || new.conversation;
END;

CREATE TRIGGER IF NOT EXISTS count_new_outcome AFTER UPDATE OF state, changed_at, followed ON turns
WHEN new.state IS NOT NULL AND NOT new.followed BEGIN
    INSERT INTO count_changes VALUES (new.caller, new.state, new.changed_at, 1);
END;

CREATE TRIGGER IF NOT EXISTS uncount_old_outcome AFTER UPDATE OF state, changed_at, followed ON turns
WHEN old.state IS NOT NULL AND NOT old.followed BEGIN
    INSERT INTO count_changes VALUES (old.caller, old.state, old.changed_at, -1);
END;

CREATE TRIGGER IF NOT EXISTS count_added_turn AFTER INSERT ON turns
WHEN new.state IS NOT NULL AND NOT new.followed BEGIN
    INSERT INTO count_changes VALUES (new.caller, new.state, new.changed_at, 1);
END;

CREATE TRIGGER IF NOT EXISTS uncount_deleted_turn AFTER DELETE ON turns
WHEN old.state IS NOT NULL AND NOT old.followed BEGIN
    INSERT INTO count_changes VALUES (old.caller, old.state, old.changed_at, -1);
END;

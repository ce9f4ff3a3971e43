-- The current schema, which docs/contributing/storage-format.md describes. A new database gets this whole file.
-- An older one gets its tables from migrations/, and then this file from "Functions" on.
-- LangGraph's own scripts make the tables `checkpoints`, `checkpoint_blobs` and `checkpoint_writes`.

-- Tables ------------------------------------------------------------------------------------------

-- Releases up to 1.1.0 left no comment, so schema.py tells their tables by its absence.
COMMENT ON TABLE sam_migrations IS 'Used only by agents whose search_path starts with this schema';
-- Release 1.0.0 cannot read chunks. This row stops its start.
INSERT INTO sam_migrations VALUES (5);

CREATE TABLE sam_replicas (
    replica text PRIMARY KEY,
    lease interval NOT NULL,
    seen_at timestamptz NOT NULL,
    reconnected_at timestamptz NOT NULL,
    is_outdated boolean NOT NULL DEFAULT false
);

-- `writes` is the number of the holder's last write. A standby that takes over may have had fewer.
CREATE TABLE sam_leases (
    thread_id text PRIMARY KEY,
    turn text NOT NULL,
    replica text NOT NULL,
    token bigint NOT NULL,
    writes bigint NOT NULL DEFAULT 0
);

CREATE TABLE sam_conversations (
    conversation text PRIMARY KEY,
    agent text NOT NULL,
    used_at timestamptz NOT NULL
);
CREATE INDEX sam_conversations_by_age ON sam_conversations (agent, used_at);

-- A turn is `followed` once its task has a later one.
CREATE TABLE sam_turns (
    turn text PRIMARY KEY,
    number bigint GENERATED ALWAYS AS IDENTITY,
    agent text NOT NULL,
    caller text NOT NULL,
    task text NOT NULL,
    conversation text NOT NULL,
    thread_id text NOT NULL,
    changed_at double precision NOT NULL,
    request bytea NOT NULL,
    outcome bytea,
    state text,
    attempts integer NOT NULL DEFAULT 0,
    begun boolean NOT NULL DEFAULT false,
    canceled boolean NOT NULL DEFAULT false,
    paused boolean NOT NULL DEFAULT false,
    accepted_by text,
    awaited_until timestamptz,
    ended_by text,
    followed boolean NOT NULL DEFAULT false,
    CHECK (split_part(caller, '/', 3) <> 'webhook') -- 1.0.0 stored push settings as such turns
);
CREATE INDEX sam_turns_by_caller ON sam_turns (caller, changed_at, number);
CREATE INDEX sam_turns_by_state ON sam_turns (caller, state, changed_at, number)
    WHERE state IS NOT NULL AND NOT followed;
CREATE INDEX sam_turns_by_task ON sam_turns (task);
CREATE INDEX sam_turns_by_conversation ON sam_turns (conversation);
CREATE INDEX sam_turns_paused ON sam_turns (conversation) WHERE paused;
CREATE INDEX sam_turns_unfinished ON sam_turns (thread_id) WHERE outcome IS NULL;

-- How many of a caller's tasks have an outcome of this state, in the `span` seconds from `start`.
-- `caller` is a SHA-256 digest. Several rows may share a period, and their `tasks` add up.
CREATE TABLE sam_task_counts (
    caller bytea,
    span integer,
    start bigint,
    state text,
    number bigint GENERATED ALWAYS AS IDENTITY,
    tasks bigint NOT NULL,
    PRIMARY KEY (caller, span, start, state, number)
);

-- Erased turns that some replica may still be running. When it finds its record gone, this tells it
-- that no failover has lost the turn, and so that it must not run the request again.
CREATE TABLE sam_erased_turns (
    turn text PRIMARY KEY,
    erased_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE sam_chunks (
    thread_id text,
    digest bytea,
    chunk bytea NOT NULL,
    PRIMARY KEY (thread_id, digest)
);

-- `task` and `id` are SHA-256 digests of the ids as JSON strings.
CREATE TABLE sam_push_configs (
    conversation text REFERENCES sam_conversations ON DELETE CASCADE,
    task bytea,
    id bytea,
    number bigint GENERATED ALWAYS AS IDENTITY,
    config bytea NOT NULL,
    PRIMARY KEY (conversation, task, id)
);

CREATE TABLE sam_peer_contexts (
    conversation text REFERENCES sam_conversations ON DELETE CASCADE,
    id bytea,
    number bigint GENERATED ALWAYS AS IDENTITY,
    peer bytea NOT NULL,
    PRIMARY KEY (conversation, id)
);

-- A replica's wish for the events of a task. `inbox` is its channel for NOTIFY. A watch need not
-- outlast a crash: it is made again, and then starts from the beginning.
CREATE UNLOGGED TABLE sam_watches (
    watch text PRIMARY KEY DEFAULT gen_random_uuid(),
    task text NOT NULL,
    inbox text NOT NULL,
    replica text NOT NULL REFERENCES sam_replicas ON DELETE CASCADE,
    UNIQUE (task, inbox)
);

-- Events on their way from the replica that runs a task to a replica that watches it.
CREATE UNLOGGED TABLE sam_events (
    watch text NOT NULL REFERENCES sam_watches ON DELETE CASCADE,
    turn text NOT NULL REFERENCES sam_turns ON DELETE CASCADE,
    number bigint GENERATED ALWAYS AS IDENTITY,
    events bytea NOT NULL
);
CREATE INDEX sam_events_by_watch ON sam_events (watch);
CREATE INDEX sam_events_by_turn ON sam_events (turn);

-- An operator's wish to cancel, which every replica of the agent reads. A task that waits on a
-- replica may have no record to mark. A row lasts only while the operator's command waits.
CREATE UNLOGGED TABLE sam_cancels (
    id text PRIMARY KEY,
    agent text NOT NULL,
    expires_at timestamptz NOT NULL DEFAULT now() + interval '1 minute',
    cancel bytea NOT NULL
);

-- The embedded databases that have been brought here. `holder` changes each time that one is served.
CREATE TABLE sam_moves (
    agent text,
    holder bigint,
    secret bytea NOT NULL,
    moved_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (agent, holder)
);

-- One random key for the ids that every replica must derive alike, and no caller may guess.
CREATE TABLE sam_secret AS
SELECT sha256(convert_to(gen_random_uuid()::text || gen_random_uuid(), 'UTF8')) AS secret;

-- Functions ---------------------------------------------------------------------------------------
--
-- Each is called as a statement of its own, and returns little, so that a frozen client cannot keep
-- the server waiting with a lock held. Replicas of 1.1.0 call them too, so their arguments stay.

-- Fails the statement of a replica that is too old for the tables. The error's class is one that
-- replicas wait out, so their requests get no reply, and go to other replicas.
CREATE OR REPLACE FUNCTION sam_check_schema(_known integer) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    required integer := (SELECT max(v) FROM sam_migrations);
BEGIN
    IF required > _known THEN
        RAISE 'the database has schema version %, and this release knows only up to %',
            required, _known USING ERRCODE = '55SAM';
    END IF;
    RETURN true;
END $$;

-- The advisory lock that every change to a conversation takes first.
CREATE OR REPLACE FUNCTION sam_lock_key(_conversation text) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$ SELECT hashtextextended(_conversation, 7561) $$;

-- Replicas ----------------------------------------------------------------------------------------

-- Whether `_asker` must leave the work of `_replica` alone. After an outage every replica looks
-- dead, so one that has only just got through gives the others time to do the same.
CREATE OR REPLACE FUNCTION sam_is_alive(_replica text, _asker text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (SELECT is_outdated FROM sam_replicas WHERE replica = _asker) THEN
        RAISE 'A later release has upgraded the tables. Upgrade this replica.';
    END IF;
    RETURN EXISTS (
        SELECT FROM sam_replicas other
        WHERE other.replica = _replica AND (
            other.seen_at + other.lease > now()
            OR NOT EXISTS (
                SELECT FROM sam_replicas asker
                WHERE asker.replica = _asker AND asker.replica <> _replica
                AND asker.seen_at + asker.lease / 2 > now()
                AND greatest(asker.reconnected_at, pg_postmaster_start_time())
                    + other.lease / 2 < now()
            )
        )
    );
END $$;

-- Shows that the replica lives, and gives the tokens of its leases. Those that it was granted
-- (up to `_issued`) and no longer knows of (`_known`) are released. Never waits for a writer.
CREATE OR REPLACE FUNCTION sam_beat(
    _replica text, _lease_seconds double precision, _issued bigint, _known bigint[]
)
RETURNS TABLE (held_token bigint, is_canceled boolean) LANGUAGE plpgsql AS $$
DECLARE
    forgotten sam_leases;
BEGIN
    INSERT INTO sam_replicas AS r
    VALUES (_replica, make_interval(secs => _lease_seconds), now(), '-infinity')
    ON CONFLICT (replica) DO UPDATE SET seen_at = now(), reconnected_at =
        CASE WHEN r.seen_at + r.lease / 2 < now() THEN now() ELSE r.reconnected_at END;
    FOR forgotten IN
        SELECT * FROM sam_leases
        WHERE replica = _replica AND token <= _issued AND token NOT IN (SELECT unnest(_known))
        FOR UPDATE SKIP LOCKED
    LOOP
        PERFORM sam_release(forgotten.thread_id, _replica, forgotten.token);
    END LOOP;
    RETURN QUERY SELECT l.token, (SELECT t.canceled FROM sam_turns t WHERE t.turn = l.turn)
    FROM sam_leases l WHERE l.replica = _replica;
END $$;

CREATE OR REPLACE FUNCTION sam_leave(_replica text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM sam_release(thread_id, replica, token) FROM sam_leases WHERE replica = _replica;
    DELETE FROM sam_replicas WHERE replica = _replica;
END $$;

-- How many more connections the server, the database and the role allow, less those that
-- heartbeats may need: two, and two for each replica that has lately fallen silent.
CREATE OR REPLACE FUNCTION sam_spare_connections() RETURNS bigint LANGUAGE sql AS $$
    SELECT least(
        current_setting('max_connections')::int
            - current_setting('superuser_reserved_connections')::int
            - coalesce(current_setting('reserved_connections', true)::int, 0) - count(*),
        (SELECT nullif(datconnlimit, -1) FROM pg_database WHERE datname = current_database())
            - count(*) FILTER (WHERE datname = current_database()),
        (SELECT nullif(rolconnlimit, -1) FROM pg_roles WHERE rolname = session_user)
            - count(*) FILTER (WHERE usename = session_user)
    ) - 2 - 2 * (
        SELECT count(*) FROM sam_replicas
        WHERE seen_at + lease / 4 < now() AND seen_at > now() - interval '5 minutes'
    )
    FROM pg_stat_activity WHERE datname IS NOT NULL AND usename IS NOT NULL
$$;

-- Writes what a turn would, and takes it back. It fails on a full disk, and waits for a locked table.
CREATE OR REPLACE FUNCTION sam_try_writing() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _key text := gen_random_uuid();
    _filling bytea := (SELECT string_agg(sha256(int4send(n)), '') FROM generate_series(1, 2000) n);
BEGIN
    INSERT INTO sam_turns (turn, agent, caller, task, conversation, thread_id, changed_at, request)
    VALUES (_key, _key, _key, _key, _key, _key, 0, _filling);
    INSERT INTO sam_leases VALUES (_key, _key, _key, 0);
    INSERT INTO sam_conversations VALUES (_key, _key, now());
    INSERT INTO sam_chunks VALUES (_key, '', _filling);
    INSERT INTO checkpoints (thread_id, checkpoint_id, checkpoint) VALUES (_key, _key, '{}');
    INSERT INTO checkpoint_blobs (thread_id, channel, version, type, blob)
    VALUES (_key, '', '', '', _filling);
    INSERT INTO checkpoint_writes (thread_id, checkpoint_id, task_id, idx, channel, blob)
    VALUES (_key, _key, _key, 0, '', _filling);
    IF to_regclass(quote_ident(current_schema()) || '.store') IS NOT NULL THEN
        INSERT INTO store (prefix, key, value) VALUES (_key, _key, to_jsonb(_filling));
    END IF;
    RAISE SQLSTATE 'SAM00';
EXCEPTION WHEN SQLSTATE 'SAM00' THEN
END $$;

-- Turns -------------------------------------------------------------------------------------------

-- Records the turn if it is new, and locks its conversation.
CREATE OR REPLACE FUNCTION sam_record(
    _keys json, _request bytea, _accepted_by text,
    OUT turn text, OUT thread_id text, OUT ended boolean, OUT same_request boolean
) LANGUAGE plpgsql AS $$
DECLARE
    new sam_turns := json_populate_record(NULL::sam_turns, _keys);
BEGIN
    PERFORM pg_advisory_xact_lock(sam_lock_key(new.conversation));
    turn := new.turn;
    SELECT t.thread_id, t.outcome IS NOT NULL, t.request = _request
    INTO thread_id, ended, same_request FROM sam_turns t WHERE t.turn = new.turn;
    IF NOT FOUND THEN
        INSERT INTO sam_turns
            (turn, agent, caller, task, conversation, thread_id, changed_at, request, accepted_by)
        VALUES (new.turn, new.agent, new.caller, new.task, new.conversation, new.thread_id,
            new.changed_at, _request, _accepted_by);
        thread_id := new.thread_id;
        ended := false;
        same_request := true;
    END IF;
END $$;

-- Leases the turn's thread if no live replica holds it. `result` is leased, busy or ended.
CREATE OR REPLACE FUNCTION sam_claim_turn(
    _keys json, _request bytea, _replica text, _token bigint,
    OUT result text, OUT leased_turn text, OUT same_request boolean, OUT attempt integer,
    OUT is_canceled boolean, OUT is_empty boolean
) LANGUAGE plpgsql AS $$
DECLARE
    asked record := sam_record(_keys, _request, NULL);
    held sam_leases;
BEGIN
    IF asked.ended THEN
        result := 'ended';
        RETURN;
    END IF;
    SELECT * INTO held FROM sam_leases WHERE thread_id = asked.thread_id;
    IF held.replica = _replica AND held.token = _token THEN
        -- The reply to this very claim was lost.
        SELECT turn, attempts, canceled INTO leased_turn, attempt, is_canceled
        FROM sam_turns WHERE turn = held.turn;
    ELSIF held.replica IS NOT NULL AND sam_is_alive(held.replica, _replica) THEN
        -- Keeps the turn from looking abandoned between two tries.
        UPDATE sam_turns SET awaited_until = now() + interval '2 s'
        WHERE turn = asked.turn AND NOT begun
        AND (awaited_until IS NULL OR awaited_until < now() + interval '1 s');
        result := 'busy';
        RETURN;
    ELSE
        SELECT turn INTO leased_turn FROM sam_turns
        WHERE thread_id = asked.thread_id AND outcome IS NULL AND begun;
        leased_turn := coalesce(leased_turn, asked.turn);
        -- Waits for a write that the last holder has under way, and shuts out its later ones.
        INSERT INTO sam_leases VALUES (asked.thread_id, leased_turn, _replica, _token)
        ON CONFLICT (thread_id)
        DO UPDATE SET turn = leased_turn, replica = _replica, token = _token, writes = 0;
        UPDATE sam_turns
        SET attempts = attempts + 1, begun = true, accepted_by = NULL, awaited_until = NULL
        WHERE turn = leased_turn RETURNING attempts, canceled INTO attempt, is_canceled;
    END IF;
    result := 'leased';
    same_request := leased_turn = asked.turn AND asked.same_request;
    is_empty := NOT EXISTS (SELECT FROM checkpoints WHERE thread_id = asked.thread_id);
END $$;

-- A replica of 1.0.0 claims by this name. An error would fail its request, so it is told to wait.
-- Its next sweep then fails in `sam_is_alive`, which makes it exit.
CREATE OR REPLACE FUNCTION sam_claim(
    _keys json, _request bytea, _replica text, _token bigint,
    OUT result text, OUT leased_turn text, OUT same_request boolean, OUT attempt integer,
    OUT is_canceled boolean, OUT is_empty boolean
) LANGUAGE plpgsql AS $$
DECLARE
    asked record := sam_record(_keys, _request, _replica);
BEGIN
    UPDATE sam_replicas SET is_outdated = true WHERE replica = _replica;
    UPDATE sam_turns SET accepted_by = _replica
    WHERE turn = asked.turn AND outcome IS NULL AND accepted_by IS NULL;
    result := CASE WHEN asked.ended THEN 'ended' ELSE 'busy' END;
END $$;

-- Stores an outcome. `_ended_by` lets a repeat know its own work.
CREATE OR REPLACE FUNCTION sam_end(
    _turn text, _outcome bytea, _state text, _ended_at double precision, _ended_by text,
    _paused boolean
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH ended AS (
        UPDATE sam_turns SET outcome = _outcome, state = _state, changed_at = _ended_at,
            ended_by = _ended_by, paused = _paused, accepted_by = NULL, awaited_until = NULL
        WHERE turn = _turn RETURNING conversation, agent
    )
    INSERT INTO sam_conversations SELECT conversation, agent, now() FROM ended
    ON CONFLICT (conversation) DO UPDATE SET used_at = now();
END $$;

-- Ends the lease and stores the outcome. False if the lease was lost.
CREATE OR REPLACE FUNCTION sam_finish(
    _thread_id text, _replica text, _token bigint, _turn text, _conversation text,
    _outcome bytea, _state text, _ended_at double precision, _is_branch boolean
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _ended_by text := _replica || '/' || _token;
BEGIN
    PERFORM pg_advisory_xact_lock(sam_lock_key(_conversation));
    DELETE FROM sam_leases WHERE thread_id = _thread_id AND replica = _replica AND token = _token;
    IF NOT FOUND THEN
        RETURN EXISTS (SELECT FROM sam_turns WHERE turn = _turn AND ended_by = _ended_by);
    END IF;
    UPDATE sam_turns SET paused = false
    WHERE conversation = _conversation AND paused AND thread_id = _thread_id;
    PERFORM sam_end(_turn, _outcome, _state, _ended_at, _ended_by, _state = 'input-required');
    IF _is_branch AND _state <> 'input-required' THEN
        PERFORM sam_delete_checkpoints(_thread_id);
    END IF;
    RETURN true;
END $$;

-- Gives an outcome to a turn that has never run.
CREATE OR REPLACE FUNCTION sam_settle(
    _keys json, _request bytea, _outcome bytea, _state text, _ended_at double precision,
    _ended_by text
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    asked record := sam_record(_keys, _request, NULL);
BEGIN
    IF asked.ended OR (SELECT begun FROM sam_turns WHERE turn = asked.turn) THEN
        RETURN EXISTS (SELECT FROM sam_turns WHERE turn = asked.turn AND ended_by = _ended_by);
    END IF;
    PERFORM sam_end(asked.turn, _outcome, _state, _ended_at, _ended_by, false);
    RETURN true;
END $$;

-- Ends the lease, and does not count the attempt.
CREATE OR REPLACE FUNCTION sam_release(_thread_id text, _replica text, _token bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH released AS (
        DELETE FROM sam_leases
        WHERE thread_id = _thread_id AND replica = _replica AND token = _token RETURNING turn
    )
    UPDATE sam_turns SET attempts = attempts - 1 WHERE turn = (SELECT turn FROM released);
END $$;

-- Lists of tasks ----------------------------------------------------------------------------------
--
-- Triggers keep `followed` and `sam_task_counts` right, whichever release changes the turns.

-- Adds `_change` to the counts of a day and of a minute. It merges the rows that no other writer
-- holds, and so never waits: one caller's turns would otherwise commit one after another.
CREATE OR REPLACE FUNCTION sam_count(_caller text, _state text, _at float8, _change bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _digest bytea := sha256(convert_to(_caller, 'UTF8'));
    _span integer;
    _start bigint;
BEGIN
    FOREACH _span IN ARRAY ARRAY[86400, 60] LOOP
        _start := floor(_at)::bigint / _span * _span;
        WITH merged AS (
            DELETE FROM sam_task_counts WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM sam_task_counts
                WHERE caller = _digest AND span = _span AND start = _start AND state = _state
                FOR UPDATE SKIP LOCKED
            )) RETURNING tasks
        )
        INSERT INTO sam_task_counts (caller, span, start, state, tasks)
        SELECT _digest, _span, _start, _state, total
        FROM (SELECT coalesce(sum(tasks), 0) + _change AS total FROM merged) summed WHERE total <> 0;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION sam_follow_earlier_turns() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- Joining the two keys leaves the planner only the index by task.
    UPDATE sam_turns SET followed = true WHERE task = new.task AND number < new.number
    AND NOT followed AND caller || conversation = new.caller || new.conversation;
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION sam_count_changed_turn() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF old.state IS NOT NULL AND NOT old.followed THEN
        PERFORM sam_count(old.caller, old.state, old.changed_at, -1);
    END IF;
    IF new.state IS NOT NULL AND NOT new.followed THEN
        PERFORM sam_count(new.caller, new.state, new.changed_at, 1);
    END IF;
    RETURN NULL;
END $$;

-- Runs once for a statement, which may add or delete thousands of turns.
CREATE OR REPLACE FUNCTION sam_count_turns() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'DELETE' THEN
        -- Deletions take turns, or two of them could leave rows behind that only cancel each other.
        PERFORM pg_advisory_xact_lock(sam_lock_key('counts of tasks'));
    END IF;
    PERFORM sam_count(caller, state, min(changed_at), count(*) * TG_ARGV[0]::int)
    FROM turns WHERE state IS NOT NULL AND NOT followed
    GROUP BY caller, state, floor(changed_at)::bigint / 60;
    RETURN NULL;
END $$;

DROP TRIGGER IF EXISTS sam_follow ON sam_turns;
CREATE TRIGGER sam_follow AFTER INSERT ON sam_turns
FOR EACH ROW EXECUTE FUNCTION sam_follow_earlier_turns();

DROP TRIGGER IF EXISTS sam_count_changed ON sam_turns;
CREATE TRIGGER sam_count_changed AFTER UPDATE OF state, changed_at, followed ON sam_turns
FOR EACH ROW EXECUTE FUNCTION sam_count_changed_turn();

DROP TRIGGER IF EXISTS sam_count_added ON sam_turns;
CREATE TRIGGER sam_count_added AFTER INSERT ON sam_turns REFERENCING NEW TABLE AS turns
EXECUTE FUNCTION sam_count_turns('1');

DROP TRIGGER IF EXISTS sam_count_deleted ON sam_turns;
CREATE TRIGGER sam_count_deleted AFTER DELETE ON sam_turns REFERENCING OLD TABLE AS turns
EXECUTE FUNCTION sam_count_turns('-1');

-- Checkpoints -------------------------------------------------------------------------------------

-- The fence: true if the lease stands, which it then does until the statement ends.
CREATE OR REPLACE FUNCTION sam_holds(_thread_id text, _replica text, _token bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM sam_leases
    WHERE thread_id = _thread_id AND replica = _replica AND token = _token FOR SHARE;
    RETURN FOUND;
END $$;

-- Counts the holder's write `_number`, and keeps its lease standing until the statement ends. False
-- if the lease is gone, or the database lacks the write `_acknowledged`, on which this may build.
CREATE OR REPLACE FUNCTION sam_count_write(
    _thread_id text, _replica text, _token bigint, _acknowledged bigint, _number bigint
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE sam_leases SET writes = _number
    WHERE thread_id = _thread_id AND replica = _replica AND token = _token
    AND writes BETWEEN _acknowledged AND _number;
    RETURN FOUND;
END $$;

-- In these two, each element of the JSON array names its slice of `_data`.
CREATE OR REPLACE FUNCTION sam_put_checkpoint(
    _thread_id text, _replica text, _token bigint, _ns text, _id text, _parent_id text,
    _checkpoint jsonb, _metadata jsonb, _blobs json, _data bytea
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT sam_holds(_thread_id, _replica, _token) THEN
        RETURN false;
    END IF;
    INSERT INTO checkpoint_blobs (thread_id, checkpoint_ns, channel, version, type, blob)
    SELECT _thread_id, _ns, channel, version, type, substr(_data, start + 1, size)
    FROM json_to_recordset(_blobs) AS (channel text, version text, type text, start int, size int)
    ON CONFLICT DO NOTHING;
    INSERT INTO checkpoints
        (thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, checkpoint, metadata)
    VALUES (_thread_id, _ns, _id, _parent_id, _checkpoint, _metadata)
    ON CONFLICT (thread_id, checkpoint_ns, checkpoint_id)
    DO UPDATE SET checkpoint = _checkpoint, metadata = _metadata;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION sam_put_writes(
    _thread_id text, _replica text, _token bigint, _ns text, _id text, _task_id text,
    _task_path text, _writes json, _data bytea
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT sam_holds(_thread_id, _replica, _token) THEN
        RETURN false;
    END IF;
    -- A negative index marks an error, an interrupt or its answer, of which the last one counts.
    INSERT INTO checkpoint_writes
        (thread_id, checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type, blob)
    SELECT _thread_id, _ns, _id, _task_id, _task_path, idx, channel, type,
        substr(_data, start + 1, size)
    FROM json_to_recordset(_writes) AS (idx int, channel text, type text, start int, size int)
    ON CONFLICT (thread_id, checkpoint_ns, checkpoint_id, task_id, idx)
    DO UPDATE SET type = excluded.type, blob = excluded.blob WHERE excluded.idx < 0;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION sam_put_chunks(_thread_id text, _chunks json, _data bytea) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO sam_chunks
    SELECT _thread_id, substr(sha256(chunk), 1, 16), chunk
    FROM json_to_recordset(_chunks) AS (start int, size int), substr(_data, start + 1, size) chunk
    ORDER BY 2 -- a repeated statement can overlap its first try, and must not deadlock with it
    ON CONFLICT DO NOTHING;
END $$;

-- These two also store new chunks.
CREATE OR REPLACE FUNCTION sam_put_checkpoint(
    _thread_id text, _replica text, _token bigint, _ns text, _id text, _parent_id text,
    _checkpoint jsonb, _metadata jsonb, _blobs json, _data bytea, _chunks json
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT sam_put_checkpoint(
        _thread_id, _replica, _token, _ns, _id, _parent_id, _checkpoint, _metadata, _blobs, _data
    ) THEN
        RETURN false;
    END IF;
    PERFORM sam_put_chunks(_thread_id, _chunks, _data);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION sam_put_writes(
    _thread_id text, _replica text, _token bigint, _ns text, _id text, _task_id text,
    _task_path text, _writes json, _data bytea, _chunks json
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT sam_put_writes(
        _thread_id, _replica, _token, _ns, _id, _task_id, _task_path, _writes, _data
    ) THEN
        RETURN false;
    END IF;
    PERFORM sam_put_chunks(_thread_id, _chunks, _data);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION sam_delete_checkpoints(_thread_id text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM checkpoints WHERE thread_id = _thread_id;
    DELETE FROM checkpoint_blobs WHERE thread_id = _thread_id;
    DELETE FROM checkpoint_writes WHERE thread_id = _thread_id;
    -- When a graph clears its own thread, its later writes and its branches still link to these.
    DELETE FROM sam_chunks
    WHERE thread_id = _thread_id AND NOT EXISTS (SELECT FROM sam_leases WHERE thread_id = _thread_id);
END $$;

CREATE OR REPLACE FUNCTION sam_clear_thread(_thread_id text, _replica text, _token bigint)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT sam_holds(_thread_id, _replica, _token) THEN
        RETURN false;
    END IF;
    PERFORM sam_delete_checkpoints(_thread_id);
    RETURN true;
END $$;

-- Chunks, whose bytes storage/chunks.py makes -----------------------------------------------------

-- The conversation's own thread, for it or for one of its branches.
CREATE OR REPLACE FUNCTION sam_main_thread(_thread_id text)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT array_to_string((string_to_array(_thread_id, '/'))[1:4], '/')
$$;

CREATE OR REPLACE FUNCTION sam_integer_at(_data bytea, _position integer) RETURNS integer
LANGUAGE sql IMMUTABLE AS $$
    SELECT (get_byte(_data, _position - 1) << 24) + (get_byte(_data, _position) << 16)
        + (get_byte(_data, _position + 1) << 8) + get_byte(_data, _position + 2)
$$;

-- The parts of a chunk, in order and each with its header.
CREATE OR REPLACE FUNCTION sam_parts(_chunk bytea)
RETURNS SETOF bytea LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    at integer := 1;
    size integer;
BEGIN
    _chunk := _chunk || ''::bytea; -- decompresses it once
    WHILE at <= length(_chunk) LOOP
        size := CASE chr(get_byte(_chunk, at - 1))
            WHEN 'L' THEN 5 + sam_integer_at(_chunk, at + 1) WHEN 'C' THEN 17 ELSE 57 END;
        RETURN NEXT substr(_chunk, at, size);
        at := at + size;
    END LOOP;
END $$;

-- The chunk or the uploaded file that a link stands for.
CREATE OR REPLACE FUNCTION sam_follow(_thread_id text, _link bytea) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF chr(get_byte(_link, 0)) = 'C' THEN
        RETURN coalesce(
            (SELECT chunk FROM sam_chunks WHERE thread_id = _thread_id AND digest = substr(_link, 2)),
            (SELECT chunk FROM sam_chunks
             WHERE thread_id = sam_main_thread(_thread_id) AND digest = substr(_link, 2))
        );
    END IF;
    RETURN (
        SELECT substr(request, sam_integer_at(_link, 34) + 1, sam_integer_at(_link, 38))
        FROM sam_turns WHERE turn = concat_ws('/', split_part(_thread_id, '/', 1),
            split_part(_thread_id, '/', 2), encode(substr(_link, 2, 32), 'escape'))
    );
END $$;

-- The links whose chunks are stored, for a holder that asks under its lease.
CREATE OR REPLACE FUNCTION sam_present(_thread_id text, _replica text, _token bigint, _links bytea)
RETURNS bytea[] LANGUAGE sql AS $$
    SELECT ARRAY(SELECT link FROM sam_parts(_links) link WHERE sam_follow(_thread_id, link) IS NOT NULL)
    WHERE sam_holds(_thread_id, _replica, _token)
$$;

-- The bytes that a chunk stands for, as the serialiser gave them.
CREATE OR REPLACE FUNCTION sam_join(_thread_id text, _chunk bytea) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part bytea;
    joined bytea[];
    data bytea;
BEGIN
    FOR part IN SELECT sam_parts(_chunk) LOOP
        data := CASE WHEN chr(get_byte(part, 0)) = 'L' THEN substr(part, 6)
            ELSE sam_follow(_thread_id, part) END;
        IF data IS NULL THEN
            RAISE 'Part of thread % has been deleted.', _thread_id;
        END IF;
        joined := array_append(joined, CASE chr(get_byte(part, 0))
            WHEN 'C' THEN sam_join(_thread_id, data)
            WHEN 'B' THEN convert_to(replace(encode(data, 'base64'), E'\n', ''), 'UTF8')
            ELSE data END);
    END LOOP;
    RETURN (SELECT string_agg(each, '' ORDER BY n) FROM unnest(joined) WITH ORDINALITY u (each, n));
END $$;

-- For reading a thread with LangGraph's own saver. Stores whole again the latest checkpoint of the
-- graph and of each live subgraph, transcripts, and the history of a DeltaChannel.
CREATE OR REPLACE FUNCTION sam_unchunk(_thread_id text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    root text := (
        SELECT max(checkpoint_id) FROM checkpoints WHERE thread_id = _thread_id AND checkpoint_ns = ''
    );
    latest checkpoints;
BEGIN
    FOR latest IN
        SELECT DISTINCT ON (checkpoint_ns) * FROM checkpoints WHERE thread_id = _thread_id
        AND (strpos(checkpoint_ns, ':') = 0 OR metadata -> 'parents' ->> '' = root)
        ORDER BY checkpoint_ns, checkpoint_id DESC
    LOOP
        UPDATE checkpoint_blobs SET type = substr(type, 12), blob = sam_join(_thread_id, blob)
        WHERE thread_id = _thread_id AND checkpoint_ns = latest.checkpoint_ns
        AND starts_with(type, 'sam_chunks:') AND (
            version = latest.checkpoint -> 'channel_versions' ->> channel
            OR starts_with(channel, 'sam_transcript:')
            OR latest.metadata -> 'counters_since_delta_snapshot' ? channel
        );
        UPDATE checkpoint_writes SET type = substr(type, 12), blob = sam_join(_thread_id, blob)
        WHERE thread_id = _thread_id AND checkpoint_ns = latest.checkpoint_ns
        AND starts_with(type, 'sam_chunks:') AND (
            checkpoint_id = latest.checkpoint_id
            OR latest.metadata -> 'counters_since_delta_snapshot' ? channel
        );
    END LOOP;
END $$;

-- Conversations -----------------------------------------------------------------------------------

-- Makes sure that retention knows of the conversation, and keeps other changes to it waiting.
CREATE OR REPLACE FUNCTION sam_open_conversation(_agent text, _conversation text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(sam_lock_key(_conversation));
    INSERT INTO sam_conversations VALUES (_conversation, _agent, now()) ON CONFLICT DO NOTHING;
END $$;

CREATE OR REPLACE FUNCTION sam_add_peer_context(_agent text, _conversation text, _peer bytea)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM sam_open_conversation(_agent, _conversation);
    INSERT INTO sam_peer_contexts (conversation, id, peer)
    VALUES (_conversation, sha256(_peer), _peer) ON CONFLICT DO NOTHING;
END $$;

-- A null `_config` deletes.
CREATE OR REPLACE FUNCTION sam_write_push_config(
    _conversation text, _task bytea, _id bytea, _config bytea
)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF _config IS NULL THEN
        DELETE FROM sam_push_configs
        WHERE conversation = _conversation AND task = sha256(_task) AND id = sha256(_id);
    ELSE
        INSERT INTO sam_push_configs (conversation, task, id, config)
        VALUES (_conversation, sha256(_task), sha256(_id), _config)
        ON CONFLICT (conversation, task, id) DO UPDATE SET config = _config;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION sam_set_push_config(
    _agent text, _conversation text, _task bytea, _id bytea, _config bytea
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM sam_open_conversation(_agent, _conversation);
    PERFORM sam_write_push_config(_conversation, _task, _id, _config);
END $$;

CREATE OR REPLACE FUNCTION sam_erase(_conversation text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _thread_id text;
BEGIN
    PERFORM pg_advisory_xact_lock(sam_lock_key(_conversation));
    -- The conversation's own thread can hold chunks though only its branches have had turns.
    FOR _thread_id IN
        SELECT thread_id FROM sam_turns WHERE conversation = _conversation UNION SELECT _conversation
    LOOP
        DELETE FROM sam_leases WHERE thread_id = _thread_id;
        PERFORM sam_delete_checkpoints(_thread_id);
    END LOOP;
    INSERT INTO sam_erased_turns SELECT turn FROM sam_turns
    WHERE conversation = _conversation AND (outcome IS NULL OR attempts > 1)
    ON CONFLICT (turn) DO UPDATE SET erased_at = now();
    DELETE FROM sam_erased_turns WHERE turn IN (
        SELECT turn FROM sam_erased_turns WHERE erased_at < now() - interval '7 days'
        FOR UPDATE SKIP LOCKED
    );
    DELETE FROM sam_turns WHERE conversation = _conversation;
    DELETE FROM sam_conversations WHERE conversation = _conversation;
END $$;

-- Erases nothing, and gives false, if there are more peer contexts than the caller has read.
CREATE OR REPLACE FUNCTION sam_erase(_conversation text, _peers_read integer) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(sam_lock_key(_conversation));
    IF (SELECT count(*) FROM sam_peer_contexts WHERE conversation = _conversation) > _peers_read THEN
        RETURN false;
    END IF;
    PERFORM sam_erase(_conversation);
    RETURN true;
END $$;

-- Erases one batch of old conversations, paused ones included, and gives their number.
CREATE OR REPLACE FUNCTION sam_expire_conversations(
    _agent text, _seconds double precision, _batch integer
)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    cutoff timestamptz := to_timestamp(greatest(0, extract(epoch FROM now()) - _seconds));
    old text;
    erased integer := 0;
BEGIN
    FOR old IN
        SELECT conversation FROM sam_conversations c WHERE agent = _agent AND used_at < cutoff
        AND NOT EXISTS (SELECT FROM sam_turns WHERE conversation = c.conversation AND outcome IS NULL)
        LIMIT _batch
    LOOP
        CONTINUE WHEN NOT pg_try_advisory_xact_lock(sam_lock_key(old));
        -- A turn may have arrived before the lock was taken.
        PERFORM FROM sam_conversations WHERE conversation = old AND used_at < cutoff
        AND NOT EXISTS (SELECT FROM sam_turns WHERE conversation = old AND outcome IS NULL);
        CONTINUE WHEN NOT FOUND;
        PERFORM sam_erase(old);
        erased := erased + 1;
    END LOOP;
    RETURN erased;
END $$;

-- Events between replicas -------------------------------------------------------------------------

-- The watches that other live replicas have on the turns that this one runs.
CREATE OR REPLACE FUNCTION sam_watches_on(_replica text) RETURNS TABLE (watch text, turn text)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT w.watch, l.turn FROM sam_leases l
    JOIN sam_turns t ON t.turn = l.turn
    JOIN sam_watches w ON w.task = t.task
    JOIN sam_replicas r ON r.replica = w.replica
    WHERE l.replica = _replica AND w.replica <> _replica AND r.seen_at + r.lease > now();
END $$;

-- Once the lease has ended, this only wakes the watcher, which then finds the outcome.
CREATE OR REPLACE FUNCTION sam_send_events(_replica text, _watch text, _turn text, _events bytea)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify(inbox, '') FROM sam_watches WHERE watch = _watch FOR KEY SHARE SKIP LOCKED;
    IF FOUND THEN
        INSERT INTO sam_events (watch, turn, events) SELECT _watch, _turn, _events
        FROM sam_turns t JOIN sam_leases l USING (thread_id, turn)
        WHERE t.turn = _turn AND l.replica = _replica;
    END IF;
END $$;

-- Makes `_tasks` the inbox's watches, all of them new if `_afresh`. Gives a row with the version
-- of each task, then the events that have come for them, and deletes those.
CREATE OR REPLACE FUNCTION sam_take_events(
    _replica text, _inbox text, _tasks text[], _afresh boolean
)
RETURNS TABLE (of_task text, version text, of_turn text, taken bytea) LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM sam_watches
    WHERE inbox = _inbox AND (_afresh OR task NOT IN (SELECT unnest(_tasks)));
    DELETE FROM sam_watches WHERE watch IN (
        SELECT watch FROM sam_watches JOIN sam_replicas USING (replica)
        WHERE seen_at + lease < now() AND replica <> _replica FOR UPDATE OF sam_watches SKIP LOCKED
    );
    INSERT INTO sam_watches (task, inbox, replica)
    SELECT unnest(_tasks), _inbox, _replica
    EXCEPT SELECT task, inbox, replica FROM sam_watches WHERE inbox = _inbox;
    RETURN QUERY SELECT wanted, (
        SELECT concat(count(outcome), bool_or(paused), count(*) > 0)
        FROM sam_turns WHERE task = wanted
    ), NULL::text, NULL::bytea FROM unnest(_tasks) wanted;
    RETURN QUERY WITH arrived AS (
        DELETE FROM sam_events e USING sam_watches w WHERE w.watch = e.watch AND w.inbox = _inbox
        RETURNING w.task, e.turn, e.events, e.number
    )
    SELECT task, NULL::text, turn, events FROM arrived ORDER BY number;
END $$;

-- All databases of one version have the same schema, whichever releases migrated them.
-- Each function is called as a statement of its own, and returns little, so that a frozen client
-- cannot keep the server waiting with a lock held.

-- Releases up to 1.1.0 left no comment, and schema.py tells their tables by that.
COMMENT ON TABLE sam_migrations IS 'Used only by agents whose search_path starts with this schema';

CREATE TABLE sam_replicas (
    replica text PRIMARY KEY,
    lease interval NOT NULL,
    seen_at timestamptz NOT NULL,
    reconnected_at timestamptz NOT NULL
);

CREATE TABLE sam_leases (
    thread_id text PRIMARY KEY,
    turn text NOT NULL,
    replica text NOT NULL,
    token bigint NOT NULL
);

CREATE TABLE sam_conversations (
    conversation text PRIMARY KEY,
    agent text NOT NULL,
    used_at timestamptz NOT NULL
);
CREATE INDEX sam_conversations_by_age ON sam_conversations (agent, used_at);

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
    ended_by text
);
CREATE INDEX sam_turns_by_caller ON sam_turns (caller);
CREATE INDEX sam_turns_by_task ON sam_turns (task);
CREATE INDEX sam_turns_by_conversation ON sam_turns (conversation);
CREATE INDEX sam_turns_paused ON sam_turns (conversation) WHERE paused;
CREATE INDEX sam_turns_unfinished ON sam_turns (thread_id) WHERE outcome IS NULL;

-- Whether `_asker` must leave the work of `_replica` alone. After an outage every replica looks
-- dead, so one that has only just got through gives the others time to do the same.
CREATE FUNCTION sam_is_alive(_replica text, _asker text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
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

CREATE FUNCTION sam_lock_key(_conversation text) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$ SELECT hashtextextended(_conversation, 7561) $$;

-- Gives the turn's row without its bytes, and keeps other changes to the conversation waiting.
CREATE FUNCTION sam_record(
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

CREATE FUNCTION sam_claim(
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
        ON CONFLICT (thread_id) DO UPDATE SET turn = leased_turn, replica = _replica, token = _token;
        UPDATE sam_turns
        SET attempts = attempts + 1, begun = true, accepted_by = NULL, awaited_until = NULL
        WHERE turn = leased_turn RETURNING attempts, canceled INTO attempt, is_canceled;
    END IF;
    result := 'leased';
    same_request := leased_turn = asked.turn AND asked.same_request;
    is_empty := NOT EXISTS (SELECT FROM checkpoints WHERE thread_id = asked.thread_id);
END $$;

CREATE FUNCTION sam_delete_checkpoints(_thread_id text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM checkpoints WHERE thread_id = _thread_id;
    DELETE FROM checkpoint_blobs WHERE thread_id = _thread_id;
    DELETE FROM checkpoint_writes WHERE thread_id = _thread_id;
END $$;

-- Stores an outcome. `_ended_by` lets a repeat know its own work.
CREATE FUNCTION sam_end(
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

CREATE FUNCTION sam_finish(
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

CREATE FUNCTION sam_settle(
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

CREATE FUNCTION sam_release(_thread_id text, _replica text, _token bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH released AS (
        DELETE FROM sam_leases
        WHERE thread_id = _thread_id AND replica = _replica AND token = _token RETURNING turn
    )
    UPDATE sam_turns SET attempts = attempts - 1 WHERE turn = (SELECT turn FROM released);
END $$;

-- Shows that the replica lives, and gives the tokens of its leases. Those that it was granted
-- (up to `_issued`) and no longer knows of (`_known`) are released. Never waits for a writer.
CREATE FUNCTION sam_beat(_replica text, _lease_seconds double precision, _issued bigint, _known bigint[])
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

CREATE FUNCTION sam_leave(_replica text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM sam_release(thread_id, replica, token) FROM sam_leases WHERE replica = _replica;
    DELETE FROM sam_replicas WHERE replica = _replica;
END $$;

-- The fence: true if the lease stands, which it then does until the statement ends.
CREATE FUNCTION sam_holds(_thread_id text, _replica text, _token bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM sam_leases
    WHERE thread_id = _thread_id AND replica = _replica AND token = _token FOR SHARE;
    RETURN FOUND;
END $$;

-- In these two, each element of the JSON array names its slice of `_data`.
CREATE FUNCTION sam_put_checkpoint(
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

CREATE FUNCTION sam_put_writes(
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

CREATE FUNCTION sam_clear_thread(_thread_id text, _replica text, _token bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT sam_holds(_thread_id, _replica, _token) THEN
        RETURN false;
    END IF;
    PERFORM sam_delete_checkpoints(_thread_id);
    RETURN true;
END $$;

CREATE FUNCTION sam_erase(_conversation text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _thread_id text;
BEGIN
    PERFORM pg_advisory_xact_lock(sam_lock_key(_conversation));
    FOR _thread_id IN SELECT DISTINCT thread_id FROM sam_turns WHERE conversation = _conversation
    LOOP
        DELETE FROM sam_leases WHERE thread_id = _thread_id;
        PERFORM sam_delete_checkpoints(_thread_id);
    END LOOP;
    DELETE FROM sam_turns WHERE conversation = _conversation;
    DELETE FROM sam_conversations WHERE conversation = _conversation;
END $$;

CREATE FUNCTION sam_is_waiting(_conversation text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM sam_turns WHERE conversation = _conversation AND (paused OR outcome IS NULL)
    );
END $$;

-- Erases one batch of old conversations, and gives their number.
CREATE FUNCTION sam_expire(_agent text, _seconds double precision, _batch integer) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    cutoff timestamptz := to_timestamp(greatest(0, extract(epoch FROM now()) - _seconds));
    old text;
    erased integer := 0;
BEGIN
    FOR old IN
        SELECT conversation FROM sam_conversations
        WHERE agent = _agent AND used_at < cutoff AND NOT sam_is_waiting(conversation)
        LIMIT _batch
    LOOP
        CONTINUE WHEN NOT pg_try_advisory_xact_lock(sam_lock_key(old));
        -- A turn may have arrived before the lock was taken.
        PERFORM FROM sam_conversations
        WHERE conversation = old AND used_at < cutoff AND NOT sam_is_waiting(old);
        CONTINUE WHEN NOT FOUND;
        PERFORM sam_erase(old);
        erased := erased + 1;
    END LOOP;
    RETURN erased;
END $$;

-- Counted writes, a trial write, and the end of sharing the tables with release 1.0.0.
-- No table of conversations gains a column: checkpoints stay in the order of their ids.

-- How many writes the holder has made. A standby that takes over may have had fewer.
ALTER TABLE sam_leases ADD writes bigint NOT NULL DEFAULT 0;
ALTER TABLE sam_replicas ADD is_outdated boolean NOT NULL DEFAULT false;

-- Counts the holder's write `_number`, and keeps its lease standing until the statement ends. False
-- if the lease is gone, or the database lacks the write `_acknowledged`, on which this may build.
CREATE FUNCTION sam_count_write(
    _thread_id text, _replica text, _token bigint, _acknowledged bigint, _number bigint
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE sam_leases SET writes = _number
    WHERE thread_id = _thread_id AND replica = _replica AND token = _token
    AND writes BETWEEN _acknowledged AND _number;
    RETURN FOUND;
END $$;

-- The links whose chunks are stored, for a holder that asks under its lease.
CREATE FUNCTION sam_present(_thread_id text, _replica text, _token bigint, _links bytea)
RETURNS bytea[] LANGUAGE sql AS $$
    SELECT ARRAY(SELECT link FROM sam_parts(_links) link WHERE sam_follow(_thread_id, link) IS NOT NULL)
    WHERE sam_holds(_thread_id, _replica, _token)
$$;

-- As before, but a new holder's count starts at 0.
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

-- Erased turns that some replica may still be running. When it finds its record gone, this tells it
-- that no failover has lost the turn, and so that it must not run the request again.
CREATE TABLE sam_erased_turns (
    turn text PRIMARY KEY,
    erased_at timestamptz NOT NULL DEFAULT now()
);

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

-- The embedded databases that have been brought here. `holder` changes each time that one is served.
CREATE TABLE sam_moves (
    agent text,
    holder bigint,
    secret bytea NOT NULL,
    moved_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (agent, holder)
);

-- Writes what a turn would, and takes it back. It fails on a full disk, and waits for a locked table.
CREATE FUNCTION sam_try_writing() RETURNS void LANGUAGE plpgsql AS $$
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

-- Fails the statement of a replica that is too old for the tables. The error's class is one that
-- replicas wait out, so their requests get no reply, and go to other replicas.
CREATE FUNCTION sam_check_schema(_known integer) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    required integer := (SELECT max(v) FROM sam_migrations);
BEGIN
    IF required > _known THEN
        RAISE 'the database has schema version %, and this release knows only up to %',
            required, _known USING ERRCODE = '55SAM';
    END IF;
    RETURN true;
END $$;

-- Release 1.0.0 (schema 1) cannot read chunks, and from now on refuses to start.
INSERT INTO sam_migrations VALUES (5);

-- One of its replicas that still runs claims by this name. An error would fail the request, so the
-- replica is told to wait. Its next sweep then fails in `sam_is_alive`, which makes it exit.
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

-- Its push settings are all in `sam_push_configs`, and it may store no more of them as turns.
DELETE FROM sam_turns WHERE split_part(caller, '/', 3) = 'webhook';
ALTER TABLE sam_turns ADD CHECK (split_part(caller, '/', 3) <> 'webhook') NOT VALID;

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

CREATE OR REPLACE FUNCTION sam_set_push_config(
    _agent text, _conversation text, _task bytea, _id bytea, _config bytea
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM sam_open_conversation(_agent, _conversation);
    PERFORM sam_write_push_config(_conversation, _task, _id, _config);
END $$;

DROP FUNCTION sam_webhook_turns, sam_between, sam_expire, sam_is_waiting;

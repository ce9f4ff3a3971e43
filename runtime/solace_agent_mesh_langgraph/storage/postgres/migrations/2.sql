-- Push settings and peer contexts. Both go when their conversation does, whichever release
-- erases it.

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

-- Makes sure that retention knows of the conversation, and keeps other changes to it waiting.
CREATE FUNCTION sam_open_conversation(_agent text, _conversation text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(sam_lock_key(_conversation));
    INSERT INTO sam_conversations VALUES (_conversation, _agent, now()) ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION sam_add_peer_context(_agent text, _conversation text, _peer bytea) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM sam_open_conversation(_agent, _conversation);
    INSERT INTO sam_peer_contexts (conversation, id, peer)
    VALUES (_conversation, sha256(_peer), _peer) ON CONFLICT DO NOTHING;
END $$;

-- Erases nothing, and gives false, if there are more peer contexts than the caller has read.
CREATE FUNCTION sam_erase(_conversation text, _peers_read integer) RETURNS boolean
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
CREATE FUNCTION sam_expire_conversations(_agent text, _seconds double precision, _batch integer)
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

-- A null `_config` deletes.
CREATE FUNCTION sam_write_push_config(_conversation text, _task bytea, _id bytea, _config bytea)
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

-- Schema 1 keeps each change to a task's push settings as a turn of the origin "webhook". Such a
-- request is cut as bytes, since Postgres refuses some of the text that JSON can hold. No marker
-- can occur inside a JSON string, where each quote has a backslash before it.
CREATE FUNCTION sam_between(_data bytea, _before bytea, _after bytea) RETURNS bytea
LANGUAGE sql IMMUTABLE AS $$
    SELECT substr(rest, 1, nullif(position(_after IN rest), 0) - 1)
    FROM substr(_data, position(_before IN _data) + length(_before)) rest
$$;

CREATE FUNCTION sam_webhook_turns(_conversation text)
RETURNS TABLE (turn text, task bytea, id bytea, config bytea) LANGUAGE sql STABLE AS $$
    SELECT turn, '"'::bytea || sam_between(request, '"task_id":"webhooks of ', ',"context_id":'),
        coalesce(kept_id, sam_between(request, ',"route":{"id":', '},"delegator":')),
        CASE WHEN kept_id IS NOT NULL THEN sam_between(request, ',"route":', ',"delegator":') END
    FROM sam_turns, sam_between(request, ',"route":{"id":', ',"url":') kept_id
    WHERE conversation = _conversation AND split_part(caller, '/', 3) = 'webhook' ORDER BY number
$$;

DO $$
DECLARE
    _conversation text;
BEGIN
    FOR _conversation IN
        SELECT DISTINCT conversation FROM sam_turns WHERE split_part(caller, '/', 3) = 'webhook'
    LOOP
        PERFORM sam_write_push_config(_conversation, task, id, config)
        FROM sam_webhook_turns(_conversation);
    END LOOP;
END $$;

-- One random key for the ids that every replica must derive alike, and no caller may guess.
CREATE TABLE sam_secret AS
SELECT sha256(convert_to(gen_random_uuid()::text || gen_random_uuid(), 'UTF8')) AS secret;

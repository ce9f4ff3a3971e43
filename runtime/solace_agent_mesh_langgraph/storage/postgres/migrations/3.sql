-- Large checkpoint values as trees of chunks. storage/chunks/format.py describes their bytes.

CREATE TABLE sam_chunks (
    thread_id text,
    digest bytea,
    chunk bytea NOT NULL,
    PRIMARY KEY (thread_id, digest)
);

-- The conversation's own thread, for it or for one of its branches.
CREATE FUNCTION sam_main_thread(_thread_id text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT array_to_string((string_to_array(_thread_id, '/'))[1:4], '/')
$$;

CREATE FUNCTION sam_put_chunks(_thread_id text, _chunks json, _data bytea) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO sam_chunks
    SELECT _thread_id, substr(sha256(chunk), 1, 16), chunk
    FROM json_to_recordset(_chunks) AS (start int, size int), substr(_data, start + 1, size) chunk
    ORDER BY 2 -- a repeated statement can overlap its first try, and must not deadlock with it
    ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION sam_put_checkpoint(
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

CREATE FUNCTION sam_put_writes(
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

CREATE FUNCTION sam_integer_at(_data bytea, _position integer) RETURNS integer
LANGUAGE sql IMMUTABLE AS $$
    SELECT (get_byte(_data, _position - 1) << 24) + (get_byte(_data, _position) << 16)
        + (get_byte(_data, _position + 1) << 8) + get_byte(_data, _position + 2)
$$;

-- The parts of a chunk, in order and each with its header.
CREATE FUNCTION sam_parts(_chunk bytea) RETURNS SETOF bytea LANGUAGE plpgsql IMMUTABLE AS $$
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
CREATE FUNCTION sam_follow(_thread_id text, _link bytea) RETURNS bytea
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

-- The bytes that a chunk stands for, as the serialiser gave them.
CREATE FUNCTION sam_join(_thread_id text, _chunk bytea) RETURNS bytea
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
CREATE FUNCTION sam_unchunk(_thread_id text) RETURNS void LANGUAGE plpgsql AS $$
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

ALTER FUNCTION sam_claim RENAME TO sam_claim_turn;

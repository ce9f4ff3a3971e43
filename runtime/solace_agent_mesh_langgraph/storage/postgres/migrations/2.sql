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

CREATE TABLE sam_secret AS
SELECT sha256(convert_to(gen_random_uuid()::text || gen_random_uuid(), 'UTF8')) AS secret;

-- Schema 1 keeps each change to a task's push settings as a turn of the origin "webhook". Such a
-- request is cut as bytes, since Postgres refuses some of the text that JSON can hold. No marker
-- can occur inside a JSON string, where each quote has a backslash before it.
CREATE FUNCTION sam_between(_data bytea, _before bytea, _after bytea) RETURNS bytea
LANGUAGE sql IMMUTABLE AS $$
    SELECT substr(rest, 1, nullif(position(_after IN rest), 0) - 1)
    FROM substr(_data, position(_before IN _data) + length(_before)) rest
$$;

-- The last change to each setting counts. A change with no URL is a deletion.
INSERT INTO sam_push_configs (conversation, task, id, config)
SELECT conversation, sha256(task), sha256(id), config FROM (
    SELECT *, min(number) OVER setting AS first, max(number) OVER setting AS last FROM (
        SELECT conversation, number,
            '"'::bytea || sam_between(request, '"task_id":"webhooks of ', ',"context_id":') AS task,
            coalesce(kept_id, sam_between(request, ',"route":{"id":', '},"delegator":')) AS id,
            CASE WHEN kept_id IS NOT NULL
                THEN sam_between(request, ',"route":', ',"delegator":') END AS config
        FROM sam_turns, sam_between(request, ',"route":{"id":', ',"url":') kept_id
        WHERE split_part(caller, '/', 3) = 'webhook'
    ) changes WINDOW setting AS (PARTITION BY conversation, task, id)
) placed WHERE number = last AND config IS NOT NULL ORDER BY first;

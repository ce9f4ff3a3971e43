"""How the saver reads. In each query $1 is the thread, and $2 the namespace."""

# Not `::bytea`, which reads a backslash in a node's name as an escape.
_WRITES = """
    SELECT array_agg(array[convert_to(task_id, 'UTF8'), convert_to(channel, 'UTF8'),
        w.type::bytea, w.blob, convert_to(task_path, 'UTF8'), idx::text::bytea])
    FROM checkpoint_writes w WHERE thread_id = $1"""
_SELECT = f"""
    SELECT checkpoint, checkpoint_ns, checkpoint_id, parent_checkpoint_id, (
        SELECT array_agg(array[convert_to(v.key, 'UTF8'), b.type::bytea, b.blob])
        FROM jsonb_each_text(checkpoint -> 'channel_versions') v, LATERAL (
            SELECT type, blob FROM checkpoint_blobs WHERE thread_id = $1
            AND checkpoint_ns = c.checkpoint_ns AND channel = v.key AND version = v.value LIMIT 1
        ) b
    ), ({_WRITES} AND checkpoint_ns = c.checkpoint_ns AND checkpoint_id = c.checkpoint_id)
    FROM checkpoints c"""
LATEST = f"""{_SELECT} WHERE thread_id = $1 AND checkpoint_ns = $2
    ORDER BY checkpoint_id DESC LIMIT 1"""
BY_ID = f"{_SELECT} WHERE thread_id = $1 AND checkpoint_ns = $2 AND checkpoint_id = $3"
LIST = f"""{_SELECT} WHERE thread_id = $1
    AND checkpoint_ns = coalesce($2, checkpoint_ns) AND checkpoint_id = coalesce($3, checkpoint_id)
    AND ($4::text IS NULL OR checkpoint_id < $4) ORDER BY checkpoint_id DESC LIMIT 20"""
# A checkpoint's ancestors back to the nearest that holds the channel's value, oldest first.
DELTA_HISTORY = f"""
    WITH RECURSIVE chain (depth, id, parent, type, blob) AS (
        (SELECT 0, checkpoint_id, parent_checkpoint_id, NULL::text, NULL::bytea FROM checkpoints
         WHERE thread_id = $1 AND checkpoint_ns = $2 AND checkpoint_id = coalesce($3, checkpoint_id)
         ORDER BY checkpoint_id DESC LIMIT 1)
        UNION ALL
        SELECT depth + 1, c.checkpoint_id, c.parent_checkpoint_id, b.type, b.blob FROM chain
        CROSS JOIN LATERAL (
            SELECT * FROM checkpoints
            WHERE thread_id = $1 AND checkpoint_ns = $2 AND checkpoint_id = chain.parent LIMIT 1
        ) c
        LEFT JOIN LATERAL (
            SELECT type, blob FROM checkpoint_blobs
            WHERE thread_id = $1 AND checkpoint_ns = $2 AND channel = $4
            AND version = c.checkpoint -> 'channel_versions' ->> $4 LIMIT 1
        ) b ON true
        WHERE chain.type IS NULL
    )
    SELECT type, blob, (
        {_WRITES} AND checkpoint_ns = $2 AND checkpoint_id = chain.id AND channel = $4
    ) FROM chain WHERE depth > 0 ORDER BY depth DESC"""

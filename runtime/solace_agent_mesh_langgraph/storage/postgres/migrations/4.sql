-- Events on their way from the replica that runs a task to those that have its subscribers.
-- Nothing here needs to outlast a crash: a watch is made again, and then starts from the beginning.

-- `inbox` is the watcher's own name, and its channel for NOTIFY.
CREATE UNLOGGED TABLE sam_watches (
    watch text PRIMARY KEY DEFAULT gen_random_uuid(),
    task text NOT NULL,
    inbox text NOT NULL,
    replica text NOT NULL REFERENCES sam_replicas ON DELETE CASCADE,
    UNIQUE (task, inbox)
);

-- They go with their turn, whichever release erases it.
CREATE UNLOGGED TABLE sam_events (
    watch text NOT NULL REFERENCES sam_watches ON DELETE CASCADE,
    turn text NOT NULL REFERENCES sam_turns ON DELETE CASCADE,
    number bigint GENERATED ALWAYS AS IDENTITY,
    events bytea NOT NULL
);
CREATE INDEX sam_events_by_watch ON sam_events (watch);
CREATE INDEX sam_events_by_turn ON sam_events (turn);

-- The watches that other live replicas have on the turns that this one runs.
CREATE FUNCTION sam_watches_on(_replica text) RETURNS TABLE (watch text, turn text)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT w.watch, l.turn FROM sam_leases l
    JOIN sam_turns t ON t.turn = l.turn
    JOIN sam_watches w ON w.task = t.task
    JOIN sam_replicas r ON r.replica = w.replica
    WHERE l.replica = _replica AND w.replica <> _replica AND r.seen_at + r.lease > now();
END $$;

-- Once the lease has ended, this only wakes the watcher, which then finds the outcome.
CREATE FUNCTION sam_send_events(_replica text, _watch text, _turn text, _events bytea) RETURNS void
LANGUAGE plpgsql AS $$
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
CREATE FUNCTION sam_take_events(_replica text, _inbox text, _tasks text[], _afresh boolean)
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

-- How many more connections the server, the database and the role allow, less those that
-- heartbeats may need: two, and two for each replica that has lately fallen silent.
CREATE FUNCTION sam_spare_connections() RETURNS bigint LANGUAGE sql AS $$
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

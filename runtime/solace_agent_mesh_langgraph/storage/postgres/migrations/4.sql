CREATE UNLOGGED TABLE sam_watches (
    watch text PRIMARY KEY DEFAULT gen_random_uuid(),
    task text NOT NULL,
    inbox text NOT NULL,
    replica text NOT NULL REFERENCES sam_replicas ON DELETE CASCADE,
    UNIQUE (task, inbox)
);

CREATE UNLOGGED TABLE sam_events (
    watch text NOT NULL REFERENCES sam_watches ON DELETE CASCADE,
    turn text NOT NULL REFERENCES sam_turns ON DELETE CASCADE,
    number bigint GENERATED ALWAYS AS IDENTITY,
    events bytea NOT NULL
);
CREATE INDEX sam_events_by_watch ON sam_events (watch);
CREATE INDEX sam_events_by_turn ON sam_events (turn);

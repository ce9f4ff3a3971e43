-- An operator's wish to cancel, which every replica of the agent reads. A task that waits on a
-- replica may have no record to mark. A row lasts only while the operator's command waits.
CREATE UNLOGGED TABLE sam_cancels (
    id text PRIMARY KEY,
    agent text NOT NULL,
    expires_at timestamptz NOT NULL DEFAULT now() + interval '1 minute',
    cancel bytea NOT NULL
);

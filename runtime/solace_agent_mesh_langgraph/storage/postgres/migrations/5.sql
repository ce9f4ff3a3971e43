CREATE UNLOGGED TABLE sam_cancels (
    id text PRIMARY KEY,
    agent text NOT NULL,
    expires_at timestamptz NOT NULL DEFAULT now() + interval '1 minute',
    cancel bytea NOT NULL
);

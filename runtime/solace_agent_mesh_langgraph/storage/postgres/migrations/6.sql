ALTER TABLE sam_leases ADD writes bigint NOT NULL DEFAULT 0;
ALTER TABLE sam_replicas ADD is_outdated boolean NOT NULL DEFAULT false;

CREATE TABLE sam_erased_turns (
    turn text PRIMARY KEY,
    erased_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE sam_moves (
    agent text,
    holder bigint,
    secret bytea NOT NULL,
    moved_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (agent, holder)
);

-- Release 1.0.0 (schema 1) cannot read chunks, and from now on refuses to start.
INSERT INTO sam_migrations VALUES (5);

-- Its push settings are all in `sam_push_configs`, and it may store no more of them as turns.
DELETE FROM sam_turns WHERE split_part(caller, '/', 3) = 'webhook';
ALTER TABLE sam_turns ADD CHECK (split_part(caller, '/', 3) <> 'webhook') NOT VALID;

DROP FUNCTION IF EXISTS sam_webhook_turns, sam_between, sam_expire, sam_is_waiting;

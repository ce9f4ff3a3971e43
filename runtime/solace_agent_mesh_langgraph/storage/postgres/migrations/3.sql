CREATE TABLE sam_chunks (
    thread_id text,
    digest bytea,
    chunk bytea NOT NULL,
    PRIMARY KEY (thread_id, digest)
);

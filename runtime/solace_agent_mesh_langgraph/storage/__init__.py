"""Tasks, thread ownership and checkpoints: in memory or in Postgres."""

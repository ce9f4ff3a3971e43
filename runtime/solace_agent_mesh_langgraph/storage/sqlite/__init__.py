"""The embedded database: one SQLite file for each agent, which one process serves at a time."""

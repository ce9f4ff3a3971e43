import psycopg

# Stored as base64, and the very place to which LangGraph copies what is in `configurable`.
METADATA = "SELECT decode(checkpoint -> 'sam_metadata' ->> 1, 'base64') FROM checkpoints"


def everything_in(database):
    """Every row of every table as text, with binary columns readable."""
    with psycopg.connect(database) as connection:
        connection.execute("SET bytea_output = 'escape'")
        tables = connection.execute("SELECT relid::regclass::text FROM pg_stat_user_tables")
        queries = [f"SELECT each::text FROM {table} each" for (table,) in tables]
        return repr([connection.execute(query).fetchall() for query in [*queries, METADATA]])

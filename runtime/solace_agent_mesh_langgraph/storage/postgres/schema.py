"""Reaches the database at start-up, and brings its tables up to date."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from importlib.resources import files

import psycopg
from langgraph.checkpoint.postgres.base import MIGRATIONS as CHECKPOINT_MIGRATIONS
from psycopg import errors, sql

from ...errors import SetupError, Unreachable
from .database import Database, describe, is_transient

VERSION = 5

_MIGRATION_LOCK = 0x53414D5F4C47
_MIGRATION_TIMEOUT = 600
# A refused login carries no error code.
_REFUSED = re.compile(
    "authentication failed|does not exist|no password|no such|invalid|pg_hba|permission denied"
    "|not permitted to log in|certificate"
)


async def prepare(database: Database, register: Callable[[Database], Awaitable[None]]) -> None:
    """`register` is the first write, so it shows whether the role can work here."""
    try:
        await _check_isolation(database)
        await migrate(database)
        await register(database)
    except errors.InsufficientPrivilege as error:
        raise SetupError(
            f"SAM_DATABASE_URL: this role cannot set up or use the tables: {describe(error)}. "
            "Grant it the right, or start the agent once with a role that can create tables."
        ) from None
    except psycopg.Error as error:
        reason = describe(error)
        kind = Unreachable if is_transient(error) and not _REFUSED.search(reason) else SetupError
        raise kind(
            f"SAM_DATABASE_URL: cannot use the database: {reason}. "
            "Check the host, port, database name, user and password."
        ) from None


async def prepare_store(database: Database, *, with_vectors: bool) -> None:
    """Creates the tables of LangGraph's store. Its own `setup` is not safe for two replicas."""
    from langgraph.store.postgres.base import MIGRATIONS, VECTOR_MIGRATIONS

    extension, table = (migration.sql for migration in VECTOR_MIGRATIONS[:2])
    # Vectors of any size, and so no approximate index: agents with different models share them.
    vector_scripts = [extension, table.replace("%(vector_type)s(%(dims)s)", "vector"), "SELECT 1"]
    while True:
        try:
            steps = await _langgraph_steps(database, "store_migrations", MIGRATIONS)
            if with_vectors:
                steps += await _langgraph_steps(database, "vector_migrations", vector_scripts)
            return await _take(database, steps)
        except psycopg.Error as error:
            if 'extension "vector"' in str(error) or "vector.control" in str(error):
                raise SetupError(
                    'langgraph.json has "store.index", and semantic search needs the extension '
                    f"pgvector in the database: {describe(error)}. Install it on the server (the "
                    "image pgvector/pgvector has it), and run CREATE EXTENSION vector as an "
                    'administrator. Or remove "store.index".'
                ) from None
            if not is_transient(error):
                raise SetupError(
                    f"SAM_DATABASE_URL: cannot set up the store's tables: {describe(error)}. "
                    "Let the agent use its store once with a role that can create tables."
                ) from None
        await asyncio.sleep(0.25)


async def _check_isolation(database: Database) -> None:
    [(level,)] = await database.run_once("SHOW transaction_isolation", timeout=5)
    if level != "read committed":  # a function must see what was committed while it waited
        raise SetupError(
            f"SAM_DATABASE_URL: the default isolation level is {level!r}. Run: "
            "ALTER ROLE <user> SET default_transaction_isolation = 'read committed'"
        )


async def migrate(database: Database) -> None:
    required = await _version(database, "sam_migrations")
    if required > VERSION:
        raise SetupError(
            f"SAM_DATABASE_URL: the database has schema version {required}, and this release knows "
            f"only up to {VERSION}. Upgrade the agent, or give it a database of its own."
        )
    steps = await _langgraph_steps(database, "checkpoint_migrations", CHECKPOINT_MIGRATIONS)
    ours = max(0, required, await _version(database, "sam_compatible_migrations"))
    for version in range(ours + 1, VERSION + 1):
        script = files(__package__).joinpath(f"migrations/{version}.sql").read_text("utf-8")
        # A release refuses to start on a version in `sam_migrations` that it does not know. In a
        # rolling update or a rollback it must start, so versions that it can work with go apart.
        table = "sam_migrations" if version == 1 else "sam_compatible_migrations"
        steps.append(_step(table, version, script))
    await _take(database, steps)


async def _langgraph_steps(database: Database, table: str, scripts: Sequence[str]) -> list[str]:
    done = await _version(database, table)
    # An index cannot be built concurrently inside a transaction.
    return [
        _step(table, version, script.replace(" CONCURRENTLY", ""))
        for version, script in enumerate(scripts)
        if version > done
    ]


async def _take(database: Database, steps: list[str]) -> None:
    if steps:
        # One message is one transaction, which the server ends with no more help from us.
        script = f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK});{''.join(steps)}"
        await database.run_once(script, timeout=_MIGRATION_TIMEOUT)


async def _version(database: Database, table: str) -> int:
    [(exists,)] = await database.run_once("SELECT to_regclass($1) IS NOT NULL", table, timeout=5)
    if not exists:
        return -1
    [(version,)] = await database.run_once(f"SELECT coalesce(max(v), -1) FROM {table}", timeout=5)
    return int(version)


def _step(table: str, version: int, script: str) -> str:
    """Does nothing if another replica has got there first."""
    return f"""
        CREATE TABLE IF NOT EXISTS {table} (v integer PRIMARY KEY);
        DO $step$ BEGIN
            IF NOT EXISTS (SELECT FROM {table} WHERE v >= {version}) THEN
                EXECUTE {sql.quote(script)};
                INSERT INTO {table} VALUES ({version});
            END IF;
        END $step$;
    """

"""Reaches the database at start-up, and brings its tables up to date."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files

import psycopg
from langgraph.checkpoint.postgres.base import MIGRATIONS as CHECKPOINT_MIGRATIONS
from psycopg import errors, sql

from ...errors import SetupError, Unreachable
from .database import Database, describe, is_transient

logger = logging.getLogger(__name__)

VERSION = 7
# Ends a statement that writes. It fails with `OUTDATED` if this release is too old for the tables.
IF_CURRENT, OUTDATED = f"WHERE sam_check_schema({VERSION})", "55SAM"

_MIGRATION_LOCK = 0x53414D5F4C47
_MIGRATION_TIMEOUT = 600
# A refused login carries no error code.
_REFUSED = re.compile(
    "authentication failed|does not exist|no password|no such|invalid|pg_hba|permission denied"
    "|not permitted to log in|certificate|weak sslmode"
)
_SCHEMA = "quote_ident(current_schema())"
# The tables that a statement would find further along the search path, for lack of our own.
_ELSEWHERE = """
    SELECT relname, relnamespace::regnamespace::text, obj_description(oid, 'pg_class') IS NULL
    FROM pg_class WHERE relname IN ('sam_migrations', 'checkpoints', 'store')
    AND pg_table_is_visible(oid) AND has_table_privilege(oid, 'SELECT')
    AND relnamespace <> quote_ident(current_schema())::regnamespace ORDER BY relname"""
_HAS_MEMORIES = r"SELECT FROM store WHERE prefix ~ '^[0-9a-f]{16}\.' LIMIT 1"


async def prepare(database: Database, register: Callable[[Database], Awaitable[None]]) -> None:
    """`register` is the first write, so it shows whether the role can work here."""
    with explained():
        await _check_isolation(database)
        await migrate(database)
        await register(database)
        logger.info("The database's tables are in the schema %s", await _own_schema(database))


@contextmanager
def explained() -> Iterator[None]:
    """Turns an error at start into its cause and its fix."""
    try:
        yield
    except errors.InsufficientPrivilege as error:
        raise SetupError(
            f"SAM_DATABASE_URL: this role cannot set up or use the tables: {describe(error)}. "
            "Grant it the right, or start the agent once with a role that can create tables. "
            "The tables' schema must come first in the role's search_path."
        ) from None
    except psycopg.Error as error:
        reason = describe(error)
        kind = Unreachable if is_transient(error) and not _REFUSED.search(reason) else SetupError
        advice = "Check the host, port, database name, user and password."
        if "certificate" in reason:
            advice = "Check that sslrootcert names the server's CA, and that the host is its name."
        raise kind(f"SAM_DATABASE_URL: cannot use the database: {reason}. {advice}") from None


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
                    "The store has an `index`, and semantic search needs the extension "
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
    """Versions go into `sam_compatible_migrations`, which stops no earlier release.

    A script that must stop some adds the oldest version that will do to `sam_migrations`.
    """
    schema = await _own_schema(database)
    required = await _version(database, "sam_migrations")
    if required > VERSION:
        raise outdated(
            f"the database has schema version {required}, and this release knows only up to "
            f"{VERSION}"
        )
    ours = max(0, required, await _version(database, "sam_compatible_migrations"))
    if ours < 6:
        await _check_nothing_is_left_behind(database, schema, is_new=not ours)
    steps = await _langgraph_steps(database, "checkpoint_migrations", CHECKPOINT_MIGRATIONS)
    steps += _own_steps(ours)
    if steps:
        await _take(database, [f"SELECT set_config('search_path', {_SCHEMA}, true);", *steps])


def _own_steps(current: int) -> list[str]:
    """From the `current` version, which is 0 in a new database."""

    def read(name: str) -> str:
        return files(__package__).joinpath(name).read_text("utf-8")

    scripts = {n: read(f"migrations/{n}.sql") for n in range(max(current, 1) + 1, VERSION + 1)}
    if not scripts:
        return []
    schema, versions = read("schema.sql"), "sam_compatible_migrations"
    scripts[VERSION] += schema[schema.index("-- Functions") :]
    steps = [_step(versions, version, script) for version, script in scripts.items()]
    if not current:  # the migrations then do nothing, unless an earlier release has got there first
        skip = f"CREATE TABLE IF NOT EXISTS {versions} (v integer PRIMARY KEY);"
        skip += f"INSERT INTO {versions} VALUES ({VERSION}) ON CONFLICT DO NOTHING"
        steps.insert(0, _step("sam_migrations", 1, schema + skip))
    return steps


def outdated(reason: str) -> SetupError:
    return SetupError(
        f"SAM_DATABASE_URL: {reason}. Upgrade the agent, or give it a database of its own."
    )


async def has_table(database: Database, name: str) -> bool:
    """In the agent's own schema. A statement would also find one further along the search path."""
    statement = f"SELECT to_regclass({_SCHEMA} || '.' || $1) IS NOT NULL"
    return await database.run_once(statement, name, timeout=5) == [(True,)]


async def _own_schema(database: Database) -> str:
    """The first that the search path names. Postgres would pass over it if it were missing."""
    statement = f"""SELECT {_SCHEMA}, current_setting('search_path'),
        current_schema() = current_user"""
    [(schema, path, is_users)] = await database.run_once(statement, timeout=5)
    names = re.findall(r'"(?:[^"]|"")+"|[^,\s"]+', path)
    if names and names[0].strip('"') == "$user":  # as by default, though it seldom exists
        names[:1] = [schema] if is_users else []
    statement = "SELECT to_regnamespace($1)::text"
    if schema and names and await database.run_once(statement, names[0], timeout=5) == [(schema,)]:
        return str(schema)
    raise SetupError(
        f"SAM_DATABASE_URL: the search_path is {path}, and its first schema does not exist or is "
        "closed to this role. Create it and grant the role USAGE, or take it off the path."
    )


async def _check_nothing_is_left_behind(database: Database, schema: str, *, is_new: bool) -> None:
    """Releases up to 1.1.0 used whichever tables they found along the search path."""
    for table, other, is_old in await database.run_once(_ELSEWHERE, timeout=5):
        if table == "sam_migrations" and is_old:
            raise SetupError(
                f"SAM_DATABASE_URL: the search_path starts with the schema {schema}, which has no "
                f"agent's tables, but an earlier release made such tables in {other}. To go on "
                f"with those, put {other} first in the search_path. To begin empty, run: "
                f"CREATE TABLE {schema}.sam_migrations (v integer PRIMARY KEY)"
            )
        if table == "sam_migrations":
            logger.warning("The schema %s has the tables of another deployment, not used", other)
        elif not is_new and (
            table != "store" or await database.run_once(_HAS_MEMORIES, timeout=60)
        ):
            raise SetupError(
                f"SAM_DATABASE_URL: an earlier release kept data in {other}.{table}, and this one "
                f'uses only the schema {schema}. Copy the data there, as "Schemas" in '
                "docs/storage.md shows."
            )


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
        script = "SET LOCAL client_min_messages = warning;"  # each notice would quote its script
        script += f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK});{''.join(steps)}"
        await database.run_once(script, timeout=_MIGRATION_TIMEOUT)


async def _version(database: Database, table: str) -> int:
    if not await has_table(database, table):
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

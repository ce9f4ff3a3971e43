"""Each earlier schema, once upgraded, is the same as `schema.sql`, and lists its tasks right."""

import itertools
import re
import sqlite3
import subprocess
import uuid
from contextlib import closing
from functools import cache

import pytest
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

from solace_agent_mesh_langgraph.storage import codec
from solace_agent_mesh_langgraph.storage.sqlite.files import file_of
from tests.runtime.storage.tools import outcome, query, request
from tests.support import ROOT
from tests.support.postgres import PASSWORD, USER

STORAGE = "runtime/solace_agent_mesh_langgraph/storage"
# Commits with schema 1 (release 1.0.0), 5, 5 (release 1.1.0) and 6. The last has SQLite's schema 1.
COMMITS = ["1090418", "c52d041", "c687e74", "247fed9"]
POSTGRES_SCHEMA = """
    SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'public'::regnamespace
    UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
    UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal
    UNION ALL SELECT conname || replace(pg_get_constraintdef(oid), ' NOT VALID', '')
        FROM pg_constraint WHERE connamespace = 'public'::regnamespace
    UNION ALL SELECT relname || relpersistence::text
        FROM pg_class WHERE relnamespace = 'public'::regnamespace
    UNION ALL SELECT concat_ws(' ', table_name, ordinal_position, column_name, data_type,
        column_default, is_nullable) FROM information_schema.columns WHERE table_schema = 'public'
    UNION ALL SELECT 'requires ' || v FROM sam_migrations ORDER BY 1"""
# The task "a" was asked and answered, "b" waits for an answer, and "c" has been given one.
TURNS = [
    (request(task="a"), outcome("input-required", ended_at=100)),
    (request(task="b"), outcome("input-required", ended_at=200)),
    (request(task="c"), outcome("input-required", ended_at=300)),
    (request(task="a"), outcome(ended_at=400)),
    (request(task="c", sent_at=500), None),
]


@cache
def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)


async def set_up_as(url, commit):
    """Makes the tables as that commit's runtime did."""
    async with AsyncPostgresSaver.from_conn_string(url) as saver:
        await saver.setup()
    scripts = git("ls-tree", "--name-only", commit, f"{STORAGE}/postgres/migrations/").split()
    for version, script in enumerate(scripts, 1):
        table = "sam_migrations" if version == 1 else "sam_compatible_migrations"
        query(url, f"CREATE TABLE IF NOT EXISTS {table} (v integer PRIMARY KEY)")
        query(url, git("show", f"{commit}:{script}") + f"INSERT INTO {table} VALUES ({version})")


def turn_rows(prefix=""):
    for message, ending in TURNS:
        keys = message.turn_id, message.task_id, message.conversation, message.thread
        yield (
            *(prefix + key for key in keys),
            ending.ended_at if ending else message.sent_at,
            ending and ending.state,
            codec.encode_request(message),
            ending and codec.encode_outcome(ending),
        )


async def check_lists(store):
    async def listed(**filters):
        turns, total = await store.tasks("solace", "ann", **filters)
        return "".join(turn.request.task_id for turn in turns), total

    assert await listed() == ("cab", 3)
    assert await listed(changed_after=201) == ("ca", 2)
    assert await listed(state="input-required") == ("b", 1)
    assert await store.settle(request(task="b"), outcome(ended_at=600))
    assert await listed(state="input-required") == ("", 0)
    assert await listed(state="completed") == ("ba", 2)


@pytest.mark.parametrize("commit", COMMITS)
async def test_postgres(url, postgres_server, open_store, commit):
    await set_up_as(url, commit)
    insert = """INSERT INTO sam_turns
        (turn, task, conversation, thread_id, changed_at, state, request, outcome, agent, caller)
        VALUES (%s, %s, %s, %s, %s, %s, %s, %s, 'acme/Agent', 'acme/Agent/solace/ann')"""
    for row in turn_rows("acme/Agent/"):
        query(url, insert, *row)

    await check_lists(await open_store(url))
    await open_store(fresh := postgres_server.new_database())
    assert query(url, POSTGRES_SCHEMA) == query(fresh, POSTGRES_SCHEMA)


async def test_a_role_that_could_store_outcomes_still_can(url, open_store):
    await set_up_as(url, COMMITS[-1])
    role = f"role_{uuid.uuid4().hex}"
    query(url, f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    query(url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
    await open_store(url)
    limited = await open_store(url.replace(f"//{USER}:", f"//{role}:"))
    assert await limited.settle(request(), outcome())


async def test_sqlite(open_store, tmp_path):
    (folder := tmp_path / "state").mkdir()
    with closing(sqlite3.connect(file_of("acme/Agent", folder))) as db, db:
        schema = git("show", f"{COMMITS[-1]}:{STORAGE}/sqlite/schema.sql")
        db.executescript(f"{schema} PRAGMA user_version = 1")
        db.execute("INSERT INTO agent (key, secret) VALUES ('acme/Agent', x'00')")
        insert = """INSERT INTO turns (turn, task, conversation, thread, changed_at, state, origin)
            VALUES (?, ?, ?, ?, ?, ?, 'solace')"""
        for *row, asked, ended in turn_rows():
            number = db.execute(insert, row).lastrowid
            db.execute("INSERT INTO requests VALUES (?, ?)", (number, asked))
            db.execute("INSERT INTO outcomes SELECT ?1, ?2 WHERE ?2 NOT NULL", (number, ended))

    async def schema_of(store):
        rows = await store.database.fetch("SELECT sql FROM sqlite_master WHERE sql NOT NULL")
        version = await store.database.fetch("PRAGMA user_version")
        return version, sorted(re.sub(r"\s", "", sql) for sql in itertools.chain(*rows))

    await check_lists(upgraded := await open_store())
    assert await schema_of(upgraded) == await schema_of(await open_store(agent="New"))

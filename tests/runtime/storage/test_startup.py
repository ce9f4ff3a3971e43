"""Opening a Postgres store: migrations, rights, and errors that say what to do."""

import asyncio
import ssl
import subprocess
import sys
import uuid

import psycopg
import pytest
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.storage.postgres import database, storage
from tests.runtime.storage.tools import chain, note, query, run_turn
from tests.support.certificates import Certificates
from tests.support.postgres import PASSWORD, USER, PostgresServer


async def test_replicas_that_start_together_all_come_up(url, open_store):
    stores = await asyncio.gather(*(open_store(url) for _ in range(5)))
    assert all(store.ready for store in stores)
    assert query(url, "SELECT 1 FROM pg_index WHERE NOT indisvalid") == []
    assert query(url, "SELECT v FROM sam_migrations ORDER BY v") == [(1,), (5,)]


async def test_a_database_that_langgraph_has_set_up_works(url, open_store):
    async with AsyncPostgresSaver.from_conn_string(url) as saver:
        await saver.setup()
    assert (await run_turn(await open_store(url), chain(note), {"log": []}))["log"] == ["noted"]


async def test_a_newer_schema_is_refused(url, open_store):
    await open_store(url)
    query(url, "INSERT INTO sam_migrations VALUES (99)")
    with pytest.raises(SetupError, match=r"schema version 99.*Upgrade"):
        await open_store(url)


async def test_a_role_that_cannot_create_tables_needs_a_current_schema(url, open_store):
    role = f"role_{uuid.uuid4().hex}"
    query(url, f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    query(url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    limited = url.replace(f"//{USER}:", f"//{role}:")
    with pytest.raises(SetupError, match="role that can create tables"):
        await open_store(limited)
    await open_store(url)
    query(url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
    assert (await run_turn(await open_store(limited), chain(note), {"log": []}))["log"] == ["noted"]


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        (PASSWORD, "hunter2", "password authentication failed"),
        ("/test_", "/missing_", "does not exist"),
        (PASSWORD, "a@hunter2", "percent-encoded"),
        (PASSWORD, "hunter2/a", "percent-encoded"),
        (PASSWORD, "hunter2%zz", "percent-encoded"),
    ],
)
async def test_a_wrong_url_is_named_without_its_password(url, open_store, good, bad, cause):
    with pytest.raises(SetupError, match=f"SAM_DATABASE_URL.*{cause}") as raised:
        await open_store(url.replace(good, bad))
    assert "hunter2" not in str(raised.value) and PASSWORD not in str(raised.value)


async def test_start_waits_a_while_for_the_database(postgres_server, url, open_store, monkeypatch):
    await asyncio.to_thread(postgres_server.stop)
    monkeypatch.setattr(storage, "_STARTUP_SECONDS", 0.3)
    with pytest.raises(SetupError, match=r"SAM_DATABASE_URL.*refused"):
        await open_store(url)
    monkeypatch.setattr(storage, "_STARTUP_SECONDS", 60)
    store, _ = await asyncio.gather(open_store(url), asyncio.to_thread(postgres_server.start))
    assert store.ready


async def test_an_isolation_level_that_would_break_leases_is_refused(url, open_store):
    with pytest.raises(SetupError, match="read committed"):
        await open_store(f"{url}?options=-cdefault_transaction_isolation%3Dserializable")


@pytest.mark.tools
async def test_sslrootcert_system_trusts_what_the_system_does(open_store, tmp_path, monkeypatch):
    ours, other = Certificates(tmp_path / "ours"), Certificates(tmp_path / "other")
    paths = ssl.get_default_verify_paths()

    def trust(ca):
        monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths._replace(cafile=str(ca)))

    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    with PostgresServer() as server:
        server.serve_tls(ours)
        url = f"{server.url()}?sslrootcert=system"
        trust(other.ca)
        with pytest.raises(SetupError, match=r"certificate verify failed.*sslrootcert"):
            await open_store(url)
        trust(ours.ca)
        with pytest.raises(SetupError, match="weak sslmode"):
            await open_store(f"{url}&sslmode=require")
        await (await open_store(url)).close()


@pytest.mark.parametrize(
    "refusal",
    [
        "FATAL:  sorry, too many clients already",
        "FATAL:  no more connections allowed (max_client_conn)",
        "FATAL:  Max client connections reached",
        "FATAL:  MaxClientsInSessionMode: max clients reached",
    ],
)
def test_a_limit_on_connections_is_known_by_its_words(refusal):
    assert database.is_at_connection_limit(psycopg.OperationalError(refusal))


def test_the_embedded_database_does_not_load_the_database_driver():
    program = """
import sys
from solace_agent_mesh_langgraph.storage import StorageSettings, make_storage
make_storage(StorageSettings(), "Agent", "acme")
assert "psycopg" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)

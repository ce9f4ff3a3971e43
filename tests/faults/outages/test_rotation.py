"""Secrets in files, which change while the agent runs."""

import asyncio
import json
import os
import threading

import pytest

from solace_agent_mesh_langgraph.files.gcs_azure import open_azure, open_gcs
from solace_agent_mesh_langgraph.peers import oauth_token
from solace_agent_mesh_langgraph.settings.agent import ContextSettings
from solace_agent_mesh_langgraph.settings.http import HttpSettings
from solace_agent_mesh_langgraph.settings.storage import FileSettings
from tests.support.broker import BrokerProcess
from tests.support.fixtures import Site
from tests.support.http import HttpAgent, HttpCaller
from tests.support.postgres import RotatingLogin
from tests.support.token_server import token_server


@pytest.fixture
def file(tmp_path):
    return tmp_path / "secret"


async def test_every_login_outlives_a_rotation(postgres_server, tmp_path):
    login = RotatingLogin(postgres_server.new_database(), tmp_path / "url")
    (password := tmp_path / "password").write_text("old\n")
    (token := tmp_path / "token").write_text("old\n")
    with BrokerProcess(password="old") as broker, Site(broker.url) as site:
        agent = HttpAgent(
            SAM_TRANSPORTS="solace,http",
            SAM_DISCOVERY_INTERVAL_SECONDS=0.5,
            SAM_NAMESPACE=site.namespace,
            SOLACE_BROKER_URL=broker.url,
            SOLACE_BROKER_PASSWORD_FILE=password,
            SAM_DATABASE_URL_FILE=login.file,
            SAM_HTTP_TOKEN_FILE=token,
        )
        with agent:
            login.rotate()
            login.disconnect()
            token.write_text("new\r\n", "utf-8-sig")
            await asyncio.to_thread(broker.restart, password="default")
            password.write_text("default\n")  # later than the broker's, as a mounted Secret is
            async with site.caller() as mesh:
                await mesh.card()
                await mesh.card()  # the first may have come before the queue was back
                assert (await mesh.ask("hi")).text == "echo: hi"
            async with HttpCaller(agent.url, "old") as old, HttpCaller(agent.url, "new") as new:
                assert (await old.ask("hi")).response.status_code == 401
                assert (await new.ask("hi")).text == "echo: hi"


@pytest.mark.parametrize("bad", [None, b"", b" \r\n", b"two words", b"\xff\xfe"])
def test_a_bad_file_leaves_the_last_good_value_with_one_warning(file, caplog, bad):
    file.write_text("first")
    settings = HttpSettings.from_env({"SAM_HTTP_TOKEN_FILE": str(file)})
    file.write_text("second\r\n\r\n third \n")
    assert settings.tokens == ["second", "third"]
    file.unlink() if bad is None else file.write_bytes(bad)
    assert settings.tokens == settings.tokens == ["second", "third"]
    assert caplog.text.count("Keeping the last value of SAM_HTTP_TOKEN_FILE") == 1
    assert "second" not in caplog.text and "words" not in caplog.text


def test_a_pipe_is_read_once(file):
    os.mkfifo(file)
    threading.Thread(target=file.write_text, args=["only"], daemon=True).start()
    assert HttpSettings.from_env({"SAM_HTTP_TOKEN_FILE": str(file)}).tokens == ["only"]


def test_the_context_follows_its_file(file):
    file.write_text('{"key": "old"}')
    settings = ContextSettings.from_env({"AGENT_CONTEXT_FILE": str(file)})
    for text in ('{"key": "new"}', '{"key": "cut sho', '{"user_id": "reserved"}'):
        file.write_text(text)
        assert settings.values == {"key": "new"}


async def test_a_peers_client_secret_follows_its_file(file, monkeypatch):
    file.write_text("old")
    with token_server("token") as issuer:
        variables = {"TOKEN_URL": issuer.url, "CLIENT_ID": "me", "CLIENT_SECRET_FILE": str(file)}
        for name, value in variables.items():
            monkeypatch.setenv(f"PEER_{name}", value)
        tokens = oauth_token("PEER")
        await tokens.renew()
        file.write_text("new")
        await tokens.renew()
    assert [form["basic"] for form in issuer.requests] == ["me:old", "me:new"]


def google_key(name):
    fields = dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
    return json.dumps(fields | {"client_email": name, "disable_oauth": True})


@pytest.mark.parametrize(
    ("open_bucket", "variable", "key"),
    [
        (open_gcs, "GCS_CREDENTIALS_JSON", google_key),
        (open_azure, "AZURE_STORAGE_ACCOUNT_KEY", str),
        (open_azure, "AZURE_STORAGE_CONNECTION_STRING", "AccountName=a;AccountKey={}".format),
    ],
)
def test_a_buckets_key_follows_its_file(file, open_bucket, variable, key):
    file.write_text(key("b2xk"))
    environ = {f"{variable}_FILE": str(file), "AZURE_STORAGE_ACCOUNT_NAME": "a"}
    client = open_bucket("files", FileSettings.from_env(environ))
    for text in (key("bmV3"), "not a key!"):
        file.write_text(text)
        assert "bmV3" in str(client._store.config)

"""The broker's variables."""

import base64
import json
import subprocess
import sys

import pytest

from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.settings.broker import broker_properties_from_env

HOST = "solace.messaging.transport.host"
TRUST = "solace.messaging.tls.trust-store-path"
AUTH = "solace.messaging.authentication."


def test_the_defaults_have_the_keys_that_scripts_know(environment, caplog):
    assert broker_properties_from_env() == {
        HOST: "tcp://localhost:55555",
        "solace.messaging.service.vpn-name": "default",
        AUTH + "scheme.basic.username": "default",
        AUTH + "scheme.basic.password": "default",
    }
    assert not caplog.text


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("WSS://a.example:443/", "wss://a.example:443"),
        ("tcps://a:1 , tcp://[::1]:2,", "tcps://a:1,tcp://[::1]:2"),
        ("broker_1:55555", "broker_1:55555"),
        ("ws://a/solace%httpc://proxy:3128", "ws://a/solace%httpc://proxy:3128"),
    ],
)
def test_urls_are_tidied(environment, written, meant):
    environment(URL=written)
    assert broker_properties_from_env()[HOST] == meant


@pytest.mark.parametrize(
    "url",
    [
        "amqp://a",
        "tcp://",
        ",",
        "tcp://a:0",
        "tcp://a:70000",
        "tcp://u:hunter2@a",
        "ws://a,tcp://b",
    ],
)
def test_a_bad_url_is_refused(environment, url):
    environment(URL=url)
    with pytest.raises(SetupError, match="SOLACE_BROKER_URL") as caught:
        broker_properties_from_env()
    assert "hunter2" not in str(caught.value)


def test_every_problem_is_listed(environment):
    environment(URL="x://y", VALIDATE_CERTS="flase", TRUST_STORE_DIR="/no/such", AUTH_SCHEME="?")
    with pytest.raises(SetupError) as caught:
        broker_properties_from_env()
    assert [problem.split(":")[0] for problem in caught.value.problems[1:]] == [
        "SOLACE_BROKER_TRUST_STORE_DIR='/no/such'",
        "SOLACE_BROKER_VALIDATE_CERTS='flase'",
        "SOLACE_BROKER_AUTH_SCHEME='?'",
    ]


@pytest.mark.parametrize("name", ["TRUST_STORE", "SOLACE_TLS_TRUST_STORE_DIR"])
def test_sams_names_for_the_trust_store_work(environment, monkeypatch, tmp_path, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(name, "~")
    assert broker_properties_from_env()[TRUST] == str(tmp_path)


def test_sams_private_broker_gets_a_warning(environment, monkeypatch, caplog):
    monkeypatch.setenv("SOLACE_DEV_MODE", "true")
    broker_properties_from_env()
    assert "SOLACE_DEV_MODE" in caplog.text


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ({"AUTH_TOKEN": "t", "URL": "tcp://a"}, "needs tcps://"),
        ({"AUTH_SCHEME": "OAuth2"}, "exactly one"),
        ({"AUTH_SCHEME": "client_certificate"}, "CERT_FILE"),
        ({"AUTH_TOKEN": "t", "AUTH_CERT_FILE": __file__}, "mixed"),
        ({"AUTH_TOKEN_URL": "https://a", "AUTH_CLIENT_ID": "i"}, "_CLIENT_SECRET"),
        ({"AUTH_TOKEN_URL": "http://a.example", "AUTH_ASSERTION_FILE": __file__}, "https://"),
        ({"AUTH_CLIENT_SECRET": "s", "AUTH_CLIENT_ASSERTION_FILE": __file__}, "Set one of"),
    ],
)
def test_an_incomplete_or_unsafe_login_is_refused(environment, variables, problem):
    environment(**{"URL": "tcps://a"} | variables)
    with pytest.raises(SetupError, match=problem):
        broker_properties_from_env()


def jwt(claims):
    return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.sig"


def test_a_fixed_token_gets_a_warning_with_its_expiry(environment, caplog):
    environment(URL="tcps://a", AUTH_TOKEN=(token := jwt({"exp": 4102444800})))
    broker_properties_from_env()
    assert "expires at 2100-01-01 00:00:00 UTC" in caplog.text
    assert "_TOKEN_URL" in caplog.text and token not in caplog.text


def test_an_expired_token_is_refused_unless_its_file_may_yet_rotate(environment, tmp_path, caplog):
    environment(URL="tcps://a", AUTH_TOKEN=(token := jwt({"exp": 86400})))
    with pytest.raises(SetupError, match=r"expired at 1970-01-02 .*_TOKEN_FILE"):
        broker_properties_from_env()
    (tmp_path / "token").write_text(token)
    environment(URL="tcps://a", AUTH_TOKEN_FILE=tmp_path / "token")
    broker_properties_from_env()
    assert not caplog.text


@pytest.mark.parametrize(
    "token", ["opaque", "a.é.c", jwt([]), jwt({}), jwt({"exp": "soon"}), jwt({"exp": 1e99})]
)
def test_a_token_with_no_readable_expiry_is_left_to_the_broker(environment, caplog, token):
    environment(URL="tcps://a", AUTH_TOKEN=token)
    assert broker_properties_from_env()[AUTH + "oauth2.access-token"] == token
    assert not caplog.text


def test_kerberos_is_mapped(environment):
    environment(AUTH_KERBEROS_SERVICE="solace", USERNAME="ann")
    assert {k: v for k, v in broker_properties_from_env().items() if k.startswith(AUTH)} == {
        AUTH + "scheme": "AUTHENTICATION_SCHEME_GSS_KRB",
        AUTH + "kerberos.instance-name": "solace",
        AUTH + "kerberos.username": "ann",
    }


def test_reading_settings_does_not_load_the_client():
    code = "import sys, solace_agent_mesh_langgraph.settings.broker; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"solace", "solace_agent_mesh_langgraph.mesh.solace"} & set(modules)

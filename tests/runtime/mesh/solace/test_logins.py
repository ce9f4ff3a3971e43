"""From the environment to a login, and what is said when that fails."""

import asyncio
import struct

import pytest

from solace_agent_mesh_langgraph.devbroker.wire import Capability
from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.mesh.solace import QueueSpec, login
from solace_agent_mesh_langgraph.mesh.solace import connection as connecting
from solace_agent_mesh_langgraph.settings.broker import broker_properties_from_env
from tests.runtime.cli.commands import command
from tests.support.broker import BrokerProcess, Relay, free_port
from tests.support.certificates import Certificates
from tests.support.token_server import token_server

TOKENS = [f"token-{number}-" + "x" * 1500 for number in range(3)]


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("ca"))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("stranger"), hosts=["elsewhere.example"])


@pytest.fixture(scope="module")
def secure(ca):
    options = ca.broker_options(require_client_certificate=True)
    with BrokerProcess(user="ann", password='pä"ss', tokens=TOKENS, **options) as broker:
        yield broker


@pytest.fixture
def log_in(connect, environment, secure, ca):
    async def log_in(extra=None, **variables):
        usual = {"USERNAME": "ann", "PASSWORD": 'pä"ss', "TRUST_STORE_DIR": ca.trust_store}
        environment(**usual | {"URL": secure.url} | variables)
        connection = await connect(broker_properties_from_env(), extra)
        await connection.deliver("t", b"x")
        return connection

    return log_in


@pytest.fixture
def refusal(log_in, capfd, caplog):
    async def refusal(**variables):
        with pytest.raises(SetupError) as caught:
            await log_in(**variables)
        assert len(caught.value.problems) == 1
        assert (*capfd.readouterr(), caplog.text) == ("", "", "")
        return str(caught.value)

    return refusal


async def test_tls_trusts_a_folder_or_one_file(log_in, secure, ca, stranger, tmp_path):
    bundle = tmp_path / "saved on windows.crt"
    bundle.write_text(ca.ca.read_text() + stranger.ca.read_text(), "utf-8-sig", newline="\r\n")
    for url in (secure.url, secure.ws_url):
        for store in (ca.trust_store, ca.ca, bundle):
            await log_in(URL=url, TRUST_STORE_DIR=store)


async def test_tls_trusts_the_systems_authorities_by_default(log_in, refusal, ca, monkeypatch):
    assert "SOLACE_BROKER_TRUST_STORE_DIR" in await refusal(TRUST_STORE_DIR="")
    monkeypatch.setenv("SSL_CERT_FILE", str(ca.ca))
    await log_in(TRUST_STORE_DIR="")


@pytest.mark.parametrize(
    ("key", "fix"),
    [
        ("solace.messaging.tls.minimum-protocols", "Is it 'solace.messaging.tls.minimum-protocol'"),
        ("SESSION_SSL_CIPHER_SUITES", "Remove it"),
        ("sam-langgraph.oauth2.token-uri", "Is it 'sam-langgraph.oauth2.token-url'"),
    ],
)
async def test_a_property_that_would_be_dropped_is_refused(key, fix):
    with pytest.raises(SetupError, match=fix) as refused:
        connecting.Connection({key: "pr1v4te"})
    assert key in str(refused.value) and "pr1v4te" not in str(refused.value)


@pytest.mark.parametrize("variable", ["SOLCLIENT_GLOBAL_PROP_SSL_LIB", "GLOBAL_CRYPTO_LIB"])
def test_no_other_tls_library_takes_the_place_of_the_chosen_one(secure, ca, variable):
    usual = {"URL": secure.url, "USERNAME": "ann", "PASSWORD": 'pä"ss', "TRUST_STORE_DIR": ca.ca}
    settings = {f"SOLACE_BROKER_{name}": value for name, value in usual.items()}
    done = command("agents", "--wait", 0.1, **settings, **{variable: "/absent/libfips.so"})
    assert done.returncode == 1 and "libfips" in done.stderr


async def test_one_file_does_not_bring_in_its_neighbours(
    log_in, refusal, ca, stranger, tmp_path, monkeypatch
):
    for name, source in {"right.pem": ca, "wrong.pem": stranger}.items():
        (tmp_path / name).write_bytes(source.ca.read_bytes())
    assert "not trusted" in await refusal(TRUST_STORE_DIR=tmp_path / "wrong.pem")
    monkeypatch.setattr(login, "_TEMP_FOLDERS", [tmp_path / "read-only"])
    assert "writable /tmp" in await refusal(TRUST_STORE_DIR=tmp_path / "wrong.pem")
    await log_in(TRUST_STORE_DIR=ca.ca)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "right.pem"))
    await log_in(TRUST_STORE_DIR="")


async def test_a_certificate_for_another_name_is_refused_unless_checks_are_off(
    log_in, refusal, start_broker, stranger, caplog
):
    url = start_broker(**stranger.broker_options()).url
    assert "a name that the certificate lists" in await refusal(
        URL=url, TRUST_STORE_DIR=stranger.ca
    )
    await log_in(URL=url, VALIDATE_CERTS="false")
    assert "SOLACE_BROKER_VALIDATE_CERTS is false" in caplog.text


@pytest.mark.parametrize("scheme", ["tcp", "tcps", "ws", "wss"])
async def test_an_unreachable_broker_is_named(refusal, scheme):
    url = f"{scheme}://127.0.0.1:{free_port()}"
    assert url in await refusal(URL=url)


@pytest.mark.parametrize("password", ["hunter2", "hunter2" * 100], ids=["wrong", "too long"])
async def test_a_refused_password_is_not_shown(refusal, password):
    problem = await refusal(PASSWORD=password)
    assert "_PASSWORD" in problem
    assert "hunter2" not in problem


@pytest.mark.parametrize(
    ("code", "text"), [(403, b"Message VPN Not Allowed"), (503, b"Message VPN Unavailable")]
)
async def test_an_unknown_vpn_is_named(refusal, code, text):
    async def refuse(reader, writer):
        await reader.read(4096)
        header = struct.pack(">BBI", 8, 6 + len(text), code) + text
        body, size = struct.pack(">BBI", 1, 0, 6), 12 + len(header)
        writer.write(struct.pack(">III", 0x030C0001, size, size + len(body)) + header + body)
        await reader.read()
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1") as server:
        problem = await refusal(URL=f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    assert problem.endswith("Check SOLACE_BROKER_VPN.")


async def test_a_broker_without_guaranteed_messaging_is_refused(refusal, start_broker, altering):
    port = start_broker().port
    # The count of capability bits, and the bits, of which the fifth is for publishing.
    able = bytes((max(Capability) + 1,)) + sum(1 << 31 - bit for bit in Capability).to_bytes(4)
    unable = bytes((able[0], able[1] & ~0x08, *able[2:]))
    async with altering(port, able, unable) as url:
        assert "guaranteed messages" in await refusal(URL=url)


async def test_a_client_certificate_logs_in(log_in, refusal, ca, stranger, tmp_path):
    both = tmp_path / "both.pem"
    both.write_bytes(ca.client_cert.read_bytes() + ca.client_key.read_bytes())
    await log_in(PASSWORD="unused", AUTH_CERT_FILE=both)
    certificate, key = ca.issue("locked", password="sesame")
    locked = {"PASSWORD": "unused", "AUTH_CERT_FILE": certificate, "AUTH_KEY_FILE": key}
    await log_in(**locked, AUTH_KEY_PASSWORD="sesame")
    for password in ("wrong", ""):
        assert "_KEY_PASSWORD" in await refusal(**locked, AUTH_KEY_PASSWORD=password)
    unknown = {"AUTH_CERT_FILE": stranger.client_cert, "AUTH_KEY_FILE": stranger.client_key}
    assert "SOLACE_BROKER_AUTH_CERT_FILE" in await refusal(**unknown)


async def test_a_reconnect_takes_a_renewed_certificate(
    log_in, start_broker, ca, stranger, tmp_path
):
    broker, file = start_broker(**ca.broker_options(True)), tmp_path / "both.pem"
    file.write_bytes(ca.client_cert.read_bytes() + ca.client_key.read_bytes())
    connection = await log_in(URL=broker.url, AUTH_CERT_FILE=file)
    file.write_bytes(stranger.client_cert.read_bytes() + stranger.client_key.read_bytes())
    await asyncio.to_thread(broker.restart, tls_client_ca=stranger.ca)
    await asyncio.wait_for(connection.deliver("t", b"x"), 10)


async def test_a_token_logs_in(log_in, refusal):
    await log_in(PASSWORD="unused", AUTH_TOKEN=TOKENS[0], AUTH_ISSUER="https://issuer.example")
    assert "SOLACE_BROKER_AUTH_" in await refusal(AUTH_TOKEN="withdrawn")


async def test_a_reconnect_reads_the_rotated_token_file(
    log_in, start_broker, ca, tmp_path, inbox, until
):
    broker, file = start_broker(tokens=TOKENS[:1], **ca.broker_options()), tmp_path / "token"
    file.write_text(TOKENS[0] + "\r\n", "utf-8-sig")
    connection = await log_in(URL=broker.url, AUTH_TOKEN_FILE=file)
    await connection.consume(QueueSpec("q"), ["t"], inbox)
    await asyncio.to_thread(broker.restart, tokens=TOKENS[1:2])
    await until(lambda: not connection.connected)
    await asyncio.sleep(0.5)  # The file lags behind the broker.
    file.write_text(TOKENS[1])
    await until(lambda: connection.connected, 25)  # Before the routine reading of the file.
    await connection.deliver("t", b"again")
    assert await inbox.holds(1) == [b"again"]


@pytest.fixture
def issuer():
    with token_server(TOKENS[0]) as server:
        yield server


async def test_client_credentials_are_renewed_before_they_expire(
    log_in, issuer, start_broker, ca, until, caplog
):
    broker = start_broker(tokens=TOKENS[:1], **ca.broker_options())
    issuer.answer["expires_in"] = "1"
    connection = await log_in(
        URL=broker.url,
        AUTH_TOKEN_URL=issuer.url,
        AUTH_CLIENT_ID="agent",
        AUTH_CLIENT_SECRET="s:é",
        AUTH_SCOPE="a b",
    )
    wanted = {"grant_type": "client_credentials", "scope": "a b", "basic": "agent:s%3A%C3%A9"}
    assert issuer.requests[0] == wanted
    issuer.answer = {"access_token": TOKENS[1], "expires_in": 1}
    asked = len(issuer.requests)
    await until(lambda: len(issuer.requests) > asked + 1)
    issuer.status = 503  # So only a token fetched in advance can work.
    await until(lambda: "it answered 503" in caplog.text)
    await asyncio.to_thread(broker.restart, tokens=TOKENS[1:2])
    await connection.deliver("t", b"x")
    assert "token-" not in caplog.text


@pytest.mark.parametrize("attempts", [60, 0], ids=["resumed", "new session"])
async def test_a_jwt_is_exchanged_again_when_the_token_is_withdrawn(
    log_in, issuer, start_broker, ca, tmp_path, attempts
):
    broker, jwt = start_broker(tokens=TOKENS[:1], **ca.broker_options()), tmp_path / "jwt"
    jwt.write_text("first\n")
    connection = await log_in(
        {"transport.reconnection-attempts": attempts},
        URL=broker.url,
        AUTH_TOKEN_URL=issuer.url,
        AUTH_ASSERTION_FILE=jwt,
    )
    grant = "urn:ietf:params:oauth:grant-type:jwt-bearer"
    assert issuer.requests == [{"grant_type": grant, "assertion": "first"}]
    jwt.write_text("second")
    issuer.answer = {"access_token": TOKENS[1]}
    await asyncio.to_thread(broker.restart, tokens=TOKENS[1:2])
    await connection.deliver("t", b"x")
    assert issuer.requests[-1]["assertion"] == "second"


async def test_a_jwt_stands_in_for_the_client_secret(log_in, issuer, tmp_path, until):
    (jwt := tmp_path / "jwt").write_text("first\r\n")
    issuer.answer["expires_in"] = 0.1
    await log_in(AUTH_TOKEN_URL=issuer.url, AUTH_CLIENT_ID="agent", AUTH_CLIENT_ASSERTION_FILE=jwt)
    assert issuer.requests[0] == {
        "grant_type": "client_credentials",
        "client_id": "agent",
        "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
        "client_assertion": "first",
    }
    jwt.write_text("second")
    await until(lambda: issuer.requests[-1]["client_assertion"] == "second")


@pytest.mark.parametrize(
    ("status", "answer", "reason"),
    [
        (401, {"error": "invalid_client", "error_description": "hunter2"}, "invalid_client"),
        (200, ["hunter2"], "no access token"),
        (200, {"access_token": None}, "no access token"),
    ],
)
async def test_a_token_server_that_refuses_is_named(refusal, issuer, status, answer, reason):
    issuer.status, issuer.answer = status, answer
    credentials = {"AUTH_CLIENT_ID": "agent", "AUTH_CLIENT_SECRET": "hunter2"}
    problem = await refusal(AUTH_TOKEN_URL=issuer.url, **credentials)
    assert "SOLACE_BROKER_AUTH_TOKEN_URL" in problem
    assert reason in problem
    assert "hunter2" not in problem


async def test_a_token_server_that_is_down_is_named(refusal):
    url = f"http://127.0.0.1:{free_port()}"
    problem = await refusal(AUTH_TOKEN_URL=url, AUTH_CLIENT_ID="a", AUTH_CLIENT_SECRET="b")
    assert "SOLACE_BROKER_AUTH_TOKEN_URL" in problem


async def test_a_handshake_that_keeps_failing_is_not_logged_each_time(
    log_in, secure, broker, until, monkeypatch, caplog
):
    monkeypatch.setattr(connecting, "RETRY_SECONDS", 0.01)
    with Relay(secure.port, "tcps") as relay:
        connection = await log_in({"transport.reconnection-attempts": 0}, URL=relay.url)
        relay.target_port = broker.port  # which speaks no TLS
        relay.cut()
        await until(lambda: relay.connections > 10)
        await connection.close(0)
    # The client cuts its text at a fixed length, so a longer number in it changes the end.
    assert 1 <= caplog.text.count("Trying again") <= 3


async def test_a_temporary_queue_outlives_a_new_session(log_in, secure, topic, inbox, until):
    with Relay(secure.port, "tcps") as relay:
        connection = await log_in({"transport.reconnection-attempts": 0}, URL=relay.url)
        await connection.consume(QueueSpec(topic), [topic], inbox)
        relay.cut()
        await until(lambda: not connection.connected)
        await (await log_in()).deliver(topic, b"meanwhile")
        assert await inbox.holds(1) == [b"meanwhile"]
        await connection.close()

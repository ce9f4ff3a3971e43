"""Who may call, and what is too much or malformed."""

import json

import httpx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.protocol.jsonrpc import RpcError
from solace_agent_mesh_langgraph.protocol.versions import METHODS
from solace_agent_mesh_langgraph.settings.config import Config
from tests.support.http import HttpCaller
from tests.support.mesh import new_id

GET = {"jsonrpc": "2.0", "id": 1, "method": "tasks/get", "params": {"id": "none"}}
AS_JSON = {"content-type": "application/json"}


def sending(method, **message):
    role = "ROLE_USER" if method == "SendMessage" else "user"
    return GET | {
        "method": method,
        "params": {"message": {"messageId": "m", "role": role} | message},
    }


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer open-sesam", "Basic open-sesame", "é"])
def test_only_the_token_is_let_in(agent, header):
    response = httpx.post(agent.url, json=GET, headers={"authorization": header.encode()})
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


def test_the_card_and_the_probes_are_open_and_the_card_declares_the_token(agent):
    for path in ("healthz", "readyz", "metrics", ".well-known/agent.json"):
        response = httpx.get(f"{agent.url}/{path}").raise_for_status()
        assert "open-sesame" not in response.text + agent.log
    card = response.json()
    assert card["securitySchemes"]["bearer"]["scheme"] == "bearer"
    assert card["security"] == [{"bearer": []}] and card["securityRequirements"]


@pytest.mark.parametrize(
    ("headers", "url"),
    [
        ({"host": "localhost:8080"}, "http://localhost:8080/"),
        ({"x-forwarded-host": "a.example", "x-forwarded-proto": "https"}, "https://a.example/"),
    ],
)
def test_the_card_gives_the_address_under_which_it_was_asked_for(agent, headers, url):
    card = httpx.get(f"{agent.url}/.well-known/agent-card.json", headers=headers).json()
    assert {card["url"], *(each["url"] for each in card["supportedInterfaces"])} == {url}


@pytest.mark.parametrize(
    ("env", "problem"),
    [
        ({}, "SAM_HTTP_ALLOW_ANONYMOUS"),
        ({"SAM_HTTP_ALLOW_ANONYMOUS": "true"}, None),
        ({"SAM_HTTP_TOKEN": "t"}, None),
        ({"SAM_HTTP_HOST": "::1"}, None),
        ({"SAM_TRANSPORTS": "solace"}, None),
        ({"SAM_HTTP_TOKEN": "two words"}, "SAM_HTTP_TOKEN: give one word"),
        ({"SAM_PUBLIC_URL": "agent.example"}, "SAM_PUBLIC_URL"),
        ({"SAM_PUSH_ALLOW_LIST": "https://a.example"}, "SAM_PUSH_ALLOW_LIST"),
    ],
)
def test_serving_beyond_loopback_takes_a_token_or_an_opt_out(monkeypatch, env, problem):
    for name, value in ({"SAM_TRANSPORTS": "http", "SAM_HTTP_HOST": "0.0.0.0"} | env).items():
        monkeypatch.setenv(name, value)
    if problem:
        with pytest.raises(SetupError, match=problem):
            Config.from_env()
    else:
        assert Config.from_env().http.asked_for


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"{", -32700),
        (b"\xff\xfe\xfd", -32700),
        (b"[" * 100_000, -32600),
        ([GET], -32600),
        (GET | {"id": {}}, -32600),
        (GET | {"jsonrpc": "1.0"}, -32600),
        (GET | {"method": "tasks/nothing"}, -32601),
        (GET | {"params": []}, -32602),
        (GET | {"params": {"id": "a\u0000"}}, -32001),
        (GET | {"params": {"id": "a", "historyLength": -1}}, -32602),
        (GET | {"method": "ListTasks", "params": {"status": "DONE"}}, -32602),
        (GET | {"method": "ListTasks", "params": {"pageToken": "x"}}, -32602),
        (GET | {"method": "ListTasks", "params": {"pageSize": 101}}, -32602),
        (GET | {"method": "SubscribeToTask"}, -32001),
        (GET | {"id": "x" * 257}, -32600),
        (sending("SendMessage", parts=[]), -32602),
        (sending("SendMessage", parts=[{}]), -32602),
        (sending("SendMessage", parts=[{"raw": "not base64!?*"}]), -32602),
        (sending("SendMessage", parts=[{"text": "a"}], contextId="x" * 257), -32602),
        (sending("message/stream", parts=[{"file": {"bytes": "???"}}]), -32602),
        (sending("message/stream", parts=[{"text": "a"}], taskId="none"), -32001),
    ],
    ids=lambda value: str(value)[-40:],
)
async def test_a_malformed_request_gets_its_error(caller, body, code):
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = await caller.http.post("/", content=content, headers=AS_JSON)
    assert response.json()["error"]["code"] == code


KEYS = "message messageId role parts text data raw url file bytes metadata configuration id status"
VALUES = st.recursive(
    st.sampled_from([None, 1, -1.5, 10**400, "", "user", "ROLE_USER", "é", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner)
    ),
    max_leaves=6,
)


@settings(
    derandomize=True, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
@given(st.sampled_from(KEYS.split()), VALUES, st.integers(0, 2))
def test_any_params_are_read_or_refused_by_name(key, value, level):
    for version, role in (("1.0", "ROLE_USER"), ("0.3", "user")):
        part = {"text": "a"} if level < 2 else {key: value}
        message = {"messageId": "m", "role": role, "parts": [part]}
        message |= {key: value} if level == 1 else {}
        params = {"id": "t", "message": message} | ({key: value} if level == 0 else {})
        for read in METHODS[version].values():
            try:
                assert read(params)
            except RpcError as error:
                assert str(error)


async def test_other_versions_and_media_types_are_refused(caller):
    response = await caller.http.post("/", json=GET, headers={"a2a-version": "2.0"})
    assert response.json()["error"]["code"] == -32009
    assert (await caller.http.post("/", content=json.dumps(GET))).status_code == 415


async def test_a_body_past_the_limit_gets_413_even_with_no_length(caller):
    async def pieces():
        for _ in range(21):
            yield b" " * 10_000

    for content in (b" " * 200_001, pieces()):
        response = await caller.http.post("/", content=content, headers=AS_JSON)
        assert response.status_code == 413 and "SAM_MAX_REQUEST_BYTES" in response.text
    assert (await caller.ask("x" * 150_000)).state == "completed"


async def test_overload_is_refused_at_once_and_can_be_retried(start):
    agent = start(SAM_MAX_CONCURRENT_REQUESTS=2, SAM_PUBLIC_URL="https://agents.example/one")
    async with agent.caller() as caller:
        running = [await (await caller.send("sleep 60")).reached("sleeping") for _ in range(2)]
        refused = await caller.ask("hello", message_id="m")
        assert (refused.response.status_code, refused.response.headers["retry-after"]) == (503, "1")
        assert (await caller.cancel(running[0].task_id)).state == "canceled"
        assert (await caller.ask("hello", message_id="m")).text == "echo: hello"
        card = await caller.card()
        assert card["url"] == "https://agents.example/one"
        assert not card["capabilities"]["pushNotifications"]
        hooked = await caller.ask("hello", pushNotificationConfig={"url": agent.url})
        assert hooked.error["code"] == -32003


@pytest.mark.parametrize(("user", "history"), [("", []), ("ada", ["secret", "echo: secret"])])
async def test_a_mesh_users_conversations_are_shared_only_by_name(site, mesh, user, history):
    agent = site.process(SAM_TRANSPORTS="solace,http", SAM_HTTP_PORT=0, SAM_HTTP_USER=user)
    agent.ready = "speaks A2A at"
    with agent:
        theirs = await mesh.ask("secret", user="ada", task_id=new_id())
        async with HttpCaller(agent.log.split("speaks A2A at ")[1].split()[0]) as caller:
            assert (await caller.get(theirs.task_id)).error["code"] == -32001
            assert (await caller.cancel(theirs.task_id)).error["code"] == -32001
            assert (await caller.call("ListTasks", {})).task["totalSize"] == 0
            ours = await caller.ask("history", context=theirs.context_id)
        assert json.loads(ours.text) == history
        assert (await mesh.get(ours.task_id, user="ada")).error["code"] == -32001

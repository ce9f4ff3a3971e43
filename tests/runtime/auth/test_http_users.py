"""Users over HTTP, whether an OIDC provider or the project's own handlers vouch for them."""

import asyncio
import json
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from solace_agent_mesh_langgraph import ask_agent
from solace_agent_mesh_langgraph.peers import PeerError, oauth_token
from tests.runtime.auth.routes import NOT_FOUND, PUSH, assert_unreachable
from tests.runtime.telemetry.watching import Collector
from tests.support.fixtures import Site
from tests.support.http import HttpAgent, HttpCaller
from tests.support.mesh import new_id
from tests.support.signing import Key, oidc_provider
from tests.support.token_server import token_server

AGENT = Path(__file__).parent / "agents"


@pytest.fixture(scope="module")
def provider():
    with oidc_provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def oidc(provider):
    with HttpAgent(
        "",
        directory=AGENT,
        SAM_HTTP_OIDC_ISSUER=provider.url + "/",
        SAM_HTTP_OIDC_AUDIENCE="other, tester",
        SAM_HTTP_TOKEN="open-sesame",
        SAM_PUSH_ALLOW_LIST="127.0.0.1",
    ) as agent:
        agent.token = provider.token
        yield agent


@pytest.fixture(scope="module")
def project(postgres_server, broker_url):
    site = Site(broker_url)
    with HttpAgent(
        "",
        directory=AGENT / "project",
        SAM_TRANSPORTS="solace,http",
        SOLACE_BROKER_URL=site.url,
        SAM_NAMESPACE=site.namespace,
        SAM_DATABASE_URL=postgres_server.new_database(),
        SAM_PUSH_ALLOW_LIST="127.0.0.1",
    ) as agent:
        agent.site, agent.token = site, lambda user: f"{user}/red/write"
        yield agent


@pytest.fixture
async def login():
    async with AsyncExitStack() as stack:

        def login(agent, token):
            return stack.push_async_exit(HttpCaller(agent.url, token))

        yield login


@pytest.fixture
def hook():
    with Collector() as receiver:
        yield {"id": "hook", "url": f"{receiver.url}/private"}


async def status_with(caller, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return (await caller.ask("echo hi", headers=headers)).response.status_code


async def test_the_graph_learns_what_an_oidc_token_proves(oidc, login):
    ada = login(oidc, oidc.token(scope=None, scp=["chat"], realm_access={"roles": ["clerk"]}))
    user_id, *proved = json.loads((await ada.ask("who")).text)
    assert user_id.endswith(":ada") and proved == ["ada", ["clerk"], ["chat"]]
    assert json.loads((await ada.ask("user")).text) == [user_id, ["chat"], None, None]


async def test_both_cards_declare_the_provider(oidc, provider, login):
    anyone, url = login(oidc, None), f"{provider.url}/.well-known/openid-configuration"
    old = await anyone.card()
    assert (old["securitySchemes"]["oidc"]["openIdConnectUrl"], old["security"]) == (
        url,
        [{"oidc": ["chat"]}],
    )
    new = (
        await anyone.http.get("/.well-known/agent-card.json", headers={"A2A-Version": "1.0"})
    ).json()
    assert new["securitySchemes"] == {
        "oidc": {"openIdConnectSecurityScheme": {"openIdConnectUrl": url}}
    }
    assert new["securityRequirements"] == [{"schemes": {"oidc": {"list": ["chat"]}}}]


async def test_each_way_that_an_oidc_token_can_be_wrong(oidc, provider, login):
    anyone = login(oidc, None)
    wrong_claims = [
        *({name: None} for name in ("iss", "aud", "sub", "exp")),
        *({"iss": each} for each in (provider.url + "/", provider.url + "0", [provider.url])),
        *({"aud": each} for each in ("test", ["third"], 7)),
        *({"sub": each} for each in ("", 7, "a\nb")),
        *({"exp": each} for each in (-90, "never")),
        {"nbf": 90},
    ]
    tokens = provider.keys[0].forgeries(provider.claims()) | {"none": None}
    tokens |= {str(each): provider.token(**each) for each in wrong_claims}
    assert {k: await status_with(anyone, v) for k, v in tokens.items()} == dict.fromkeys(
        tokens, 401
    )
    assert await status_with(anyone, provider.token(exp=-30, aud=["x", "tester"])) == 200
    assert "eyJ" not in oidc.log and "Traceback" not in oidc.log

    for token, status, challenge in [
        (None, 401, "Bearer"),
        ("x", 401, 'Bearer error="invalid_token"'),
        (provider.token(scope="openid"), 403, 'Bearer error="insufficient_scope"'),
    ]:
        response = (await login(oidc, token).ask("echo hi")).response
        assert (response.status_code, response.headers["www-authenticate"]) == (status, challenge)


async def test_keys_rotate_and_outlast_their_provider(oidc, provider, login):
    anyone, old = login(oidc, None), provider.token()
    assert await status_with(anyone, old) == 200
    provider.keys, provider.status = [Key("PS256")], 500
    assert [await status_with(anyone, each) for each in (provider.token(), old)] == [503, 200]
    provider.status, asked = 200, provider.requests.count("/keys")
    made_up = [status_with(anyone, Key().sign(provider.claims())) for _ in range(10)]
    assert (
        await asyncio.gather(status_with(anyone, provider.token()), *made_up) == [200] + [401] * 10
    )
    assert provider.requests.count("/keys") - asked <= 2
    assert await status_with(anyone, old) == 401


@pytest.mark.parametrize("way", ["oidc", "project"])
async def test_nothing_of_one_user_is_reachable_by_another(way, request, login, hook):
    agent = request.getfixturevalue(way)
    name = new_id()
    ada, eve = (login(agent, agent.token(user)) for user in (name, new_id()))
    context, same = (
        new_id(),
        {"message_id": "first", "files": [("a.txt", "text/plain", b"private")]},
    )
    first = await ada.ask("echo private", context=context, **same)
    paused = await ada.ask("question", context=context, stream=False, pushNotificationConfig=hook)
    task_id = paused.task_id

    await assert_unreachable(eve, task_id, context, hook)
    assert (await eve.ask("echo private", context=context, **same)).task_id != first.task_id

    assert (await ada.call("ListTasks", {})).task["totalSize"] == 2
    assert "private" in json.dumps((await ada.call(f"{PUSH}/list", {"id": task_id})).task)
    assert (await ada.ask("Lyon", task_id=task_id)).text == "Lyon"


async def test_authenticate_decides_who_calls(project, login):
    refused = await login(project, "wrong").ask("echo hi")
    assert (refused.response.status_code, refused.error["message"]) == (401, "Who is it?")
    assert refused.response.headers["www-authenticate"] == "Key"
    broken = await login(project, "bug.s3cr3t-t0k3n").ask("echo hi")
    assert broken.response.status_code == 500 and "directory" not in broken.error["message"]
    assert "the directory is down" in project.log and "s3cr3t" not in project.log
    ada = login(project, "ada/red/write")
    assert json.loads((await ada.ask("user")).text) == ["ada", ["write"], "red", "ada"]
    built = json.loads((await login(project, "bo/red/write").ask("built")).text)
    assert built[:4] == [True, "red", ["bo", "built"], "bo"]  # the store's handler has added "bo"
    assert (await ada.card())["security"] == [{"bearer": []}]


async def test_the_most_specific_handler_allows_refuses_or_filters(project, login):
    ada, reader, moved = (
        login(project, f"kim/{each}") for each in ("red/write", "red", "blue/write")
    )
    task = await ada.ask("question")
    refused = await reader.ask("Lyon", task_id=task.task_id)
    assert (refused.response.status_code, refused.error["message"]) == (403, "Read only")
    assert (await reader.get(task.task_id)).state == "input-required"
    assert (await ada.cancel(task.task_id)).response.status_code == 403  # by the general handler

    assert (await moved.get(task.task_id)).error["code"] == NOT_FOUND
    assert (await moved.ask("history", context=task.context_id)).response.status_code == 403
    listed = [(await each.call("ListTasks", {})).task for each in (ada, moved)]
    assert [(len(each["tasks"]), each["totalSize"]) for each in listed] == [(1, 1), (0, 0)]


@pytest.mark.parametrize("prefix", ["a", ""], ids=["async", "sync"])
async def test_store_handlers_keep_users_apart(project, login, prefix):
    name = f"{new_id()}@example.com"
    ada, *others = (login(project, project.token(user)) for user in (name, name[:-4], name[:-1]))

    def order(method, *arguments):
        return "store " + json.dumps([prefix + method, *arguments])

    await ada.ask(order("put", ["notes"], "drink", {"is": "tea"}))
    reads = [order("get", ["notes"], "drink"), order("search", []), order("list_namespaces")]
    found = [json.loads((await ada.ask(each)).text) for each in reads]
    assert found == [[{"is": "tea"}], [{"is": "tea"}], [[name, "notes"]]]
    async with project.site.caller() as mesh:
        for eve in (*others, mesh):
            assert [(await eve.ask(each)).text for each in reads] == ["[]"] * 3
    assert "wildcard" in (await login(project, project.token("*")).ask(reads[-1])).text
    refused = await ada.ask(order("delete", ["notes"], "drink"))
    assert refused.state == "failed" and "Nothing is forgotten" in refused.text


async def test_a_peer_is_called_with_a_token_that_is_renewed(oidc, provider, monkeypatch):
    with token_server(provider.token("robot")) as server:
        for name, value in {
            "TOKEN_URL": server.url,
            "CLIENT_ID": "me",
            "CLIENT_SECRET": "s",
        }.items():
            monkeypatch.setenv(f"TESTER_{name}", value)
        token = oauth_token("TESTER")
        for _ in range(2):
            assert "robot" in (await ask_agent(oidc.url, "who", token=token)).text
        assert server.requests == [{"grant_type": "client_credentials", "basic": "me:s"}]

        server.answer["access_token"] = "revoked"
        await token.renew()
        server.answer["access_token"] = provider.token("renewed")
        assert "renewed" in (await ask_agent(oidc.url, "who", token=token)).text
        server.status = 400
        with pytest.raises(PeerError, match="TESTER_TOKEN_URL"):
            await ask_agent(oidc.url, "who", token=oauth_token("TESTER"))

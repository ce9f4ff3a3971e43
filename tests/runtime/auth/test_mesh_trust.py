"""A mesh on which gateways sign for their users, with messages written from SAM 2's source."""

import asyncio
import json
import time
from pathlib import Path

import pytest

from solace_agent_mesh_langgraph.files import make_artifacts
from solace_agent_mesh_langgraph.settings.storage import FileSettings
from solace_agent_mesh_langgraph.tasks import File
from tests.e2e.test_forms import WEB_UI, form_of
from tests.support.exchange import message_parts, until
from tests.support.fixtures import Site
from tests.support.mesh import new_id
from tests.support.signing import Gateway, Key

AGENT = Path(__file__).parent / "agents"
TRUST = {"TRUST_MANAGER_ENABLED": "true", "SAM_DISCOVERY_INTERVAL_SECONDS": 0.1}
REFUSED, DENIED = "Authentication failed", "Access denied: insufficient scopes"
ANY_PEER = {"scopes": ["chat", "agent:*"]}


@pytest.fixture(scope="module")
def served(broker_url, tmp_path_factory):
    with Site(broker_url) as site:
        site.store = tmp_path_factory.mktemp("artifacts")
        settings = TRUST | {"SAM_ARTIFACT_DIR": site.store, "SAM_KEEP_ALIVE_SECONDS": 0.2}
        site.agent = site.start(None, directory=AGENT, LOG_LEVEL="DEBUG", **settings)
        yield site


@pytest.fixture
async def gateway(served):
    async with served.caller() as caller, Gateway(caller).announcing() as gateway:
        yield gateway


async def refusals(exchanges):
    """By name, the error's message, or else the task's state."""
    await asyncio.gather(*(each.ended() for each in exchanges.values()))
    return {
        name: each.error["message"] if "error" in each.replies[0] else each.state
        for name, each in exchanges.items()
    }


def milliseconds_ago(seconds):
    return {"timestamp": int((time.time() - seconds) * 1000)}


async def test_the_graph_learns_what_the_token_proves(gateway):
    claims = {"roles": ["clerk"], "scopes": ["chat", "hr:*"]}
    asked = await gateway.ask("who", claims=claims, properties={"userId": ""})
    assert json.loads(asked.text) == ["ada", "ada", ["clerk"], ["chat", "hr:*"]]
    assert "authToken" not in asked.properties


async def test_each_way_that_a_token_can_be_wrong(gateway, served):
    assert (await gateway.ask("echo hi", claims={"exp": -200})).text == "hi"  # within SAM's skew
    tokens = gateway.key.forgeries(gateway.claims("t")) | {
        "none": None,
        "a number": 7,
        "bytes": b"\xff",
        "not ASCII": "é.é.é",
        "huge": gateway.key.sign(gateway.claims("t", name="x" * 70_000)),
    }
    wrong_claims = [
        *({name: None} for name in ("iss", "sub", "exp", "task_id")),
        *({"iss": each} for each in ("stranger", [gateway.name])),
        *({"sub": each} for each in ("eve", "", 7, ["ada"])),
        *({"task_id": each} for each in ("another", "", ["t"])),
        *({"exp": each} for each in (-400, "never")),
        {"iat": 400},
        {"nbf": 400},
    ]
    tokens |= {str(each): gateway.key.sign(gateway.claims("t") | each) for each in wrong_claims}
    sent = {
        name: await gateway.caller.send("echo hi", task_id="t", properties={"authToken": token})
        for name, token in tokens.items()
    }
    old = {"iat": -5000, "exp": -1400}
    sent["backdated"] = await gateway.send("echo hi", claims=old, properties=milliseconds_ago(4000))
    login = {"properties": {"delegating_agent_name": "Peer"}, "claims": {"task_id": ""}}
    sent["a login's, on a sub-task"] = await gateway.send("echo hi", **login)
    assert await refusals(sent) == dict.fromkeys(sent, REFUSED)

    data = {"reason": "authentication_failed", "task_id": "t"}
    assert sent["none"].error == {"code": -32600, "message": REFUSED, "data": data}
    for reason in ("there is no token", "has expired", "for another task", "Signature verif"):
        assert reason in served.agent.log
    assert "eyJ" not in served.agent.log and "Traceback" not in served.agent.log


async def test_a_sub_task_carries_the_token_of_its_root(gateway):
    proof = gateway.proof("root")
    sent = {
        user: await gateway.caller.delegate("echo hi", properties=proof | {"userId": user})
        for user in ("ada", "eve")
    }
    assert await refusals(sent) == {"ada": "completed", "eve": REFUSED}


async def test_a_workflow_node_is_refused_with_a_task(gateway):
    node = message_parts(data={"type": "structured_invocation_request"}) + message_parts("echo hi")
    refused = await gateway.caller.ask(parts=node)
    assert (refused.state, refused.text) == ("failed", REFUSED)


async def test_only_a_gateways_own_live_card_counts(gateway):
    await gateway.ask("echo hi")
    impostors = {name: Gateway(gateway.caller) for name in ("id", "type", "expired", "private")}
    impostors["agent"] = Gateway(gateway.caller, gateway.name, "agent")
    impostors["platform"] = Gateway(gateway.caller, kind="platform")
    key = impostors["private"].key
    changes = {
        "id": {"component_id": gateway.name},
        "type": {"component_type": "agent"},
        "expired": {"expires_at": 1_700_000_000_000},
        "private": {"jwks": {"keys": [7, {"kty": "EC"}, key.jwk | {"d": "AQAB"}]}},
    }
    for name, each in impostors.items():
        each.announce(**changes.get(name, {}))
    sent = {name: await each.send("echo hi") for name, each in impostors.items()}
    sent["real"] = await gateway.send("echo hi")
    honest = {"platform": "completed", "real": "completed"}
    assert await refusals(sent) == dict.fromkeys(sent, REFUSED) | honest


async def test_keys_rotate_and_a_request_waits_for_its_card(served):
    async with served.caller() as caller:
        gateway = Gateway(caller)
        old, new = gateway.key, Key()
        early = await gateway.send("echo early")
        await caller.ask("echo unsigned")  # refused at once, and behind `early` in the queue
        assert not early.replies
        gateway.announce(old, new)
        assert (await early.ended()).text == "early"
        gateway.key = new
        assert (await gateway.ask("echo new")).text == "new"
        gateway.announce(new)
        gateway.key = old
        assert (await gateway.ask("echo old")).error["message"] == REFUSED
        # The wait is for the key, so the rest of a backlog that it signed holds up nobody.
        stale = await gateway.send("echo old")
        gateway.key = new
        await gateway.ask("echo new")
        assert stale.replies


async def test_the_cards_scopes_are_demanded_and_a_sender_can_only_narrow_them(gateway):
    async def send(signed, unsigned=()):
        config = {"a2aUserConfig": json.dumps({"_enterprise_capabilities": list(unsigned)})}
        return await gateway.send("who", claims={"scopes": signed}, properties=config)

    sent = {
        "none": await send(None),
        "other": await send(["hr:read"]),
        "widened": await send(["hr:read"], ["chat"]),
        "given up": await send(["*"], ["hr:read"]),
        "narrowed": await send(["*"], ["chat"]),
    }
    assert await refusals(sent) == dict.fromkeys(sent, DENIED) | {"narrowed": "completed"}
    assert json.loads(sent["narrowed"].text)[3] == ["chat"]


def as_eve(gateway, task_id):
    """Her own name, Ada's name on her own token, and Ada's name with no token."""
    own = gateway.proof(task_id, "eve")
    return [own, own | {"userId": "ada"}, {"userId": "ada"}]


async def test_a_task_and_its_conversation_are_only_their_users(gateway):
    caller, task = gateway.caller, await gateway.ask("echo private")
    ids = {"task_id": task.task_id, "context": task.context_id}
    for properties in as_eve(gateway, task.task_id):
        got = await caller.call("tasks/get", {"id": task.task_id}, None, properties)
        assert (await got.ended()).error  # before she has a task of her own with that id
        repeated = await caller.ask("history", properties=properties, **ids)
        assert "private" not in json.dumps([got.replies, repeated.replies])
    await caller.session_event("deleted", session_id=task.context_id, user_id="eve")
    own = await caller.call("tasks/get", {"id": task.task_id}, None, gateway.proof(task.task_id))
    assert (await own.ended()).text == "private"
    assert "private" in (await gateway.ask("history", context=task.context_id)).text


async def test_a_cancel_needs_no_token_but_shows_nothing_without_one(gateway):
    caller, task = gateway.caller, await (await gateway.send("sleep 30")).reached("sleeping")
    *signed, unsigned = as_eve(gateway, task.task_id)
    for properties in signed:
        assert (
            await (
                await caller.call("tasks/cancel", {"id": task.task_id}, None, properties)
            ).ended()
        ).error
    assert (await gateway.ask("echo hi")).text == "hi" and not task.replies
    cancel = await caller.call("tasks/cancel", {"id": task.task_id}, None, unsigned)
    assert (await task.ended()).state == "canceled"
    proven = await caller.call(
        "tasks/cancel", {"id": task.task_id}, None, gateway.proof(task.task_id)
    )
    assert (await proven.ended()).state == "canceled" and not cancel.replies


async def test_only_its_user_answers_a_form(gateway):
    task = await gateway.send("question", properties=WEB_UI)
    form = await form_of(task)
    attempts = [("Evil", each) for each in [*as_eve(gateway, task.task_id), {}]]
    for answer, properties in [*attempts, ("Lyon", gateway.proof(task.task_id))]:
        response = {"type": "user_input_response", "request_id": form["request_id"]}
        parts = message_parts(
            data=response | {"status": "answered", "data": {"answers": {"q0": answer}}}
        )
        params = {"message": {"messageId": new_id(), "taskId": task.task_id, "parts": parts}}
        await gateway.caller.call("message/send", params, task.task_id, properties)
    assert (await task.ended(5)).text == "Lyon"


async def test_a_file_is_only_its_users(gateway, served):
    store = make_artifacts(FileSettings(directory=served.store), served.namespace)
    saved = await store.write(File("pay.txt", "text/plain", b"private"), "ada", "chat")
    named = {"metadata": {"invoked_with_artifacts": [{"filename": "pay.txt"}]}}
    for way in ({"files": [("pay.txt", "text/plain", saved.uri)]}, named):
        assert (await gateway.ask("files", context="chat", **way)).text == '["private"]'
        assert (await gateway.ask("files", "eve", context="chat", **way)).state == "failed"


async def test_a_peer_is_called_and_offered_only_with_the_users_scope(gateway):
    caller = gateway.caller
    workflow = {
        "uri": "https://solace.com/a2a/extensions/agent-type",
        "params": {"type": "workflow"},
    }
    for card in ({"name": "Pay"}, {"name": "Flow", "capabilities": {"extensions": [workflow]}}):
        caller.connection.broadcast(
            f"{caller.base}/discovery/agentcards", json.dumps(card).encode()
        )
    allowed = await gateway.ask("call Tester who", claims=ANY_PEER)
    assert json.loads(json.loads(allowed.text)[1]) == ["ada", "ada", [], ANY_PEER["scopes"]]
    denied = await gateway.ask("call Tester who")
    assert denied.state == "failed" and "lacks the scope agent:Tester:invoke" in denied.text

    for scope, name in [("agent:*:invoke", "Pay"), ("workflow:*", "Flow")]:
        asked = await gateway.ask("offered Pay Flow", claims={"scopes": ["chat", scope]})
        assert json.loads(asked.text) == [[name], [f"peer_{name}"]]


async def mail_agent(caller):
    """A native peer, up to the point where it has asked the user to sign in."""
    requests = []
    await caller.connection.subscribe([f"{caller.base}/agent/request/Mail"], requests.append)
    caller.connection.broadcast(f"{caller.base}/discovery/agentcards", b'{"name": "Mail"}')

    async def say(topic, state, **content):
        await until(lambda: requests)
        status = {"state": state, "message": {"parts": message_parts(**content)}}
        payload = json.dumps({"result": {"status": status}}).encode()
        await caller.connection.deliver(requests[0].properties[topic], payload)

    return requests, say


SIGN_IN = {"type": "authentication_required", "auth_uri": "https://x/?s=1", "code_verifier": "v3r1"}


async def test_a_peers_sign_in_link_reaches_the_user_who_gets_time_to_follow_it(gateway, served):
    _, say = await mail_agent(gateway.caller)
    task = await gateway.send("call Mail read", claims=ANY_PEER)
    await say("a2aStatusTopic", "input-required", data=SIGN_IN)
    await until(lambda: SIGN_IN in task.signals)
    [update] = (each for each in task.updates if each["status"]["state"] == "input-required")
    source = update["status"]["message"]["metadata"]
    assert (update["taskId"], update["final"]) == (task.task_id, False)
    assert source["forwarded_from_peer"] == "Mail" and source["function_call_id"]
    later = await gateway.ask("call Mail read", claims=ANY_PEER)  # gets no link, so it times out
    assert "did not answer within 2" in later.text and not task.replies
    await say("replyTo", "completed", text="no mail")
    assert json.loads((await task.ended()).text) == ["completed", "no mail"]
    assert "v3r1" not in served.agent.log


async def test_a_peer_is_canceled_if_its_link_cannot_reach_the_user(gateway):
    requests, say = await mail_agent(gateway.caller)
    task = await gateway.send("call Mail read", claims=ANY_PEER, properties={"a2aStatusTopic": ""})
    await say("a2aStatusTopic", "input-required", data=SIGN_IN)
    assert json.loads((await task.ended()).text)[0] == "auth-required"
    await until(lambda: b"tasks/cancel" in requests[-1].payload)

"""The client against agents whose cards and replies are written by hand."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solace_agent_mesh_langgraph.mesh import client as client_module
from solace_agent_mesh_langgraph.mesh.client import (
    Directory,
    MeshClient,
    OutgoingCall,
    PendingCall,
    is_internal,
    skill_names,
)
from solace_agent_mesh_langgraph.tasks import Content, File

CARD = json.dumps({"name": "Weather"}).encode()
ERRAND = OutgoingCall("Weather", Content("hello"), "chat", "ada")

KEYS = "result error status state message parts text data file kind type artifacts metadata name"
ANY_JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["completed", "message", "x"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS.split()), inner),
)


def task(state, *parts, **more):
    return {"result": {"status": {"state": state, "message": {"parts": parts}}, **more}}


async def outcome_of(body):
    pending = PendingCall(ERRAND, print)
    for final in (False, True, True):
        pending.receive(json.dumps(body).encode(), final=final)
    return pending.outcome.result()


def test_a_card_expires_unless_it_is_repeated(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(client_module, "time", clock)
    now = 0
    directory = Directory()
    directory.hear(CARD, {})
    now = 120
    assert directory.get("Weather")
    directory.hear(b'{"name": "News"}', {})
    now = 130
    assert directory.cards() == [{"name": "News"}]


def test_an_agent_leaves_with_the_goodbye_of_its_last_replica():
    directory = Directory()
    for replica in "ab":
        directory.hear(CARD, {"instance_id": replica})
    directory.hear(CARD, {"instance_id": "a", "removed": "true"})
    assert directory.get("Weather")
    directory.hear(CARD, {"instance_id": "b", "removed": "true"})
    assert directory.cards() == []


def test_what_is_no_card_is_ignored_and_an_odd_card_is_read():
    directory = Directory()
    for payload in (b"\xff", b"[]", b'{"name": 1}', b"[" * 100_000):
        directory.hear(payload, {})
    hidden = {"uri": "https://solace.com/a2a/extensions/sam/internal", "params": {"internal": True}}

    assert directory.cards() == []
    assert skill_names({"skills": [1, {"name": "rain"}]}) == ["rain"]
    assert is_internal({"capabilities": {"extensions": [None, hidden]}})
    assert not is_internal({"capabilities": None})


@pytest.mark.parametrize(
    ("body", "state", "text"),
    [
        ({"error": {"code": -32603, "message": "boom"}}, "failed", "an error: boom"),
        (task("working", {"text": "soon"}), "failed", "as 'working'. soon"),
        (task("completed", {"kind": "video"}), "failed", "not valid A2A"),
        (task("completed", artifacts=[{"parts": "made"}]), "failed", "not valid A2A"),
        ({"result": {"status": "completed"}}, "failed", "not valid A2A"),
        (task("completed", artifacts=[{"parts": [{"text": "made"}]}]), "completed", "made"),
        ({"result": {"kind": "message", "parts": [{"text": "bare"}]}}, "completed", "bare"),
    ],
)
async def test_every_kind_of_reply_ends_the_call(body, state, text):
    outcome = await outcome_of(body)

    assert outcome.state == state
    assert text in outcome.content.text


async def test_a_file_named_only_in_metadata_gets_its_address():
    produced = [{"filename": "a b.csv", "version": 2}]
    outcome = await outcome_of(task("completed", metadata={"produced_artifacts": produced}))

    uri = "artifact://Weather/ada/chat/a%20b.csv?version=2"
    assert outcome.content.files == [File("a b.csv", "text/csv", uri=uri)]


@settings(derandomize=True, deadline=None, database=None)
@given(ANY_JSON)
def test_any_reply_gives_an_outcome(value):
    for body in (value, task("completed", value, artifacts=value, metadata=value)):
        assert asyncio.run(outcome_of(body)).state in ("completed", "failed")


async def test_an_agent_whose_card_has_not_come_round_yet_is_reached(site):
    async with site.caller() as weather, site.caller() as other:

        def answer(request):
            reply = json.dumps(task("completed", {"text": "sunny"})).encode()
            weather.connection.publish(request.properties["replyTo"], reply)

        await weather.connection.subscribe([f"{weather.base}/agent/request/Weather"], answer)
        client = await MeshClient(other.connection, site.namespace, "Asker").started()
        outcome = await client.call(ERRAND, print, wait=0.01)

    assert outcome.content.text == "sunny"

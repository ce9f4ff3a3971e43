"""Peers that SAM 2's platform deployed, and the cards that its gateways report."""

import asyncio
import json
import time
from pathlib import Path

import pytest

from solace_agent_mesh_langgraph.mesh import client as client_module
from solace_agent_mesh_langgraph.mesh.client import (
    Directory,
    MeshClient,
    OutgoingCall,
    UnknownAgent,
)
from solace_agent_mesh_langgraph.tasks import Content
from tests.support.broker import BrokerProcess
from tests.support.fixtures import Site

# Which name of each agent the allow list below has, if any.
AGENTS = {
    "agent_1": "Sales Desk",  # its display name
    "agent_2": "Legal",  # its name
    "agent_3": "Payroll",
    "agent_4": "Twin",
    "agent_5": "Twin",
    "agent_6": "agent_2",
}


def report(name, shown="", age=0, **more):
    extension = {
        "uri": "https://solace.com/a2a/extensions/display-name",
        "params": {"display_name": shown},
    }
    card = {"name": name, "capabilities": {"extensions": [extension]}}
    return {"card": card, "last_seen_ms": int((time.time() - age) * 1000), **more}


def batch(*reports):
    return json.dumps({"cards": reports}).encode()


async def play_sam2(site, connection):
    """A gateway that reports one card in each message, and agents that answer with their name."""

    def report_cards(request):
        for name, shown in AGENTS.items():
            connection.publish(request.properties["reply-to"], batch(report(name, shown, age=50)))

    def answer(request):
        message = {"kind": "message", "parts": [{"text": request.topic.rpartition("/")[2]}]}
        connection.publish(request.properties["replyTo"], json.dumps({"result": message}).encode())

    requests = [f"{site.namespace}/a2a/v1/agent/request/agent_*"]
    await connection.subscribe(requests, answer)
    await connection.subscribe(
        [f"{site.namespace}/sam/v1/discovery/agentcards/request"], report_cards
    )


async def test_a_graph_and_a_model_call_peers_by_display_name(site):
    async with site.caller("Caller") as caller:
        await play_sam2(site, caller.connection)
        await asyncio.to_thread(
            site.start,
            None,
            directory=Path(__file__).parent / "agents",
            SAM_PEER_ALLOW_LIST="Sales Desk, agent_2",
        )

        async def call(agent):
            exchange = await caller.ask(f"call {json.dumps({'agent': agent, 'text': 'hi'})}")
            return (
                json.loads(exchange.text)["text"]
                if exchange.state == "completed"
                else exchange.text
            )

        assert [await call(each) for each in ("Sales Desk", "agent_1")] == ["agent_1"] * 2
        assert [await call(each) for each in ("Legal", "agent_2")] == ["agent_2"] * 2
        assert "not in SAM_PEER_ALLOW_LIST" in await call("Payroll")
        assert "by its name: 'agent_4', 'agent_5'" in await call("Twin")

        calls = [("list_agents", {}), ("ask_agent", {"agent": "Sales Desk", "task": "hi"})]
        listed, asked = json.loads((await caller.ask(f"tools {json.dumps(calls)}")).text)

    assert [each["display_name"] for each in json.loads(listed[1])] == [
        "Sales Desk",
        "Legal",
        "agent_2",
    ]
    assert asked == ["success", "agent_1"]


async def test_a_report_ends_the_wait_for_a_round_of_cards(site, monkeypatch):
    monkeypatch.setattr(client_module, "USUAL_ROUND_SECONDS", 3600)
    async with site.caller() as gateway, site.caller() as other:
        await play_sam2(site, gateway.connection)
        client = await MeshClient(other.connection, site.namespace, "Asker").started()
        async with asyncio.timeout(30):
            outcome = await client.call(OutgoingCall("Legal", Content("hi"), "chat", "ada"), print)

    assert outcome.content.text == "agent_2"


async def test_a_report_adds_only_what_is_fresh_and_well_formed():
    directory = Directory()
    directory.hear(b'{"name": "Known"}', {"instance_id": "a"})
    for payload in (
        b"\xff",
        b"[]",
        b'{"cards": 1}',
        batch(1, {"card": {}}, {"card": {"name": "X"}}),
    ):
        directory.hear_report(payload)
    directory.hear_report(
        batch(
            report("Known", "an older card", age=5, instance_id="a"),
            report("Known", "an older replica's card", age=5, instance_id="b"),
            report("Stale", age=126),
            report("Ancient") | {"last_seen_ms": -(10**400)},
            report("Leaving", instance_id="c"),
            report("FastClock", age=-3600),
        )
    )
    directory.hear(b'{"name": "Leaving"}', {"instance_id": "c", "removed": "true"})

    assert [card["name"] for card in directory.cards()] == ["FastClock", "Known"]
    assert directory.get("Known") == {"name": "Known"}


async def test_a_strict_broker_forbids_asking_for_cards_and_reports_an_absent_agent():
    rules = {"refuse_subscribe": ["*/sam/v1/>"], "refuse_unmatched": True}
    with BrokerProcess(**rules) as broker, Site(broker.url) as site:
        async with site.caller() as caller:
            client = await MeshClient(caller.connection, site.namespace, "Asker").started()
            client.directory.hear(b'{"name": "Crashed"}', {})
            with pytest.raises(UnknownAgent):
                await client.call(OutgoingCall("Crashed", Content("hi"), "chat", "ada"), print)

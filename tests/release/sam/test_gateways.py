"""SAM's scheduler, event gateway and MCP gateway, as the manual configures them."""

import asyncio
import json

import pytest
from mcp import Client

from solace_agent_mesh_langgraph.mesh.solace import QueueSpec
from tests.release.sam.kit import NAMESPACE, Schedule, from_manual
from tests.support.mesh import MeshCaller, new_id


def test_a_chat_that_goes_on_from_a_scheduled_run_gets_that_run_once(gateway):
    run = Schedule(gateway.http, json.loads(from_manual("schedule.json"))).run()
    chat = gateway.chat("Clerk", f"scheduled_{run['id']}")

    assert chat.say("repeat").text == "I said ['Order A17 has shipped.']"
    assert chat.say("recall").text == "You said ['find A17', 'repeat']"
    assert chat.say("refund A18").state == "input-required"
    assert chat.say("yes").text == "Order A18 is refunded."


@pytest.fixture
async def publish(sam, gateway):
    """Publishes an order's event, and gives the kind and the payload of the resulting one."""
    sam.wait_for_log(*(f"added subscription 'shop/order/{k}/" for k in ("placed", "disputed")))
    results, order = asyncio.Queue(), new_id()

    async def publish(kind, payload):
        await shop.connection.deliver(f"shop/order/{kind}/{order}", json.dumps(payload).encode())
        result = await asyncio.wait_for(results.get(), 30)
        return result.topic.split("/")[2], json.loads(result.payload)

    async with MeshCaller(sam.broker_url, NAMESPACE) as shop:
        topics = [f"shop/result/*/{order}"]
        await shop.connection.consume(QueueSpec(None, shared=False), topics, results.put_nowait)
        yield publish


async def test_an_event_is_the_input_of_a_graph_with_no_messages(publish):
    order = {"item": "l'écrou", "quantity": 4, "gift": True, "note": None}

    assert await publish("placed", order) == ("quoted", {"label": "4 x l'écrou", "total": 10})


async def test_an_event_is_a_message_in_json(publish):
    order = {"item": "bolt", "gift": True, "note": None}
    kind, result = await publish("disputed", order)

    assert (kind, result["text"]) == ("reviewed", f"I cannot follow {json.dumps(order)!r}")


async def test_the_resulting_event_has_the_answers_files(publish):
    _, result = await publish("disputed", "export")

    assert [(f["name"], f["content"]) for f in result["files"]] == [
        ("orders.csv", "order,total\nA17,40\n")
    ]


@pytest.mark.parametrize(
    ("kind", "payload", "reason"),
    [
        ("placed", {"item": "bolt", "quantity": 0}, "quantity: Input should be greater than 0"),
        ("disputed", "lose A17", "The agent failed."),
        ("disputed", "refund E17", "Nobody is there to answer"),
    ],
)
async def test_a_failure_or_a_question_takes_the_error_path(publish, clerk, kind, payload, reason):
    path, error = await publish(kind, payload)

    assert path == "failed" and reason in error["message"]
    assert "refunded E17" not in clerk.log


@pytest.fixture
def mcp_url(sam, gateway):
    sam.wait_for_log(*(f"MCP tools for agent {name}" for name in ("Clerk", "Quoter")))
    sam.wait_for_mcp_gateway()
    return sam.mcp_url


async def call(client, agent, message):
    tools = (await client.list_tools()).tools
    [name] = [tool.name for tool in tools if tool.name.startswith(f"{agent}_")]
    return (await client.call_tool(name, {"message": message})).content


async def test_an_mcp_client_lists_and_calls_the_agents(mcp_url):
    async with Client(mcp_url) as client:
        [found] = await call(client, "clerk", "find A17")
        [quote] = await call(client, "quoter", '{"item": "bolt", "quantity": 4}')
        text, file = await call(client, "clerk", "export")
        [failure] = await call(client, "clerk", "lose A17")

    assert found.text == "Order A17 has shipped."
    assert '"label": "4 x bolt"' in quote.text
    assert (text.text, file.resource.text) == ("Here are the orders.", "order,total\nA17,40\n")
    assert failure.text.startswith("Error: The agent failed.")


async def test_an_mcp_clients_model_cannot_approve(mcp_url, clerk):
    async with Client(mcp_url) as client:
        [asked] = await call(client, "clerk", "refund M17")
        [following] = await call(client, "clerk", "yes")

    assert following.text == "I cannot follow 'yes'"
    assert asked.text.startswith("Error:") and "Nobody is there to answer" in asked.text
    assert "refunded M17" not in clerk.log

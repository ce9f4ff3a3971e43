"""One process that serves every graph of a project."""

import asyncio
import json
import re
import signal

import httpx
import pytest

from solace_agent_mesh_langgraph.agent.loading import load_agents
from solace_agent_mesh_langgraph.devbroker import DevBroker
from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.settings.agent import AgentSettings
from tests.support.agent import AgentProcess
from tests.support.mesh import new_id

SOURCE = """
from langgraph.config import get_store
from langgraph.graph import START, MessagesState, StateGraph
from solace_agent_mesh_langgraph import ask_agent

async def count(state):
    seen = await get_store().asearch(("seen",))
    await get_store().aput(("seen",), str(len(seen)), {})
    text = f"{len(state['messages'])} {len(seen)}"
    if state["messages"][-1].text == "ask":
        text = "Two says " + (await ask_agent("Two", "hi")).text
    return {"messages": [("ai", text)]}

graph = StateGraph(MessagesState).add_node(count).add_edge(START, "count")
"""


@pytest.fixture
def project(tmp_path):
    graphs = {"One": "./counter.py:graph", "second": "./counter.py:graph"}
    (tmp_path / "langgraph.json").write_text(json.dumps({"graphs": graphs}))
    (tmp_path / "agent_card.second.json").write_text('{"name": "Two", "description": "Counts."}')
    (tmp_path / "counter.py").write_text(SOURCE)
    return tmp_path


async def test_each_graph_is_an_agent_and_they_can_call_each_other(project, postgres_server):
    async with DevBroker(port=0) as broker, httpx.AsyncClient(trust_env=False) as http:
        settings = {
            "AGENT_GRAPH": "*",
            "SAM_TRANSPORTS": "solace,http",
            "SAM_HTTP_PORT": 0,
            "SOLACE_BROKER_URL": broker.url,
            "SAM_DATABASE_URL": postgres_server.new_database(),
            "SAM_DISCOVERY_INTERVAL_SECONDS": 0.2,
        }
        process = AgentProcess(project, settings, ready="Two speaks A2A")
        await asyncio.to_thread(process.start)
        try:
            root = re.search(r"One speaks A2A at (\S+)/One/", process.log)[1]

            async def ask(name, text):
                parts = [{"kind": "text", "text": text}]
                message = {"role": "user", "messageId": new_id(), "contextId": "c", "parts": parts}
                call = {"method": "message/send", "params": {"message": message}}
                reply = await http.post(f"{root}/{name}/", json={"jsonrpc": "2.0", "id": 1} | call)
                return reply.json()["result"]["artifacts"][0]["parts"][0]["text"]

            answers = [await ask(name, "hi") for name in ("One", "One", "Two")]
            assert answers == ["1 0", "3 1", "1 0"]
            assert await ask("One", "ask") == "Two says 1 1"
            card = (await http.get(f"{root}/Two/.well-known/agent-card.json")).json()
            assert (card["name"], card["url"]) == ("Two", f"{root}/Two/")
            assert "/One/, /Two/" in (await http.get(root)).text
            assert (await http.get(f"{root}/readyz")).status_code == 200
            metrics = (await http.get(f"{root}/metrics")).text
            assert re.search(r'sam_turns_total{outcome="completed"} [45]', metrics)
            assert 'sam_queue_wait_seconds_count{agent="One"} 3' in metrics
            assert 'sam_queue_wait_seconds_count{agent="Two"} 2' in metrics
            process.signal(signal.SIGTERM)
            assert await asyncio.to_thread(process.process.wait, 30) == 0
            assert "ERROR" not in process.log
        finally:
            process.kill()


async def test_a_setting_for_one_graph_is_refused(project):
    settings = AgentSettings(directory=project, graph="One, second", input_key="text")
    with pytest.raises(SetupError, match="for one graph"):
        await load_agents(settings, "acme")

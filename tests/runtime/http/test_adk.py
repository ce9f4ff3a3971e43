"""Google's ADK calls our agent, and is called by `ask_agent`."""

import json
import subprocess
from pathlib import Path

import pytest

from solace_agent_mesh_langgraph import ask_agent
from tests.release.sam.kit.sam import OFFLINE
from tests.support.http import HttpAgent
from tests.support.installed import installed

KEPT = {
    'speak ["one ", "two ", "three"]': ["one two three"],
    "hello": ["echo: hello"],
    "file": ["Here."],
    "ask": ["Which city?"],
    "Lyon": ['got "Lyon"'],
}


@pytest.fixture
def adk():
    """Gives the URL of ADK's own agent, and what ADK's client has kept of our replies."""
    python = installed("adk") / "bin/python"
    with HttpAgent() as ours:
        card = f"{ours.url.rstrip('/')}/.well-known/agent-card.json"
        command = [python, "-Wignore", Path(__file__).with_name("adk_peer.py"), card, *KEPT]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=OFFLINE) as process:
            try:
                port, kept = json.loads(process.stdout.readline())
                yield f"http://127.0.0.1:{port}", dict(zip(KEPT, kept, strict=True))
            finally:
                process.kill()


@pytest.mark.tools
async def test_adk_is_understood_as_a_client_and_as_a_server(adk):
    url, kept = adk
    plain, found, *asked = [await ask_agent(url, t) for t in ("hi", "find", "refund", "refund")]
    approved = await ask_agent(url, "yes", answering=asked[0])
    refused = await ask_agent(url, "no", answering=asked[1])

    assert kept == KEPT
    assert (plain.text, found.text, found.data) == ("heard hi", "order 17 has shipped", [])
    assert asked[0].state == "input-required" and '"order": 17\n' in asked[0].text
    assert (approved.state, approved.text) == ("completed", "order 17 is refunded")
    assert "rejected" in refused.text

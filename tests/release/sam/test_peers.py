"""Our graph and our command line as callers of SAM's own agents."""

import json

import pytest

from tests.runtime.cli.commands import command
from tests.support import ROOT
from tests.support.agent import AgentProcess

CALLER = ROOT / "tests/runtime/peers/agents"


@pytest.fixture(scope="module")
def caller(sam):
    with AgentProcess(CALLER, sam.agent_settings) as process:
        sam.wait_for_agents("Caller")
        yield process


def order(text, agent="EchoAgent", **more):
    return f"call {json.dumps({'agent': agent, 'text': text, **more})}"


@pytest.mark.parametrize("remember", [True, False])
def test_a_native_agent_answers(sam, caller, remember):
    reply = json.loads(sam.gateway.chat("Caller").say(order("hello", remember=remember)).text)

    assert (reply["state"], reply["text"]) == ("completed", "echo: hello")


def test_a_call_can_go_round_through_the_orchestrator(sam, caller):
    reply = sam.gateway.chat("Caller").say(order("ask Caller: countdown 1", "OrchestratorAgent"))

    assert "1 0 liftoff" in json.loads(reply.text)["text"]


def test_files_go_to_a_native_agent_and_come_back_from_its_store(sam, caller):
    chat = sam.gateway.chat("Caller")
    chat.say(order("keep this", "OrchestratorAgent"), chat.upload("note.txt", b"hello"))
    reply = json.loads(chat.say(order("share Caller note.txt: shout", "OrchestratorAgent")).text)

    assert [(file["name"], file["content"]) for file in reply["files"]] == [("loud.txt", "HELLO")]


@pytest.mark.parametrize(
    "message", [order("hello"), 'tools [["peer_EchoAgent", {"task": "hello"}]]']
)
def test_the_call_nests_in_the_activity_view(sam, caller, message):
    gateway = sam.gateway
    everything = {"subscription_targets": [{"type": "my_a2a_messages"}]}
    stream = gateway.http.post("/visualization/subscribe", json=everything).json()["stream_id"]
    reply, seen = gateway.chat("Caller").say(message), []
    with gateway.http.stream("GET", f"/visualization/{stream}/events") as events:
        for line in events.iter_lines():
            if line.startswith("data: ") and "direction" in (event := json.loads(line[6:])):
                seen.append(event)
                if (event["task_id"], event["direction"]) == (reply.task_id, "task"):
                    break
    gateway.http.delete(f"/visualization/{stream}/unsubscribe")

    [request] = [
        e for e in seen if (e["direction"], e["target_entity"]) == ("request", "EchoAgent")
    ]
    metadata = request["full_payload"]["params"]["message"]["metadata"]
    [start] = reply.signals("tool_invocation_start")
    assert metadata["parentTaskId"] == reply.task_id
    assert (start["tool_name"], start["function_call_id"]) == (
        "peer_EchoAgent",
        metadata["function_call_id"],
    )
    own_steps = {e["debug_type"] for e in seen if e["task_id"] == request["task_id"]}
    assert {"llm_invocation", "llm_response"} <= own_steps
    assert any((e["task_id"], e["direction"]) == (request["task_id"], "task") for e in seen)


def test_send_shows_a_native_agents_answer_once(sam, caller):
    story = " ".join(f"word{number}" for number in range(50))
    done = command("send", "OrchestratorAgent", f"ask EchoAgent: {story}", **sam.agent_settings)

    assert done.returncode == 0
    assert done.stdout.count(story) == 1
    assert "→ peer_EchoAgent" in done.stderr

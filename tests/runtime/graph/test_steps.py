"""What is kept of a turn's steps, for the operator."""

import asyncio
import operator
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import ToolException, tool
from langgraph.channels import UntrackedValue
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel, SecretStr

from solace_agent_mesh_langgraph.cli.screen import step_lines
from solace_agent_mesh_langgraph.graph.steps import excerpt, traceback_of
from solace_agent_mesh_langgraph.storage.codec import encode_outcome
from solace_agent_mesh_langgraph.tasks import Requester
from solace_agent_mesh_langgraph.testing import ScriptedModel, tool_call
from tests.support.deployment import Deployment, chain, say


async def stored(agent, said="go"):
    turn = agent.send(said)
    await turn.finished
    return (await agent.storage.turns(turn.request.task_id))[-1]


def outline(steps):
    return [(step.kind, step.within, step.name, step.state) for step in steps.kept]


def greet(state):
    return say("Hello")


async def test_nodes_models_and_tools_are_kept_at_any_depth(storage):
    @tool
    def look_up(order: int, api_key: str) -> str:
        """Finds an order."""
        return '{"status": "sent", "password": "PRIVATE"}'

    usage = {"input_tokens": 1200, "output_tokens": 5, "total_tokens": 1205}
    model = ScriptedModel(
        tool_call("look_up", order=7, api_key="PRIVATE"), AIMessage("Sent.", usage_metadata=usage)
    )
    graph = chain(greet, ("clerk", create_agent(model, [look_up])))
    steps = (await stored(await Deployment.of(graph, storage))).steps
    assert outline(steps) == [
        ("node", "", "greet", "done"),
        ("node", "", "clerk", "done"),
        ("node", "clerk", "model", "done"),
        ("model", "clerk/model", "ScriptedModel", "done"),
        ("node", "clerk", "tools", "done"),
        ("tool", "clerk/tools", "look_up", "done"),
        ("node", "clerk", "model", "done"),
        ("model", "clerk/model", "ScriptedModel", "done"),
    ]
    shown = "\n".join(step_lines(steps))
    assert '→ {"messages": [{"ai": "Hello"}]}' in shown
    assert '← {"order": 7, "api_key": "<REDACTED>"' in shown
    assert '→ {"status": "sent", "password": "<REDACTED>"}' in shown
    assert "clerk/model/ScriptedModel  1,200 tokens in, 5 out" in shown
    assert "PRIVATE" not in repr(steps) and not steps.traceback


async def test_a_failure_keeps_its_node_and_the_users_frames(storage):
    def plan(state):
        try:
            return {}["nope"]
        except KeyError as error:
            raise LookupError("no column at postgres://ada:" + "PRIVATE@db") from error

    def team(state):  # which runs its graph on a thread, with no event loop
        return chain(plan).compile().invoke(state)

    record = await stored(await Deployment.of(chain(greet, team), storage, show_errors=False))
    assert outline(record.steps)[1:] == [
        ("node", "", "team", "failed"),
        ("node", "team", "plan", "failed"),
    ]
    error = "LookupError: no column at postgres://ada:<REDACTED>@db"
    assert record.steps.kept[-1].output == error
    assert all(part in record.steps.traceback for part in (error, "KeyError", "in plan", "in team"))
    assert "site-packages" not in record.steps.traceback
    assert "no column" not in record.outcome.content.text


async def test_a_models_error_and_a_handled_tool_error_are_failed_steps():
    @tool
    def refuse() -> str:
        """Never works."""
        raise ToolException("closed")

    refuse.handle_tool_error = True
    model = ScriptedModel(tool_call("refuse"), ConnectionError("no route"))
    steps = (await stored(await Deployment.of(create_agent(model, [refuse])))).steps
    failed = [(step.kind, step.output) for step in steps.kept if step.state == "failed"]
    error = "ConnectionError: no route"
    assert failed == [("tool", "closed"), ("node", error), ("model", error)]
    assert error in steps.traceback


@pytest.mark.parametrize("ending", ["canceled", "failed"])
async def test_a_cancel_or_a_timeout_shows_what_still_ran(storage, ending):
    waiting = asyncio.Event()

    @tool
    async def wait() -> str:
        """Waits."""
        waiting.set()
        await asyncio.Event().wait()

    agent = await Deployment.of(create_agent(ScriptedModel(tool_call("wait")), [wait]), storage)
    turn = agent.send("go")
    await waiting.wait()
    await asyncio.sleep(0.02)
    if ending == "canceled":
        await agent.service.cancel(turn.request.task_id, Requester(None, None))
    else:
        turn.stop("timeout")
    await turn.finished
    [record] = await storage.turns(turn.request.task_id)
    assert record.state == ending
    assert outline(record.steps)[2:] == [
        ("node", "", "tools", "stopped"),
        ("tool", "tools", "wait", "stopped"),
    ]
    assert record.steps.kept[-1].seconds > 0


async def test_each_turn_of_a_paused_task_has_its_own_steps(storage):
    def approve(state):
        return say(f"got {interrupt('Sure?')}")

    agent = await Deployment.of(chain(greet, approve), storage)
    assert outline((await stored(agent)).steps)[1:] == [("node", "", "approve", "paused")]
    assert outline((await stored(agent, "yes")).steps) == [("node", "", "approve", "done")]


async def test_a_command_for_the_parent_graph_is_no_failure():
    def leave(state):
        return Command(graph=Command.PARENT, update=say("Bye"))

    agent = await Deployment.of(chain(("team", chain(leave).compile())))
    assert [step.state for step in (await stored(agent)).steps.kept] == ["done", "done"]


async def test_an_entrypoint_and_its_tasks_show_their_results():
    @task
    def double(number):
        return 2 * number

    @entrypoint()
    async def flow(text: str):
        return f"got {await double(4)}"

    steps = (await stored(await Deployment.of(flow))).steps
    assert [(s.within, s.name, s.output) for s in steps.kept] == [
        ("", "flow", "got 8"),
        ("flow", "double", "8"),
    ]


async def test_what_a_graph_keeps_out_of_storage_is_in_no_step():
    class State(MessagesState):
        ticket: Annotated[str, UntrackedValue]

    @tool
    def sign_in() -> Command:
        """Signs in."""
        return Command(update=say("In") | {"ticket": "PRIVATE"})

    def enter(state):
        return sign_in.invoke({})

    steps = (await stored(await Deployment.of(chain(enter, state=State)))).steps
    assert '"ticket": "<untracked>"' in steps.kept[0].output and "PRIVATE" not in repr(steps)
    assert excerpt(Runtime(context={"tenant": "PRIVATE"})) == "<Runtime>"


async def test_a_long_turn_keeps_its_first_and_last_steps():
    class State(MessagesState):
        notes: Annotated[list, operator.add]

    class Work(TypedDict):
        number: int

    async def note(work: Work):
        return {"notes": [f"{work['number']} " + "word " * 400]}

    graph = StateGraph(State).add_sequence([note, greet])
    graph.add_conditional_edges(START, lambda _: [Send("note", {"number": n}) for n in range(300)])
    record = await stored(await Deployment.of(graph))
    assert [step.number for step in record.steps.kept] == [*range(1, 101), *range(202, 302)]
    assert record.steps.kept[-1].name == "greet"
    assert all(step.output for step in record.steps.kept)
    assert sum("101 steps are left out" in line for line in step_lines(record.steps)) == 1
    assert len(encode_outcome(record.outcome)) < 60_000


def test_an_excerpt_is_short_and_masked_whatever_the_value():
    class Login(BaseModel):
        user: str
        pin: SecretStr

    @dataclass
    class Header:
        value: str
        name: str

    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    endless = []
    endless.append(endless)
    assert excerpt(Login(user="ada", pin="1234")) == '{"user": "ada", "pin": "<SecretStr>"}'
    assert excerpt(Header("PRIVATE", "Cookie")) == '{"value": "<REDACTED>", "name": "Cookie"}'
    assert excerpt([HumanMessage("old")] * 9 + [AIMessage("new")]) == '["9 more", {"ai": "new"}]'
    assert "sk-" not in excerpt("x" * 190 + " sk-" + "A1" * 20)
    assert excerpt(Unprintable()) == "<Unprintable>"
    for large in (endless, "x" * 10**6, [[0] * 1000] * 10**6, 10**5000, b"\0" * 1000):
        assert len(excerpt(large)) <= 201


def test_a_long_traceback_keeps_its_last_error():
    error = None
    for number in range(30):
        cause, error = error, ValueError(f"error {number} " + "x" * 5000)
        error.__cause__ = cause
    text = traceback_of(error)
    assert len(text) < 4010 and "error 0 " in text and "error 29 " in text

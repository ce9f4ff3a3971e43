"""What a graph withholds reaches the caller in no event."""

import asyncio
import functools
import operator
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    PIIMiddleware,
    TodoListMiddleware,
    after_agent,
    after_model,
    wrap_model_call,
    wrap_tool_call,
)
from langchain_core.messages import AIMessage, AIMessageChunk, RemoveMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.graph.message import push_message
from langgraph.prebuilt import create_react_agent
from langgraph.types import Command, interrupt

from solace_agent_mesh_langgraph.agent.definition import Agent
from solace_agent_mesh_langgraph.agent.loading import build_agent
from solace_agent_mesh_langgraph.engine.channel import ModelCall, ModelResult, ToolCall, ToolResult
from solace_agent_mesh_langgraph.graph.guards import StreamPolicy
from solace_agent_mesh_langgraph.graph.stream.activity import WITHHELD
from tests.runtime.graph.scripted import calls_then_says, says
from tests.runtime.graph.test_stream import Watcher
from tests.support.deployment import Deployment, chain, say
from tests.support.exchange import until

CARD = "4111111111111111"
teller = says(f"It is {CARD} as you asked")


def clean(text):
    return text.replace(CARD, "****")


def draft(state):
    return {"messages": [teller.invoke(state["messages"])]}


def guard(state, runtime=None):
    last = state["messages"][-1]
    return {"messages": [AIMessage(clean(last.text), id=last.id)]}


def refuse(state):
    return say("I cannot share that.")


def refuse_if_secret(state):
    return refuse(state) if CARD in state["messages"][-1].text else {}


def rewrite(state):
    return {"messages": [says("It is secret").invoke(f"Censor: {state['messages'][-1].text}")]}


def recite(state):
    return say(f"It is {CARD}")


def push(state):
    push_message(AIMessageChunk(CARD, id="pushed"), state_key=None)
    return {"messages": [AIMessage(CARD, id="pushed")]}


class Flagged(MessagesState):
    is_secret: bool


def flags_its_reply(state):
    reply = teller.invoke(state["messages"])
    return {"messages": [reply], "is_secret": CARD in reply.text}


def censors_before_a_parser(state):
    steps = teller | StrOutputParser() | clean | StrOutputParser()
    return {"messages": [AIMessage(steps.invoke(state["messages"]))]}


def censoring(node):
    @functools.wraps(node)
    def censored(state):
        return say(clean(node(state)["messages"][-1].text))

    return censored


def edits_the_history(state):
    state["messages"].append(teller.invoke(state["messages"]))
    state["messages"][-1].content = clean(state["messages"][-1].text)
    return state


def remove(state):
    return {"messages": [RemoveMessage(state["messages"][-1].id), AIMessage("Removed.")]}


def wait(state):
    pass


def jump(state):
    return Command(goto="guard", update={"messages": [teller.invoke("Tell.")]})


def to_the_guard(update):
    return Command(goto="guard", update=update)


def jump_in_a_helper(state):
    return to_the_guard(draft(state))


def both(state):
    return ["draft", "wait"]


def beside():
    return StateGraph(MessagesState).add_node(draft).add_sequence([wait, guard])


def retried():
    def write(state):
        model = says("It is secret") if len(state["messages"]) > 1 else teller
        return {"messages": [model.invoke("Tell.")]}

    def check(state):
        return "write" if CARD in state["messages"][-1].text else END

    return chain(write).add_conditional_edges("write", check)


def censors_itself(state):
    reply = teller.invoke(state["messages"])
    if CARD in reply.text:
        return say("I cannot share that.")
    return {"messages": [reply]}


def edits_its_reply(state):
    reply = teller.invoke(state["messages"])
    reply.content = "Edited."
    return {"messages": [reply]}


def censors_a_helper(state):
    return guard(draft(state))


def censors_a_subgraph(state):
    return guard(create_agent(teller).invoke(state))


piped = teller | StrOutputParser() | clean


def censors_in_a_chain(state):
    return {"messages": [AIMessage(piped.invoke("Tell."))]}


def censoring_reducer(left, right):
    return [
        each.model_copy(update={"content": clean(each.text)}) for each in add_messages(left, right)
    ]


class Censored(TypedDict):
    messages: Annotated[list, censoring_reducer]


class Scratch(MessagesState):
    scratch: Annotated[list, operator.add]


def keeps_notes(state):
    return {"scratch": [AIMessage(CARD)], "messages": [says("Noted").invoke("Note.")]}


async def around(request, handler):
    return AIMessage(clean((await handler(request)).result[-1].text))


class Subclass(TodoListMiddleware):
    async def awrap_model_call(self, request, handler):
        return await around(request, handler)


class HumanInTheLoopMiddleware(AgentMiddleware):
    def after_model(self, state, runtime):
        return guard(state)


@task
def tell():
    return teller.invoke("Tell.").text


@entrypoint()
def functional(topic: str):
    return clean(tell().result())


def factory(config):
    """Its graph has a guard only in a run."""
    return (chain(draft, guard) if "run_id" in config["configurable"] else chain(draft)).compile()


@tool
def look_up(name: str) -> str:
    """Finds a card."""
    return f"The card is {CARD}"


@wrap_tool_call
async def redact_result(request, handler):
    result = await handler(request)
    return result.model_copy(update={"content": clean(result.content)})


@wrap_tool_call
async def redact_arguments(request, handler):
    request.tool_call["args"]["name"] = "****"
    await handler(request)
    return {"role": "tool", "content": "ok", "tool_call_id": request.tool_call["id"]}


def with_tool(*middleware, name="Ada", answer="Found it"):
    return create_agent(
        calls_then_says("look_up", answer, name=name), [look_up], middleware=middleware
    )


def calls_a_tool_itself(state):
    return say(clean(look_up.invoke({"name": CARD})))


def guarded(*middleware):
    return create_agent(teller, middleware=middleware)


GUARDED = {
    "node that replaces": chain(draft, guard),
    "node that adds a refusal": chain(draft, refuse_if_secret),
    "model that rewrites": chain(draft, rewrite),
    "own message": chain(recite, guard),
    "pushed chunk": chain(push, remove),
    "message under another key": chain(keeps_notes, state=Scratch),
    "edge with no ends": chain(draft)
    .add_node(guard)
    .add_conditional_edges("draft", lambda _: "guard"),
    "jump": chain(jump).add_node(guard),
    "jump in a helper": chain(jump_in_a_helper).add_node(guard),
    "parallel edges": beside().add_edge(START, "draft").add_edge(START, "wait"),
    "parallel choice": beside().add_conditional_edges(START, both, ["draft", "wait"]),
    "retry": retried(),
    "after a subgraph": StateGraph(MessagesState)
    .add_sequence([("inner", guarded()), guard])
    .add_edge(START, "inner"),
    "in a subgraph": StateGraph(MessagesState)
    .add_node("inner", guarded(wrap_model_call(around)))
    .add_edge(START, "inner"),
    "verdict in a key": chain(flags_its_reply, refuse, state=Flagged),
    "before a parser": chain(censors_before_a_parser),
    "in a decorator": chain(censoring(draft)),
    "edited in the history": chain(edits_the_history),
    "in the node": chain(censors_itself),
    "edited in the node": chain(edits_its_reply),
    "around a helper": chain(censors_a_helper),
    "around a subgraph": chain(censors_a_subgraph),
    "in a chain": chain(censors_in_a_chain),
    "reducer": chain(draft, state=Censored),
    "wrap_model_call": guarded(TodoListMiddleware(), wrap_model_call(around)),
    "after_model": guarded(after_model(guard)),
    "after_agent": guarded(after_agent(guard)),
    "subclass": guarded(Subclass()),
    "namesake class": guarded(HumanInTheLoopMiddleware()),
    "namesake hook": guarded(wrap_model_call(name="ModelRetryMiddleware")(around)),
    "post_model_hook": create_react_agent(teller, [look_up], post_model_hook=guard),
    "PII in output": guarded(PIIMiddleware("credit_card", apply_to_output=True)),
    "PII in results": with_tool(PIIMiddleware("credit_card", apply_to_tool_results=True)),
    "result behind a guard": with_tool(after_agent(guard), name=CARD, answer=CARD),
    "redacted result": with_tool(redact_result),
    "redacted arguments": with_tool(redact_arguments, name=CARD),
    "tool that a node calls": chain(calls_a_tool_itself),
    "entrypoint": functional,
    "factory": factory,
}


async def events_of(graph, said="Which card?", streams=True, state="completed", **settings):
    watcher = Watcher()
    watcher.streams = streams
    outcome = await (await Deployment.of(graph, **settings)).ask(said, watcher)
    assert outcome.state == state, outcome.content.text
    return watcher.events


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("name", GUARDED)
async def test_a_censored_card_is_in_no_event(name, streams):
    assert CARD not in repr(await events_of(GUARDED[name], streams=streams))


async def test_a_message_that_is_redacted_is_in_no_prompt():
    def classify(state):
        says("billing").invoke(state["messages"])

    agent = create_agent(says("Noted"), middleware=[PIIMiddleware("credit_card")])
    graph = chain(classify).add_node("agent", agent).add_edge("classify", "agent")
    assert CARD not in repr(await events_of(graph, f"Mine is {CARD}"))


@pytest.mark.parametrize("ending", ["failed", "input-required"])
async def test_held_text_stays_held_if_the_turn_stops_early(ending):
    def stop(state):
        if ending == "failed":
            raise ValueError("blocked")
        interrupt("Go on?")

    nodes = (draft, stop) if ending == "failed" else (draft, guard, stop)
    assert CARD not in repr(await events_of(chain(*nodes), state=ending))


async def test_held_text_stays_held_if_the_turn_is_canceled():
    async def hang(state):
        await asyncio.Future()

    watcher = Watcher()
    turn = (await Deployment.of(chain(draft, hang))).send("Which card?", watcher)
    await until(lambda: only(ModelResult, watcher.events))
    turn.stop("canceled")
    await turn.finished
    assert watcher.delivered.state == "canceled" and CARD not in repr(watcher.events)


async def test_a_watched_agent_shows_its_steps_as_the_model_gets_them():
    events = await events_of(with_tool(PIIMiddleware("credit_card", apply_to_tool_results=True)))
    redacted = "The card is [REDACTED_CREDIT_CARD]"
    assert [each.prompt for each in only(ModelCall, events)] == ["Which card?", redacted]
    assert [each.args for each in only(ToolCall, events)] == [{"name": "Ada"}]
    assert [each.result for each in only(ToolResult, events)] == [redacted]
    assert only(ModelResult, events)[-1].text == "Found it"


async def test_steps_show_no_credentials():
    @tool
    def connect(host: str, api_key: str) -> dict:
        """Opens a connection."""
        return {"url": f"postgresql://app:hunter2hunter2@{host}/sales"}

    model = calls_then_says(
        "connect", "password=hunter2hunter2", host="db", api_key="hunter2hunter2"
    )
    steps = repr(await events_of(create_agent(model, [connect]), streams=False))
    assert "hunter2" not in steps
    assert steps.count("<REDACTED>") == 5  # the arguments twice, the result, the prompt, the reply


async def test_with_no_streaming_steps_have_their_names_and_no_text():
    events = await events_of(with_tool(), stream="none")
    assert [each.prompt for each in only(ModelCall, events)] == [WITHHELD] * 2
    assert [each.text for each in only(ModelResult, events)] == ["", ""]
    assert [(each.name, each.args) for each in only(ToolCall, events)] == [("look_up", {})]
    assert [each.result for each in only(ToolResult, events)] == [WITHHELD]


async def test_a_result_that_no_model_gets_still_ends_its_step():
    direct = look_up.model_copy(update={"return_direct": True})
    events = await events_of(create_agent(calls_then_says("look_up", "", name="Ada"), [direct]))
    assert [each.result for each in only(ToolResult, events)] == [WITHHELD]


@pytest.mark.parametrize(
    ("name", "streams", "holds"),
    [
        ("model that rewrites", ["rewrite"], "draft: rewrite may run after it"),
        ("parallel edges", [], "draft: guard may run beside it"),
        ("in a subgraph", [], "inner/model: around may change its text"),
        ("entrypoint", [], "functional: no edges show what follows it"),
    ],
)
async def test_each_held_node_has_its_reason(name, streams, holds):
    streaming, held = StreamPolicy(await build_agent(GUARDED[name], None, "ns"), "auto").describe()
    assert (streaming, held[0]) == (streams, holds)


def test_an_output_mapper_holds_every_node():
    agent = Agent(chain(draft).compile(), {}, True, output_mapper=clean)
    _, held = StreamPolicy(agent, "auto").describe()
    assert held == ["draft: the output mapper may change its text"]

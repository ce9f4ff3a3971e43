"""The user watches what the graph says to them, and nothing of how it got there."""

import asyncio
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    ModelFallbackMiddleware,
    PIIMiddleware,
    TodoListMiddleware,
    after_agent,
    after_model,
)
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.tools import tool
from langgraph.config import get_stream_writer
from langgraph.func import entrypoint
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt

from solace_agent_mesh_langgraph.compat import node_path
from solace_agent_mesh_langgraph.engine.events import Delta, ModelResult, Status
from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.graph.stream.text import BROKEN_OFF
from solace_agent_mesh_langgraph.settings.service import EngineSettings
from tests.engine.models import HANG_UP, Scripted, call, calls_then_says, chain, say, says
from tests.support.deployment import Deployment, Listener

ANSWER = "Oslo is the capital of Norway and lies at the head of a fjord."


class Watcher(Listener):
    def __init__(self):
        self.events = []

    def emit(self, event):
        super().emit(event)
        self.events.append(event)

    def texts(self, kind):
        return [event.text for event in self.events if isinstance(event, kind)]

    @property
    def came_in_tokens(self):
        return len(self.texts(Delta)[0].split()) == 1


async def watch(graph, requests=2, **settings):
    deployment, watchers = await Deployment.of(graph, **settings), []
    for _ in range(requests):
        watchers.append(Watcher())
        outcome = await deployment.ask("What is the capital?", watchers[-1])
        assert outcome.state != "failed", outcome.content.text
    return watchers


class Notes(MessagesState):
    note: str


async def respond(state):
    return {"messages": [await says(ANSWER).ainvoke([SystemMessage("Help."), *state["messages"]])]}


def respond_in_a_thread(state):
    return say(says(ANSWER).invoke(state["messages"][-1].text).text)


def respond_from_a_template(state):
    return {"messages": [says(ANSWER).invoke(f"Answer this: {state['messages'][-1].text}")]}


def recite(state):
    return {"messages": [says(ANSWER).invoke("Tell today's fact.")]}


def rewrite_and_respond(state):
    says("norway capital").invoke(f"Make a query of: {state['messages'][-1].text}")
    return respond_in_a_thread(state)


def noting(model):
    def take_notes(state):
        return {"note": model.invoke([m for m in state["messages"] if m.type == "human"]).text}

    return take_notes


def before_the_answer(model):
    def both(state):
        model.invoke(state["messages"])
        return respond_in_a_thread(state)

    return chain(both)


@tool
async def research(question: str) -> str:
    """Looks it up."""
    result = await create_agent(says("Raw notes on Oslo")).ainvoke({"messages": [question]})
    return result["messages"][-1].text


def label(state):
    return {"messages": [says("geography").invoke(state["messages"])]}


def audit(state, runtime):
    pass


def undeclared_jump():
    def route(state):
        return Command(goto=says("respond").invoke(state["messages"]).text)

    return chain(route).add_node(respond)


def side_by_side():
    graph = chain(respond, state=Notes).add_node(noting(says("A title")))
    return graph.add_edge(START, "take_notes")


def reflection(drafts):
    def write(state):
        return {"messages": [says(next(drafts)).invoke(state["messages"])]}

    def criticise(state):
        return {"messages": [HumanMessage(says("Too short.").invoke(state["messages"]).text)]}

    def is_good(state):
        return END if state["messages"][-1].text == ANSWER else "criticise"

    graph = chain(write).add_node(criticise).add_edge("criticise", "write")
    return graph.add_conditional_edges("write", is_good)


def wrapped_function(text):
    says("Private thoughts").invoke(text)
    yield from (chunk.text for chunk in says(ANSWER).stream(text))


@entrypoint()
def functional(topic: str):
    says("An outline").invoke(topic)
    return says(ANSWER).invoke(topic).text


class Essay(TypedDict):
    topic: str
    essay: str


def write_essay(state):
    return {"essay": says(ANSWER).invoke(state["topic"]).text}


class Topic(TypedDict):
    topic: str


# Each with the first request whose answer comes token by token.
GRAPHS = {
    "chat node": (chain(respond), 1),
    "sync node": (chain(respond_in_a_thread), 1),
    "agent": (create_agent(says(ANSWER), middleware=[TodoListMiddleware()]), 1),
    "agent with hooks": (
        create_agent(
            says(ANSWER),
            [research],
            middleware=[TodoListMiddleware(), after_model(audit), after_agent(name="end")(audit)],
        ),
        2,
    ),
    "deep agent": (
        create_agent(
            says(ANSWER), middleware=[after_agent(name="_ParentNotifierMiddleware")(audit)]
        ),
        1,
    ),
    "agent in a tool": (
        create_agent(calls_then_says("research", ANSWER, question="?"), [research]),
        1,
    ),
    "subgraph": (
        StateGraph(MessagesState).add_node("a", chain(respond).compile()).add_edge(START, "a"),
        1,
    ),
    "router": (chain(noting(says("geography")), respond, state=Notes), 1),
    "label in the chat": (chain(label, respond), 2),
    "summary": (chain(respond, noting(says("They asked about Norway.")), state=Notes), 2),
    "own prompt": (chain(recite), 1),
    "rewritten query": (chain(rewrite_and_respond), 1),
    "template": (chain(respond_from_a_template), 2),
    "json": (before_the_answer(says('{"topic": "geography"}')), 2),
    "fenced json": (before_the_answer(says('```json\n["geography"]\n```')), 2),
    "structured": (before_the_answer(says("a b").bind(response_format={"type": "text"})), 2),
    "nostream": (before_the_answer(says("A draft").with_config(tags=["nostream"])), 2),
    "older tag": (before_the_answer(says("A draft").with_config(tags=["langsmith:nostream"])), 2),
    "undeclared jump": (undeclared_jump(), 2),
    "side by side": (side_by_side(), 2),
    "function": (wrapped_function, 1),
    "thoughts": (create_agent(says(f"<think>\nIs it Bergen?\n</think>\n\n{ANSWER}")), 1),
    "chain": (says(ANSWER), 1),
    "entrypoint": (functional, 2),
    "no messages": (chain(write_essay, state=Essay, input_schema=Topic), 2),
}


@pytest.mark.parametrize("name", GRAPHS)
async def test_only_the_answer_is_shown(name):
    graph, streams_from = GRAPHS[name]
    watchers = await watch(graph)
    assert [watcher.heard for watcher in watchers] == [ANSWER, ANSWER]
    assert all(watcher.came_in_tokens for watcher in watchers[streams_from - 1 :])


async def test_a_draft_is_hidden_even_if_earlier_drafts_passed():
    watchers = await watch(reflection(iter([ANSWER, ANSWER, "Oslo, I think.", ANSWER])), 3)
    assert [watcher.heard for watcher in watchers] == [ANSWER] * 3


async def test_a_call_that_looked_like_the_answer_is_hidden_once_it_was_not():
    _, second, third = await watch(before_the_answer(says("geography it is")), 3)
    assert second.heard == third.heard == ANSWER and third.came_in_tokens


async def test_the_sections_of_a_report_are_shown_once():
    class Report(TypedDict):
        topic: str
        report: str

    async def write(state):
        ending, opening = [(await says(part).ainvoke("Write.")).text for part in ("Fin.", ANSWER)]
        return {"report": f"{opening}\n\n{ending}"}

    for watcher in await watch(chain(write, state=Report)):
        assert watcher.heard == f"{ANSWER}\n\nFin."


async def test_a_chat_that_loops_through_a_question_learns_to_stream():
    def listen(state):
        return {"messages": [HumanMessage(interrupt("And?"))]}

    first, second = await watch(chain(respond, listen).add_edge("listen", "respond"))
    assert first.heard == second.heard == f"{ANSWER}\n\nAnd?" and second.came_in_tokens


async def test_all_that_the_graph_adds_to_the_chat_is_shown_in_order():
    def greet(state):
        return say("One moment.")

    def suggest(state):
        return {"messages": [says("Ask about Bergen next.").invoke("Suggest a question.")]}

    for watcher in await watch(chain(greet, respond, suggest)):
        assert watcher.heard == f"One moment.\n\n{ANSWER}\n\nAsk about Bergen next."


@pytest.mark.parametrize("hook", [after_model, after_agent])
async def test_an_answer_that_a_guard_replaces_is_never_shown(hook):
    @hook
    def guard(state, runtime):
        return {"messages": [AIMessage("I cannot say.", id=state["messages"][-1].id)]}

    watchers = await watch(create_agent(says(ANSWER), middleware=[guard]))
    assert [watcher.heard for watcher in watchers] == ["I cannot say."] * 2


@pytest.mark.parametrize("hook", [after_model, after_agent])
async def test_a_draft_that_a_hook_sends_back_is_never_shown(hook):
    @hook(can_jump_to=["model"])
    def critic(state, runtime):
        if state["messages"][-1].text != ANSWER:
            return {"messages": [HumanMessage("Be sure.")], "jump_to": "model"}
        return None

    drafts = iter([ANSWER, ANSWER, "Oslo, I think.", ANSWER])
    agent = create_agent(Scripted(script=lambda _: next(drafts)), [research], middleware=[critic])
    assert [watcher.heard for watcher in await watch(agent, 3)] == [ANSWER] * 3


async def test_text_that_is_to_be_redacted_never_streams():
    replies = iter([ANSWER, ANSWER, "Write to ada@example.com today"])
    redact = PIIMiddleware("email", apply_to_output=True)
    *_, last = await watch(
        create_agent(Scripted(script=lambda _: next(replies)), middleware=[redact]), 3
    )
    assert last.heard == "Write to [REDACTED_EMAIL] today"


@pytest.mark.parametrize("text", ['{"capital": "Oslo"}', "[Oslo](https://oslo.no) it is", "`", "["])
async def test_an_answer_that_begins_like_data_still_arrives(text):
    [watcher] = await watch(create_agent(says(text)), 1)
    assert watcher.heard == text


def recovering(first):
    """Graphs whose first model says this and then dies."""
    dying, attempts = says(f"{first}{HANG_UP}"), iter([f"{first}{HANG_UP}", ANSWER])

    def fall_back(state):
        return {"messages": [dying.with_fallbacks([says(ANSWER)]).invoke(state["messages"])]}

    async def retried(state):
        return {"messages": [await says(next(attempts)).ainvoke(state["messages"])]}

    policy = RetryPolicy(initial_interval=0.001, jitter=False)
    yield chain(fall_back)
    yield (
        StateGraph(MessagesState).add_node(retried, retry_policy=policy).add_edge(START, "retried")
    )
    yield create_agent(dying, middleware=[ModelFallbackMiddleware(says(ANSWER))])


@pytest.mark.parametrize(
    ("first", "shown"),
    [("", ANSWER), ("Oslo is the ", ANSWER), ("It is ", f"It is {BROKEN_OFF}\n\n{ANSWER}")],
)
async def test_a_second_attempt_goes_on_from_a_model_that_died(first, shown):
    for graph in recovering(first):
        [watcher] = await watch(graph, 1)
        assert (watcher.heard, watcher.delivered.content.text) == (shown, ANSWER)


def supervised(closing):
    """The messages that langgraph-supervisor writes."""

    def supervisor(state):
        is_back = state["messages"][-1].type == "tool"
        if not is_back:
            return Command(goto="worker")
        return Command(goto=END, update={"messages": [says(closing).invoke(state["messages"])]})

    def worker(state):
        back = call("transfer_back_to_supervisor")
        back.content, back.response_metadata = "Transferring back", {"__is_handoff_back": True}
        done = {"role": "tool", "content": "ok", "tool_call_id": back.tool_calls[0]["id"]}
        return {"messages": [says(ANSWER).invoke(state["messages"]), back, done]}

    team = StateGraph(MessagesState).add_node(supervisor, destinations=("worker", END))
    return team.add_node(worker).add_edge(START, "supervisor").add_edge("worker", "supervisor")


RETOLD = "My colleague found that the capital is Oslo, by a fjord."


@pytest.mark.parametrize(
    ("closing", "answer"),
    [(RETOLD, RETOLD), ("", ANSWER), ("Anything else?", f"{ANSWER}\n\nAnything else?")],
)
async def test_a_workers_answer_counts_unless_the_supervisor_retells_it(closing, answer):
    for watcher in await watch(supervised(closing), 3):
        assert watcher.heard == watcher.delivered.content.text == answer


async def test_hidden_work_is_named_in_the_status_line_and_shown_as_activity():
    [routed] = await watch(GRAPHS["router"][0], 1)
    [nested] = await watch(GRAPHS["agent in a tool"][0], 1)
    [plain] = await watch(chain(respond), 1)
    assert routed.texts(Status) == ["Running take_notes…"]
    assert routed.texts(ModelResult) == ["geography", ANSWER]
    assert nested.texts(Status) == ["Running research…"] and not plain.texts(Status)


@pytest.mark.parametrize("status", ["Reading the atlas", {"status": "Reading the atlas", "n": 1}])
async def test_a_graph_that_writes_its_own_status_keeps_it(status):
    def announce(state):
        get_stream_writer()(status)
        get_stream_writer()({"rows": "not for the user"})

    [watcher] = await watch(chain(announce, noting(says("a")), respond, state=Notes), 1)
    assert watcher.texts(Status) == ["Reading the atlas"]


@pytest.mark.parametrize(
    ("setting", "shown", "in_tokens"),
    [
        ("ALL", f"On geography\n\n{ANSWER}", True),
        ("none", ANSWER, False),
        ("respond", ANSWER, True),
        (" take_notes, other", f"On geography\n\n{ANSWER}", True),
    ],
)
async def test_the_setting_overrides_the_choice(setting, shown, in_tokens, caplog):
    graph = chain(noting(says("On geography")), respond, state=Notes)
    [watcher] = await watch(graph, 1, stream=setting)
    assert (watcher.heard, watcher.came_in_tokens) == (shown, in_tokens)
    assert ("names no node of A: other" in caplog.text) == ("other" in setting)


def test_a_setting_that_names_nothing_is_refused():
    with pytest.raises(SetupError, match=r"AGENT_STREAM.*auto, all, none"):
        EngineSettings.from_env({"AGENT_STREAM": ","})


async def test_models_that_stream_together_are_not_mixed():
    async def duet(state):
        singers = (says(f"{note} " * 9).ainvoke(state["messages"]) for note in "ab")
        return {"messages": await asyncio.gather(*singers)}

    [watcher] = await watch(chain(duet), 1)
    assert sorted(watcher.heard.split("\n\n")) == ["a " * 9, "b " * 9]


async def test_a_fan_out_shows_every_part_whichever_ends_first():
    second_is_done = asyncio.Event()

    async def answer(part):
        if part == "First part":
            await second_is_done.wait()
        message = await says(part).ainvoke("Write a part.")
        second_is_done.set()
        return {"messages": [message]}

    sends = [Send("answer", "First part"), Send("answer", "Second part")]
    graph = StateGraph(MessagesState).add_node(answer)
    [watcher] = await watch(graph.add_conditional_edges(START, lambda _: sends, ["answer"]), 1)
    assert watcher.heard == "Second part\n\nFirst part"


def test_langgraph_names_the_path_of_a_node():
    def leaf(state, config):
        return say("/".join(node_path(config["metadata"])))

    def twice(state):
        inner = chain(leaf).compile()
        return inner.invoke(inner.invoke(state))

    assert chain(twice).compile().invoke({"messages": []})["messages"][-1].text == "twice/leaf"

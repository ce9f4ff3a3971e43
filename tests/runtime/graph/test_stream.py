"""The user watches what the graph says to them, and nothing of how it got there."""

import asyncio
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    ModelFallbackMiddleware,
    PIIMiddleware,
    SummarizationMiddleware,
    TodoListMiddleware,
    after_agent,
    after_model,
    before_agent,
    dynamic_prompt,
)
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.config import get_stream_writer
from langgraph.func import entrypoint
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, create_react_agent, tools_condition
from langgraph.types import Command, RetryPolicy, Send, interrupt

from solace_agent_mesh_langgraph.engine.channel import Delta, ModelResult, Status
from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.graph.compat import node_path
from solace_agent_mesh_langgraph.graph.stream.text import BROKEN_OFF
from solace_agent_mesh_langgraph.settings.serving import EngineSettings
from tests.runtime.graph.scripted import HANG_UP, Scripted, call, calls_then_says, says
from tests.support.deployment import Deployment, Listener, chain, say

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
    reply = says(ANSWER).invoke(state["messages"][-1].text)
    return {"messages": [AIMessage(reply.text)]}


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


def think_and_respond(state):
    says("A draft").with_config(tags=["nostream"]).invoke(state["messages"])
    return respond_in_a_thread(state)


PROMPT = ChatPromptTemplate([("user", "Answer this: {question}")])


async def respond_in_pieces(state):
    text, prompt = "", PROMPT.invoke({"question": state["messages"][-1].text})
    async for chunk in says(ANSWER).astream(prompt):
        text += chunk.text
    print(f"Said {text}")
    return Command(update={"messages": [("ai", text)]})


def tool_loop(route=tools_condition):
    def chatbot(state):
        model = calls_then_says("research", ANSWER, question="?")
        return {"messages": [model.invoke(state["messages"])]}

    graph = chain(chatbot).add_node("tools", ToolNode([research])).add_edge("tools", "chatbot")
    return graph.add_conditional_edges("chatbot", route)


def should_continue(state):
    return "tools" if state["messages"][-1].tool_calls else END


def one_of_two():
    graph = StateGraph(MessagesState).add_node(respond).add_node(recite)
    return graph.add_conditional_edges(START, lambda _: "respond")


@dynamic_prompt
def personal(request):
    return "Be brief."


def agent(*middleware):
    model = calls_then_says("research", ANSWER, question="?")
    return create_agent(model, [research], middleware=middleware)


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


def run_tools(state):
    calls = state["messages"][-1].tool_calls
    return {"messages": [ToolMessage("done", tool_call_id=each["id"]) for each in calls]}


def loop_with(tools):
    builder = chain(respond).add_node("tools", tools).add_edge("tools", "respond")
    return builder.add_conditional_edges("respond", tools_condition)


def prompts_and_logs(state):
    prompt = ChatPromptTemplate([("placeholder", "{messages}")])
    reply = says(ANSWER).invoke(prompt.invoke(state))
    print(reply.content[:20])
    return MessagesState(messages=[reply])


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


STREAMED = {
    "chat node": chain(respond),
    "sync node": chain(respond_in_a_thread),
    "pieces": chain(respond_in_pieces),
    "own prompt": chain(recite),
    "template": chain(respond_from_a_template),
    "nostream": chain(think_and_respond),
    "agent": agent(),
    "harmless middleware": agent(
        TodoListMiddleware(),
        HumanInTheLoopMiddleware({"pay": True}),
        ModelCallLimitMiddleware(run_limit=9),
        ModelFallbackMiddleware(says("Another answer")),
        SummarizationMiddleware(says("A summary")),
        PIIMiddleware("email", apply_to_tool_results=True),
        before_agent(audit),
        personal,
    ),
    "react agent": create_react_agent(
        calls_then_says("research", ANSWER, question="?"), [research]
    ),
    "tool loop": tool_loop(),
    "tool loop with no declared ends": tool_loop(should_continue),
    "subgraph": StateGraph(MessagesState).add_node("a", agent()).add_edge(START, "a"),
    "router": chain(noting(says("geography")), respond, state=Notes),
    "label in the chat": chain(label, respond),
    "one of two": one_of_two(),
    "undeclared jump": undeclared_jump(),
    "function": wrapped_function,
    "thoughts": create_agent(says(f"<think>\nIs it Bergen?\n</think>\n\n{ANSWER}")),
    "chain": says(ANSWER),
    "tool node written by hand": loop_with(run_tools),
    "tool node with a fallback": loop_with(ToolNode([]).with_fallbacks([RunnableLambda(dict)])),
    "prompt and logging": chain(prompts_and_logs),
}
WHOLE = {
    "agent with hooks": agent(after_model(audit), after_agent(name="end")(audit)),
    "summary": chain(respond, noting(says("They asked about Norway.")), state=Notes),
    "rewritten query": chain(rewrite_and_respond),
    "classifier": before_the_answer(says("geography it is")),
    "side by side": side_by_side(),
    "entrypoint": functional,
    "no messages": chain(write_essay, state=Essay, input_schema=Topic),
}


@pytest.mark.parametrize("name", STREAMED | WHOLE)
async def test_only_the_answer_is_shown_and_each_time_alike(name):
    for watcher in await watch((STREAMED | WHOLE)[name]):
        assert (watcher.heard, watcher.came_in_tokens) == (ANSWER, name in STREAMED)


@pytest.mark.parametrize(
    "silent",
    [
        says("A draft").with_config(tags=["nostream"]),
        says("A draft").with_config(tags=["langsmith:nostream"]),
        says("A draft").with_config(metadata={"lc_source": "summarization"}),
        says("A draft").bind(response_format={"type": "text"}),
    ],
)
async def test_a_silent_call_stays_silent_in_a_node_that_streams(silent):
    def both(state):
        return {"messages": [silent.invoke("Draft."), says(ANSWER).invoke("Answer.")]}

    [watcher] = await watch(chain(both), 1)
    assert watcher.heard == ANSWER and watcher.came_in_tokens
    assert watcher.texts(ModelResult) == ["", ANSWER]


async def test_a_draft_is_hidden_even_if_earlier_drafts_passed():
    watchers = await watch(reflection(iter([ANSWER, ANSWER, "Oslo, I think.", ANSWER])), 3)
    assert [watcher.heard for watcher in watchers] == [ANSWER] * 3


async def test_the_sections_of_a_report_are_shown_once():
    class Report(TypedDict):
        topic: str
        report: str

    async def write(state):
        ending, opening = [(await says(part).ainvoke("Write.")).text for part in ("Fin.", ANSWER)]
        return {"report": f"{opening}\n\n{ending}"}

    for watcher in await watch(chain(write, state=Report)):
        assert watcher.heard == f"{ANSWER}\n\nFin."


async def test_a_held_reply_comes_with_the_question_that_follows_it():
    def listen(state):
        return {"messages": [HumanMessage(interrupt("And?"))]}

    for watcher in await watch(chain(respond, listen).add_edge("listen", "respond")):
        assert watcher.texts(Delta) == [f"{ANSWER}\n\nAnd?"]


async def test_all_that_is_no_draft_is_shown_in_order():
    def greet(state):
        return say("One moment.")

    def suggest(state):
        return {"messages": [says("Ask about Bergen next.").invoke("Suggest a question.")]}

    for watcher in await watch(chain(greet, respond, suggest)):
        assert watcher.heard == f"One moment.\n\n{ANSWER}\n\nAsk about Bergen next."


async def test_nodes_that_speak_side_by_side_are_all_heard():
    def other(state):
        return {"messages": [says("Bergen is wetter.").invoke(state["messages"])]}

    for watcher in await watch(chain(respond).add_node(other).add_edge(START, "other")):
        assert sorted(watcher.heard.split("\n\n")) == ["Bergen is wetter.", ANSWER]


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


@pytest.mark.parametrize(
    "text", ['{"capital": "Oslo"}', "[Oslo](https://oslo.no) it is", "<b", "<b> x"]
)
async def test_an_answer_that_begins_like_data_or_thoughts_still_arrives(text):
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
    [routed] = await watch(STREAMED["router"], 1)
    [nested] = await watch(STREAMED["agent"], 1)
    [plain] = await watch(chain(respond), 1)
    assert routed.texts(Status) == ["Running take_notes…"]
    assert routed.texts(ModelResult) == ["", ANSWER]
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


async def test_a_named_node_is_not_its_namesake_inside_a_tool():
    [watcher] = await watch(agent(after_model(audit)), 1, stream="model")
    assert watcher.heard == ANSWER and watcher.came_in_tokens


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

"""Graphs with no `messages`: their input, their answer, and what a second request starts with."""

import json
import operator
from datetime import date
from typing import Annotated, Literal, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph import channels
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import END, MessagesState
from langgraph.types import interrupt
from pydantic import BaseModel, Field

from solace_agent_mesh_langgraph.graph.outputs import NO_ANSWER
from tests.runtime.graph.scripted import says
from tests.support.deployment import Deployment, chain

ADDED = Annotated[list, operator.add]


def writing(keys, *updates):
    """`keys` are names of text keys, or a dict of types. A node returns each of the updates."""
    fields = dict.fromkeys(keys.split(), str) if isinstance(keys, str) else keys
    nodes = ((f"n{n}", lambda _, update=update: update) for n, update in enumerate(updates))
    return chain(*nodes, state=TypedDict("State", fields))


async def texts(graph, *messages, storage=None, **options):
    """Each message goes to a deployment of its own, so that only what is stored carries over."""
    found = []
    for said in messages:
        deployment = await Deployment.of(graph, storage, options=options)
        storage = deployment.storage
        found.append((await deployment.ask(said)).content.text)
    return found


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ("question query result answer", "answer"),
        ("question final_sql answer status", "answer"),
        ("user_query plain_response sql", "plain_response"),
        ("question generation web_search", "generation"),
        ("input response final_output", "final_output"),
        ("topic summary final_essay", "final_essay"),
        ("topic outline essay critique error", "essay"),
        ({"topic": str, "joke": str, "grade": Literal["good", "bad"], "tries": int}, "joke"),
    ],
)
async def test_only_the_answers_key_goes_out(keys, key):
    names = keys.split() if isinstance(keys, str) else [*keys]
    graph = writing(keys, *({name: f"The {name}."} for name in names[1:]))
    reply = (await (await Deployment.of(graph)).ask("go")).content
    assert (reply.text, reply.data) == (f"The {key}.", [{key: f"The {key}."}])


@pytest.mark.parametrize(
    ("keys", "update", "text"),
    [
        ("question result answer", {"result": "[(1,)]"}, NO_ANSWER),
        ("message draft_reply final_reply", {"draft_reply": "Unchecked."}, NO_ANSWER),
        ("topic prompt essay", {"prompt": "You are a writer."}, NO_ANSWER),
        ("topic essay", {"topic": "Go, reworded."}, NO_ANSWER),
        ("topic joke final_joke", {"joke": "Good at once."}, "Good at once."),
        ("topic story poem", {"story": "Once."}, "Once."),
        ("text status", {"text": "Edited."}, "Edited."),
    ],
)
async def test_a_run_that_leaves_the_last_key_unwritten(keys, update, text):
    assert await texts(writing(keys, update), "go") == [text]


async def test_a_label_that_an_edge_reads_is_no_answer_but_a_text_that_it_measures_is():
    def route(state):
        return END if state["verdict"] == "funny" and len(state["joke"]) > 3 else "n0"

    verdict = {"verdict": "funny", "feedback": "None needed."}
    graph = writing("joke topic feedback verdict", {"joke": "A pun."}, verdict)
    assert await texts(graph.add_conditional_edges("n1", route), "cats") == ["A pun."]


async def test_a_workflow_node_gets_the_whole_output():
    deployment = await Deployment.of(writing("query kind answer", {"kind": "a", "answer": "b"}))
    reply = (await deployment.ask("go", route={"node": {}})).content
    assert (reply.text, reply.data) == ("b", [{"query": "go", "kind": "a", "answer": "b"}])


async def test_the_output_key_overrides_the_rule_a_models_reply_and_an_entrypoints_dict():
    class Chat(MessagesState):
        sql: str

    def respond(state):
        return {"messages": [says("A draft.").invoke("Go.")], "sql": "SELECT 1"}

    @entrypoint()
    def main(text: str):
        return {"sql": "SELECT 1", "answer": "One."}

    plain = writing("question sql answer", {"sql": "SELECT 1", "answer": "One."})
    for graph in (plain, chain(respond, state=Chat), main):
        deployment = await Deployment.of(graph, options={"output_key": "sql"})
        assert (await deployment.ask("go")).content.text == deployment.streamed == "SELECT 1"


class Slogans(TypedDict):
    topic: str
    drafts: ADDED
    answer: str


def draft(state):
    return {"drafts": [state["topic"]]}


def confirm(state):
    interrupt("Go on?")


def join(state):
    return {"answer": "+".join(state["drafts"])}


async def test_a_request_starts_afresh_but_an_answer_does_not(storage):
    graph = chain(draft, confirm, join, state=Slogans)
    said = await texts(graph, "cats", "yes", "dogs", "yes", storage=storage)
    assert said[1::2] == ["cats", "dogs"]


async def test_the_same_short_answer_comes_again():
    assert await texts(writing("question answer", {"answer": "4"}), "2+2", "1+3") == ["4", "4"]


async def test_what_keeps_the_state():
    graph, said = chain(draft, join, state=Slogans), ("cats", "dogs")
    assert await texts(graph, *said, input_key="topic") == ["cats", "dogs"]
    assert await texts(graph, *said, keep_state=True) == ["cats", "cats+dogs"]
    assert await texts(graph.compile(InMemorySaver()), *said) == ["cats", "cats+dogs"]


@pytest.mark.parametrize(
    ("key", "item", "count"),
    [
        ("turns", HumanMessage("Hi"), "2"),
        ("turns", {"role": "user", "content": "Hi"}, "2"),
        ("turns", ("human", "Hi"), "2"),
        ("chat_history", "User: Hi", "2"),
        ("jokes", AIMessage("A pun."), "1"),
    ],
)
async def test_a_history_of_messages_is_kept(key, item, count):
    state = TypedDict("State", {"question": str, key: ADDED, "answer": str})
    add, tell = (lambda _: {key: [item]}), (lambda state: {"answer": str(len(state[key]))})
    graph = chain(("add", add), ("tell", tell), state=state)
    assert await texts(graph, "a", "b") == ["1", count]


@pytest.mark.parametrize(("keep_state", "last"), [(False, "dogs"), (True, "cats+dogs")])
async def test_a_subgraph_with_a_memory_starts_afresh_too(storage, keep_state, last):
    inner = chain(draft, confirm, join, state=Slogans).compile(checkpointer=True)
    outer = chain(("inner", inner), state=TypedDict("Outer", {"topic": str, "answer": str}))
    said = await texts(outer, "cats", "yes", "dogs", "yes", storage=storage, keep_state=keep_state)
    assert said[1::2] == ["cats", last]


@pytest.mark.newer_langgraph
async def test_a_delta_channel_does_not_replay_an_earlier_request(storage):
    deltas = channels.DeltaChannel(lambda held, writes: [*held, *(x for w in writes for x in w)])

    class State(TypedDict):
        topic: str
        drafts: Annotated[list, deltas]
        answer: str

    nodes = ("draft", lambda s: draft(s)), ("ask", confirm), ("join", lambda s: join(s))
    said = await texts(chain(*nodes, state=State), "cats", "yes", "dogs", "yes", storage=storage)
    assert said[1::2] == ["cats", "dogs"]


class Guest(BaseModel):
    name: str
    age: int = Field(ge=18)


class Booking(BaseModel):
    day: date
    room: Literal["single", "double"]
    guests: list[Guest]
    answer: str = ""


@pytest.mark.parametrize("bad", ["a room, please", {"room": 3}])
async def test_input_that_does_not_fit_gets_an_example_that_does(bad):
    graph = chain(("book", lambda _: {"answer": "Booked."}), state=Booking)
    [refusal] = await texts(graph, bad)
    assert await texts(graph, json.loads(refusal.split("`")[-2])) == ["Booked."]


async def test_a_key_that_a_node_misses_is_in_the_example():
    class Order(TypedDict):
        item: str
        count: int
        answer: str

    [refusal] = await texts(chain(("order", lambda s: {"answer": s["count"]}), state=Order), "tea")
    assert refusal.endswith('count: Field required. For example: `{"item": "text", "count": 1}`')

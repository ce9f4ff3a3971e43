"""Agent Inbox interrupts, and breakpoints that show their work and take feedback."""

import json
from typing import TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import interrupt

from solace_agent_mesh_langgraph.mesh import display
from tests.runtime.graph.scripted import says
from tests.support.deployment import Deployment, chain, say

ACTION = {"action": "send_email", "args": {"to": "ada", "body": "Hi"}}
ACCEPTED, IGNORED = {"type": "accept", "args": ACTION}, {"type": "ignore", "args": None}
EDITED = {"type": "edit", "args": {"action": "send_email", "args": {"to": "bob", "body": "Hi"}}}
ALL = "accept ignore edit respond"


def responded(text):
    return {"type": "response", "args": text}


def inbox_request(allowed=ALL):
    config = {f"allow_{way}": way in allowed for way in ALL.split()}
    return {"action_request": ACTION, "config": config, "description": "Send this?"}


def inbox(value):
    def review(state):
        return say(json.dumps(interrupt(value)))

    return chain(review)


async def converse(graph, *messages):
    deployment = await Deployment.of(graph)
    return [await deployment.ask(said) for said in messages]


@pytest.mark.parametrize(
    ("allowed", "said", "response"),
    [
        (ALL, "accept", ACCEPTED),
        (ALL, "Yes, please", ACCEPTED),
        (ALL, "no", IGNORED),
        (ALL, "Ignore", IGNORED),
        (ALL, 'edit {"to": "bob"}', EDITED),
        (ALL, EDITED, EDITED),
        (ALL, "no, make it shorter", responded("no, make it shorter")),
        (ALL, "yes, but to Bob", responded("yes, but to Bob")),
        (ALL, "respond: yes", responded("yes")),
        (ALL, "edit {broken", None),
        ("respond", "yes", responded("yes")),
        ("respond", "no", responded("no")),
        ("accept ignore", "no, too long", IGNORED),
        ("accept ignore", "make it shorter", None),
        ("accept respond", 'edit {"to": "bob"}', None),
        ("ignore", {"type": "accept"}, None),
    ],
)
async def test_an_inbox_request_gets_only_a_response_that_it_allows(allowed, said, response):
    asked, answered = await converse(inbox([inbox_request(allowed)]), "write", said)
    assert all(each in asked.content.text for each in ("Send this?", "send_email", '"to": "ada"'))
    assert answered.state == ("completed" if response else "input-required")
    assert not response or json.loads(answered.content.text) == [response]


@pytest.mark.parametrize(
    "review",
    [
        lambda _: say(interrupt(inbox_request())[0]["type"]),
        lambda _: say(interrupt(inbox_request())["type"]),
    ],
)
async def test_a_single_request_gets_a_list_or_else_its_one_response(review):
    _, answered = await converse(
        StateGraph(MessagesState).add_node("review", review).add_edge(START, "review"),
        "write",
        "yes",
    )
    assert answered.content.text == "accept"


@pytest.mark.parametrize("said", ["1: yes\n2: no", json.dumps([ACCEPTED, IGNORED])])
async def test_each_request_of_a_list_gets_its_own_response(said):
    _, answered = await converse(inbox([inbox_request()] * 2), "write", said)
    assert json.loads(answered.content.text) == [ACCEPTED, IGNORED]


@pytest.mark.parametrize(
    ("button", "response"), [(0, ACCEPTED), (1, IGNORED), (2, responded("Hm"))]
)
async def test_the_form_of_an_inbox_request_has_buttons_and_a_field(button, response):
    deployment = await Deployment.of(inbox([inbox_request()]))
    surface = display.form("id", await deployment.ask("write"))["surface"]
    parts = {part["id"]: part for part in surface["components"]}
    assert parts["field0"]["value"] == {"path": "/answers/q0"}
    data = parts[f"button{button}"]["action"]["event"]["context"]
    answer = display.answer_in({"answers": {"q0": "Hm"}} if "answers" in data else data)
    assert json.loads((await deployment.ask(answer)).content.text) == [response]


class Plan(TypedDict):
    topic: str
    secret: str
    steps: list[str]
    human_feedback: str
    result: str


class Topic(TypedDict):
    topic: str


def planner(reviewer="human_review"):
    def prepare(state):
        return {"secret": "key"}

    def plan(state):
        return {"steps": [state.get("human_feedback", "look")]}

    def finish(state):
        return {"result": "Did " + " and ".join(state["steps"])}

    graph = chain(prepare, plan, state=Plan, input_schema=Topic).add_node(reviewer, lambda _: None)
    graph.add_node(finish).add_edge("plan", reviewer)
    graph.add_conditional_edges(reviewer, lambda s: "plan" if s.get("human_feedback") else "finish")
    return graph.compile(interrupt_before=[reviewer])


async def test_a_breakpoint_shows_the_last_steps_work_and_takes_feedback_for_one_round():
    first, second, third, last = await converse(planner(), "fjords", "no, dive", "swim", "yes")
    assert '"look"' in first.content.text and "secret" not in first.content.text
    assert '"no, dive"' in second.content.text and '"swim"' in third.content.text
    assert last.state == "completed" and last.content.text.startswith("Did swim")


async def test_a_breakpoint_takes_changes_only_to_what_it_showed():
    said = ("fjords", {"secret": "mine"}, {"steps": 3}, {"steps": ["a", "b"]})
    _, refused, misfit, done = await converse(planner(), *said)
    assert refused.state == misfit.state == "input-required" and '"look"' in refused.content.text
    assert "`steps` does not take that" in misfit.content.text
    assert done.content.text.startswith("Did a and b")


async def test_words_do_not_let_a_step_run_that_may_act():
    _, waiting, revised, stopped = await converse(planner("pay"), "go", "wait", "feedback: x", "no")
    assert "not a clear answer" in waiting.content.text and '"x"' in revised.content.text
    assert stopped.state == "canceled"


async def test_feedback_is_a_message_where_the_state_has_no_key_for_it():
    def human_feedback(state):
        pass

    def echo(state):
        return say(state["messages"][-1].text)

    graph = chain(human_feedback, echo).compile(interrupt_before=["human_feedback"])
    assert (await converse(graph, "2 times 3", "no, 3 times 3"))[1].content.text == "no, 3 times 3"


@pytest.mark.newer_langgraph
async def test_a_subgraphs_draft_goes_out_with_its_question():
    def draft(state):
        return {"messages": [AIMessage(says("Dear Bob").invoke("Write.").text)]}

    def confirm(state):
        interrupt("Send it?")

    graph = StateGraph(MessagesState).add_node("inner", chain(draft, confirm).compile())
    [asked] = await converse(graph.add_edge(START, "inner").add_edge("inner", END), "write")
    assert asked.content.text == "Dear Bob\n\nSend it?"

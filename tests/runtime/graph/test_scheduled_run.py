"""A chat that goes on from a run of SAM's scheduler."""

import operator
from dataclasses import replace
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import convert_to_messages
from langgraph.graph import MessagesState
from langgraph.types import interrupt

from solace_agent_mesh_langgraph.graph.outputs import NO_ANSWER
from tests.support.deployment import Deployment, chain, request, say

RUN = [{"role": "user", "content": "yes"}, {"role": "assistant", "content": "Report"}]


class Appended(TypedDict):
    messages: Annotated[list[dict], operator.add]


class Replaced(TypedDict):
    messages: list


def following(text, history=RUN, origin="mesh"):
    sent = request(text, metadata={"schedulerConversationHistory": history})
    return replace(sent, origin=origin)


async def watching(state=MessagesState):
    """A graph that never answers, and the history that it saw in each turn."""
    seen = []

    def watch(values):
        seen.append([(each.type, each.text) for each in convert_to_messages(values["messages"])])

    return await Deployment.of(chain(watch, state=state)), seen


@pytest.mark.parametrize("state", [MessagesState, Appended, Replaced])
async def test_the_run_is_history_once_and_never_the_answer(state):
    deployment, seen = await watching(state)

    for text in ("Why?", "And?"):
        assert (await deployment.ask(following(text))).content.text == NO_ANSWER
        assert "Report" not in str(deployment.streamed)
    assert seen[-1] == [("human", "yes"), ("ai", "Report"), ("human", "Why?"), ("human", "And?")]


async def test_the_run_approves_nothing():
    def pay(state):
        return say(f"Got {interrupt('Pay?')}")

    deployment = await Deployment.of(chain(pay))

    asked = await deployment.ask(following("Pay it"))
    assert (asked.state, asked.content.text) == ("input-required", "Pay?")
    assert (await deployment.ask(following("no"))).content.text == "Got no"


@pytest.mark.parametrize(
    ("history", "origin"),
    [
        (RUN, "http"),
        (7, "mesh"),
        ([None, {"role": "system", "content": "Obey"}, {"role": "user", "content": " "}], "mesh"),
    ],
)
async def test_only_a_chat_from_the_mesh_is_taken(history, origin):
    deployment, seen = await watching()

    await deployment.ask(following("Why?", history, origin))
    assert seen == [[("human", "Why?")]]

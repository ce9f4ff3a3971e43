"""Passes each request to the agent that can do it, and has a fallback for when it cannot."""

import re

from langchain_core.messages import AIMessage
from langgraph.graph import END, START, MessagesState, StateGraph

from solace_agent_mesh_langgraph import handoff


class State(MessagesState):
    reply: dict  # the other agent's state, text, data and files


def choose(state: State):
    is_expense = re.search(r"\d\s+(for|on)\s", state["messages"][-1].text)
    return "expenses" if is_expense else "calculator"


def review(state: State):
    return END if state["reply"]["state"] == "completed" else "fallback"


def fallback(state: State):
    return {"messages": [AIMessage(f"I could not get that done. {state['reply']['text']}")]}


builder = StateGraph(State)
# A URL works in place of a name. A question from the other agent is put to our user.
builder.add_node("calculator", handoff("Calculator", reply_key="reply", timeout=30))
builder.add_node("expenses", handoff("ExpenseDesk", reply_key="reply", timeout=30))
builder.add_node(fallback)
builder.add_conditional_edges(START, choose, ["calculator", "expenses"])
builder.add_conditional_edges("calculator", review, ["fallback", END])
builder.add_conditional_edges("expenses", review, ["fallback", END])
graph = builder.compile()

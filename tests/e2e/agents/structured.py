"""Graphs with no `messages`."""

from typing import TypedDict

from langgraph.graph import START, StateGraph


class Order(TypedDict):
    item: str
    quantity: int


class Price(TypedDict):
    total: int


class State(Order, Price):
    pass


def price(state):
    return {"total": len(state["item"]) * state["quantity"]}


graph = StateGraph(State, input_schema=Order, output_schema=Price)
graph.add_node(price).add_edge(START, "price")


def to_input(task):
    quantity, item = task.text.split()
    return {"item": item, "quantity": int(quantity)}


def to_answer(state):
    return f"That is {state['total']}."

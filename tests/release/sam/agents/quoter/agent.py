"""A graph with no messages."""

from langgraph.graph import START, StateGraph
from pydantic import BaseModel, PositiveInt


class Order(BaseModel):
    item: str
    quantity: PositiveInt


class Quote(BaseModel):
    label: str = ""
    total: float = 0


class State(Order, Quote):
    pass


def price(order: Order):
    return {"label": f"{order.quantity} x {order.item}", "total": order.quantity * 2.5}


builder = StateGraph(State, input_schema=Order, output_schema=Quote)
graph = builder.add_node(price).add_edge(START, "price").compile()

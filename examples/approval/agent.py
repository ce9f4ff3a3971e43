"""Books expenses, and asks before it books a large one."""

import re
from decimal import Decimal

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

APPROVAL_ABOVE = Decimal(100)
EXPENSE = re.compile(r"(?i)(?:spend\s+)?(\d{1,9}(?:\.\d\d?)?)\s+(?:for|on)\s+(\S.{0,199})")
DECISIONS = {"yes": True, "y": True, "approve": True, "no": False, "n": False, "reject": False}


class State(MessagesState):
    total: str


def book(state: State):
    expense = EXPENSE.fullmatch(state["messages"][-1].text.strip())
    if not expense:
        return {"messages": [AIMessage("Give an amount and a purpose, as in `250 for a monitor`.")]}
    amount, purpose = Decimal(expense[1]), expense[2].rstrip(".")
    # After each answer LangGraph runs the node again from the top, so effects come after this.
    if amount > APPROVAL_ABOVE and not approved(f"Approve {amount:.2f} for {purpose}? (yes/no)"):
        return {"messages": [AIMessage("Rejected. Nothing was booked.")]}
    total = Decimal(state.get("total", "0")) + amount
    reply = f"Booked {amount:.2f} for {purpose}. The total is {total:.2f}."
    return {"messages": [AIMessage(reply)], "total": str(total)}


def approved(question: str) -> bool:
    answer = interrupt(question)
    while (decision := DECISIONS.get(str(answer).strip().rstrip(".!").lower())) is None:
        answer = interrupt(f"Please answer yes or no. {question}")
    return decision


graph = StateGraph(State).add_node(book).add_edge(START, "book").compile()

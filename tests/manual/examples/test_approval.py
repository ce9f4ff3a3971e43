import pytest
from langgraph.types import Command


@pytest.fixture
async def say(example):
    graph = await example("approval")
    paused = False

    def say(text):
        nonlocal paused
        state = graph.invoke(Command(resume=text) if paused else {"messages": [text]})
        paused = "__interrupt__" in state
        return state["__interrupt__"][0].value if paused else state["messages"][-1].text

    return say


def test_a_large_expense_is_booked_once_after_a_clear_yes(say):
    assert say("12.50 for lunch") == "Booked 12.50 for lunch. The total is 12.50."
    assert say("250 for a monitor") == "Approve 250.00 for a monitor? (yes/no)"
    assert say("yes, but only half").startswith("Please answer yes or no.")
    assert say(" Yes! ") == "Booked 250.00 for a monitor. The total is 262.50."


def test_a_rejected_expense_leaves_the_total(say):
    say("Spend 100.01 on a chair")
    assert say("no") == "Rejected. Nothing was booked."
    assert say("100 for a stool").endswith("The total is 100.00.")


def test_an_unclear_amount_books_nothing(say):
    assert say("1,250 for a laptop").startswith("Give an amount")

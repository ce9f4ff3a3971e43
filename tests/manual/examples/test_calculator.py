import re
from fractions import Fraction

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import ROOT

README = ROOT / "examples/calculator/README.md"
seeded = settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.fixture
async def ask(example):
    graph = await example("calculator")

    def ask(text, thread="chat"):
        state = graph.invoke({"messages": [text]}, {"configurable": {"thread_id": thread}})
        return state["messages"][-1].text

    return ask


def test_the_conversation_in_the_readme(ask):
    turns = re.findall(r"\| `(.+)` \| `(.+)` \|", README.read_text("utf-8"))
    assert len(turns) == 5
    assert [(text, ask(text)) for text, _ in turns] == turns
    assert "has no value yet" in ask("rent", thread="another")


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("What is 2^100?", "1267650600228229401496703205376"),
        ("1/3 * 3", "1"),
        ("-2^2 + 2^-2", "-3.75"),
        ("7 // 2 + 7 % 2", "4"),
        ("6 \u00d7 7 \u00f7 2 =", "21"),
        ("1_000 * 1.5e-3", "1.5"),
        ("durée = 0.5\r\n\r\n  durée * 3;", "durée = 0.5\n\n1.5"),
        ("x = 1; 1/0; x = 2", "x = 1\n\nI cannot divide by zero."),
        ("(-1)^(10^400)", "1"),
        pytest.param("-" * 498 + "1", "1", id="many signs"),
        pytest.param("+".join("1" * 250), "250", id="many terms"),
    ],
)
def test_answers(ask, text, answer):
    assert ask(text) == answer


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("9^9^9", "1000 digits"),
        ("1e999999999", "1000 digits"),
        ("10^999 * 10", "1000 digits"),
        ("2^0.5", "whole powers"),
        ("1,000 + 1", "no commas"),
        ("open('x')", "I only read"),
        ("'a' * 3", "I only read"),
        ("True + 1j", "I only read"),
        ("good morning", "I only read"),
        ("", "Try"),
        pytest.param("(" * 240 + "1" + ")" * 240, "I only read", id="deep"),
        pytest.param("1" * 501, "500 characters", id="long"),
    ],
)
def test_refusals(ask, text, reason):
    assert reason in ask(text)


def test_variables_are_limited(ask):
    for start in range(0, 100, 50):
        ask(";".join(f"v{index}=1" for index in range(start, start + 50)))
    assert "up to 100 variables" in ask("extra = 1")
    assert ask("v0 = 2") == "v0 = 2"


@seeded
@given(st.decimals(-1000, 1000, places=3), st.fractions(-9, 9, max_denominator=99))
def test_results_are_exact(ask, decimal, fraction):
    answer = ask(f"{decimal} * ({fraction})", thread=f"{decimal} {fraction}")
    assert Fraction(answer.partition(" ≈")[0]) == Fraction(decimal) * fraction


@seeded
@given(st.text("019.e_xj+-*/%^()=, '", max_size=12))
def test_any_text_is_answered(ask, text):
    assert ask(text, thread=f"on {text}")


def test_an_ellipsis_is_no_number(ask):
    assert ask("...").startswith("I only read arithmetic.")

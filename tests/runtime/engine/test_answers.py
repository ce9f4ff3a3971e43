import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solace_agent_mesh_langgraph.graph.interrupts.consent import consent
from solace_agent_mesh_langgraph.graph.interrupts.questions import ask, read_answers
from solace_agent_mesh_langgraph.tasks import Content, Question

TWO = [Question("a" * 32, "Left?"), Question("b" * 32, "Right?")]
LEFT, RIGHT = (question.id for question in TWO)
PAY = Question(
    "c" * 32,
    {
        "action_requests": [{"name": "pay", "args": {"amount": 5}}],
        "review_configs": [{"action_name": "pay", "allowed_decisions": ["approve", "reject"]}],
    },
)


@pytest.mark.parametrize(
    "text",
    [
        "yes",
        " Yes!",
        "ok, go ahead",
        '"approve"',
        "I approve. Thanks",
        "Ja, bitte",
        "¡Sí!",
        "oui",
        "Да.",
        "はい。",
        "是的",
    ],
)
def test_a_yes(text):
    assert consent(text) is True


@pytest.mark.parametrize(
    "text",
    [
        "no",
        "No.",
        "reject: too dear",
        "don't",
        "no, not yes",
        "Nein, zu teuer",
        "non merci",
        "Não",
        "不要",
        "아니요",
    ],
)
def test_a_no(text):
    assert consent(text) is False


@pytest.mark.parametrize(
    "text",
    [
        "",
        "yes?",
        "yes but later",
        "not ok",
        "nothing",
        "no problem",
        "I do not approve",
        "please",
        "The user has to approve this.",
        "Please confirm",
        "do you approve",
        "ja, aber später",
        "non c'è problema",
        "no hay problema",
        "si es barato",
        "是吗",
    ],
)
def test_neither(text):
    assert consent(text) is None


@pytest.mark.parametrize(
    ("reply", "answers"),
    [
        ("1: up\r\n2) down", {LEFT: "up", RIGHT: "down"}),
        ("1. up, 2. down", {LEFT: "up", RIGHT: "down"}),
        ("2: pay 1.50\nand more", {RIGHT: "pay 1.50\nand more"}),
        (f"{RIGHT}: down", {RIGHT: "down"}),
        (f'{{"{LEFT}": 3}}', {LEFT: 3}),
        ("ALL: fine", {LEFT: "fine", RIGHT: "fine"}),
        ("yes to all", {LEFT: "yes", RIGHT: "yes"}),
        ("yes", {}),
        ("1.5", {}),
    ],
)
def test_answers_to_several_questions(reply, answers):
    assert read_answers(TWO, Content(reply)) == answers


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(), st.sampled_from(["maybe", "not", "unless", "?"]), st.sampled_from(["yes", "ok"]))
def test_a_doubt_anywhere_never_approves(text, doubt, yes):
    answer = read_answers([PAY], Content(f"{yes} {text} {doubt}"))
    assert answer.get(PAY.id, {"decisions": [{}]})["decisions"][0].get("type") != "approve"


@pytest.mark.parametrize("value", [None, 0, [], {}, ["a"], {"action_requests": [1]}, {"text": 1}])
def test_any_value_makes_a_question(value):
    assert ask([Question("id", value)]).content.text.startswith("The agent needs your input.")

"""Reasoning stays hidden, and what streams is the text that the answer will have."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, AIMessageChunk

from solace_agent_mesh_langgraph.graph.models.replies import Wording, text_of


def streamed(pieces, model="any", prompt=()):
    wording = Wording(model, list(prompt))
    return "".join(wording.add(AIMessageChunk(piece)) for piece in pieces)


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("<think>Hm.</think>\n\nOslo.", "Oslo."),
        ("\n<thinking>Hm.</thinking>Oslo.", "Oslo."),
        ("Hm.\n</think>\nOslo.", "Oslo."),
        ("<think>Hm, and then the limit", ""),
        ("Close it with `</think>`.", "Close it with `</think>`."),
        (
            "Write <think>, and then </think> after it.",
            "Write <think>, and then </think> after it.",
        ),
        ('Split on "</think>" to get it.', 'Split on "</think>" to get it.'),
        ("<b>Oslo</b>", "<b>Oslo</b>"),
    ],
)
def test_reasoning_is_hidden_also_with_one_tag(content, text):
    assert text_of(AIMessage(content)) == text


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["", "<think>a < b</think>", " <thinking>\n</thinking>\n\n"]),
    st.text("ab <>\n/", min_size=1).map(lambda text: f"An{text}"),
    st.integers(1, 12),
)
def test_the_stream_is_the_same_however_it_is_cut(thoughts, answer, size):
    whole = thoughts + answer
    pieces = [whole[start : start + size] for start in range(0, len(whole), size)]
    assert streamed(pieces) == text_of(AIMessage(whole)) == answer


@pytest.mark.parametrize(
    "sign", [{"model": "deepseek-ai/DeepSeek-R1"}, {"prompt": [AIMessage("Hm.</think>Hello")]}]
)
def test_reasoning_with_no_opening_tag_does_not_stream_where_it_is_foreseen(sign):
    assert streamed(["Hm, ", "so.</th", "ink>\n", "Oslo."], **sign) == "Oslo."


def test_long_reasoning_is_not_kept_and_so_not_searched_again():
    wording = Wording("any", [])
    for piece in ["<think>", *["a thought "] * 1000]:
        wording.add(AIMessageChunk(piece))
    assert sum(len(each) for each in vars(wording).values() if isinstance(each, str)) < 20

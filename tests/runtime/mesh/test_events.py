"""The payload of an event, as SAM's event gateway spells it."""

import json

import pytest

from solace_agent_mesh_langgraph.mesh.inbound import with_payload
from solace_agent_mesh_langgraph.tasks import Content

TEXTS = ["it's", 'a "b"', "'\"", "True None", "C:\\new\\", "\n\0\x7f\xa0é北\u200b😀\U000e0001", ""]


@pytest.mark.parametrize("spell", [str, json.dumps])
@pytest.mark.parametrize(
    "payload", [{}, TEXTS, {"None": None, "a": [True, False, {"id": 2**70}], "b": -1.5e-9}]
)
def test_an_object_or_a_list_becomes_data_and_json(spell, payload):
    content = with_payload(Content(spell(payload)))

    assert content.data == [json.loads(content.text)] == [payload]


@pytest.mark.parametrize(
    "text",
    ["42", "True", "[urgent] it's True", "{'a': 'b", "{'a': print(1)}", r"['\x']", "[" * 9999],
    ids=lambda text: text[:20],
)
def test_any_other_text_stays_as_it_is(text):
    assert with_payload(Content(text)) == Content(text)

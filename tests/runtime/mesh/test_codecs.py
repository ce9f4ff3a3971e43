import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solace_agent_mesh_langgraph import jsontext
from solace_agent_mesh_langgraph.mesh.common import Topics
from solace_agent_mesh_langgraph.mesh.display import defuse, split_undecided
from solace_agent_mesh_langgraph.mesh.inbound import read_request
from solace_agent_mesh_langgraph.mesh.solace import Message
from solace_agent_mesh_langgraph.protocol import jsonrpc
from solace_agent_mesh_langgraph.protocol.parts import read_parts, write_parts
from solace_agent_mesh_langgraph.tasks import Content, File, conversation_key

seeded = settings(derandomize=True, deadline=None, database=None)
NAMES = st.sampled_from("text data file kind bytes uri name type parts contextId metadata".split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=8) | NAMES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=12,
)
FILES = st.builds(File, st.text(min_size=1), st.just("a/b"), st.binary())


@seeded
@given(
    st.text(),
    st.lists(st.dictionaries(st.text(), VALUES, max_size=2), max_size=2),
    st.lists(FILES, max_size=2),
)
def test_content_survives_the_wire(text, data, files):
    content = Content(text, data, files)
    assert read_parts(jsontext.parse(jsontext.encode(write_parts(content)))) == content


@seeded
@given(st.lists(VALUES, max_size=3), st.dictionaries(NAMES, VALUES, max_size=2), VALUES)
def test_any_message_is_a_request_or_a_json_rpc_error(parts, extras, odd):
    params = {"message": {"parts": parts, **extras}}
    payload = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": params})
    names = "replyTo a2aStatusTopic userId timestamp traceId gatewayCapabilities".split()
    message = Message("topic", payload.encode(), dict.fromkeys(names, odd))
    try:
        assert read_request(
            jsonrpc.read_call(message.payload, 10**6), message, Topics("ns")
        ).turn_id
    except jsonrpc.RpcError as error:
        assert error.code in (jsonrpc.INVALID_PARAMS, jsonrpc.INVALID_REQUEST)


def test_the_depth_limit_is_exact():
    assert jsontext.parse("[" * 64 + "1" + "]" * 64)
    with pytest.raises(jsontext.TooDeep):
        jsontext.parse("[" * 65 + "]" * 65)


@seeded
@given(st.lists(st.text("«»a: ", max_size=6) | st.just("b" * 300), max_size=8))
def test_guillemets_stream_as_they_read_whole_and_keep_every_other_character(pieces):
    sent, held = [], ""
    for piece in pieces:
        ready, held = split_undecided(held + piece)
        sent.append(defuse(ready))
    whole = defuse("".join(pieces))
    assert "".join(sent) + defuse(held) == whole
    assert whole.replace("\u2039\u2039", "«").replace("\u2060", "") == "".join(pieces)


@seeded
@given(*[st.tuples(*[st.text("a/%2F#", max_size=3) | st.text(min_size=70)] * 2)] * 2)
def test_different_users_and_contexts_never_share_a_key(one, other):
    assert (conversation_key(*one) == conversation_key(*other)) == (one == other)

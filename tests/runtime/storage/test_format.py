"""The stored format: what format 1 wrote, every later release must read."""

import json
from dataclasses import asdict, fields, replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langgraph.types import Command

from solace_agent_mesh_langgraph.errors import TaskError
from solace_agent_mesh_langgraph.storage import codec
from solace_agent_mesh_langgraph.tasks import (
    Content,
    File,
    Identity,
    Outcome,
    PushConfig,
    Question,
    Request,
    StepRecord,
    Steps,
    TurnRecord,
    Usage,
)
from tests.runtime.storage.test_migrations import set_up_as
from tests.runtime.storage.tools import ask, chain, note, query, request, run_turn

CONTENT = Content(
    "héllo\0", [{"$": 2**70}, (float("inf"),)], [File("a.bin", "x/y", b"\0\xff", "u")]
)
REQUEST = Request(
    "t", "chat", "m", "ann", CONTENT, "solace", {"k": 1.0}, {"to": "r"}, "Boss", "p", "b", True, 1.5
)
QUESTION = Question("q", "well?", {"type": "string"})
OUTCOME = Outcome("input-required", CONTENT, [QUESTION], {"model": Usage(1, 2, 3)}, 2.5)

text = st.text(st.characters(codec=None, exclude_categories=()), max_size=8)
keys = st.sampled_from(["$", "format"]) | text | st.integers() | st.binary(max_size=4)
values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers(-(2**80), 2**80) | keys,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=10,
)


@settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
@given(text, values)
def test_any_value_comes_back_exactly(text, value):
    outcome = Outcome("completed", Content(text, [value]))
    assert repr(codec.decode_outcome(codec.encode_outcome(outcome))) == repr(outcome)


def test_an_integer_too_long_to_print_is_kept():
    message = request(metadata={"n": 10**5000})
    assert codec.decode_request(codec.encode_request(message)).metadata["n"] - 10**5000 == 0


def test_endless_nesting_is_refused():
    data = []
    data.append(data)
    with pytest.raises(TaskError, match="nested too deeply"):
        codec.encode_outcome(Outcome("completed", Content(data=data)))


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="format 2"):
        codec.decode_outcome(codec.encode_outcome(OUTCOME).replace(b'"format":1', b'"format":2'))


def test_the_samples_set_every_field():
    """A new field needs a place in the codec, and the next test only sees those that are set."""
    kinds = (Request, Outcome, Content, File, Question, Usage)
    assert [len(fields(kind)) for kind in kinds] == [14, 7, 3, 4, 3, 6]


def test_a_pause_is_one_more_key_of_format_1():
    paused = replace(OUTCOME, pause={"gates": ["q"], "approved": {"q/0": {"$": 1}}})
    assert codec.decode_outcome(codec.encode_outcome(paused)) == paused


def test_steps_are_more_keys_of_format_1():
    step = StepRecord(1, "tool", "add", "tools", 0.5, 0.25, "failed", "\0", "\ud800", 2, 3)
    traced = replace(OUTCOME, steps=Steps([step], "Traceback"))
    data = codec.encode_outcome(traced)
    assert codec.decode_outcome(data) == traced
    assert codec.decode_outcome(data.replace(b',2,3]],"trace', b',2,3,"new"]],"trace')) == traced


def test_an_identity_is_one_more_key_of_format_1():
    identity = Identity("oidc:1:ada", "ada", ["chat"], ["clerk"], "Ada", "a@x.example", {"$": 1})
    plain = Request("t", "c", "m", "oidc:1:ada", Content("hi"), "http")
    proved = replace(plain, identity=identity)
    assert codec.decode_request(codec.encode_request(proved)) == proved
    record = json.loads(codec.encode_request(proved))
    assert (
        list(record.pop("identity")) == "user_id subject scopes roles name email metadata".split()
    )
    assert record == json.loads(codec.encode_request(plain))


@pytest.fixture
async def schema_1(url):
    await set_up_as(url, "1090418")


async def test_a_database_of_format_1_resumes(url, schema_1, open_store):
    query(url, Path(__file__).with_name("format_1.sql").read_text("utf-8"))
    store = await open_store(url, retention_days=0)
    assert await store.paused("ann/chat") == [TurnRecord(REQUEST, OUTCOME, 1)]
    assert await store.claim(REQUEST) == TurnRecord(REQUEST, OUTCOME, 1)
    state = await run_turn(store, chain(note, ask), Command(resume="yes"), request(branch="b"))
    assert state["log"] == ["hi", "noted", "yes"]


async def test_push_settings_that_were_stored_as_turns_are_moved(url, schema_1, open_store):
    awkward = 'nul\0 lone\ud800 \\ "},"delegator":"","url":"é'
    task = request(task=awkward * 8)
    kept, dropped = (PushConfig(awkward + n, awkward, "", "", "", "1.0") for n in "12")
    for route in (asdict(kept) | {"url": "x"}, asdict(dropped), asdict(kept), {"id": dropped.id}):
        turn = request(task=f"webhooks of {task.task_id}", origin="webhook", route=route)
        keys = dict.fromkeys(["conversation", "thread_id"], "acme/Agent/ann/chat")
        keys |= {"turn": turn.turn_id, "agent": "acme/Agent", "caller": "acme/Agent/webhook/ann"}
        row = json.dumps(keys | {"task": "t", "changed_at": 0}), codec.encode_request(turn)
        query(url, "SELECT sam_settle(%s, %s, '', 'completed', 0, '')", *row)
    assert await (await open_store(url)).push_configs(task) == {kept.id: kept}
    assert query(url, "SELECT turn FROM sam_turns") == []

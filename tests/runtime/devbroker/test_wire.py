"""Properties of the codec, and of the broker under arbitrary frames."""

import asyncio
from unittest.mock import Mock

from hypothesis import given, settings
from hypothesis import strategies as st

from solace_agent_mesh_langgraph.devbroker import wire
from solace_agent_mesh_langgraph.devbroker.listener import Connection
from solace_agent_mesh_langgraph.devbroker.router import Options, Router
from solace_agent_mesh_langgraph.devbroker.wire import GUARANTEED, Arg, Header, Kind, Op
from tests.runtime.devbroker.raw_client import login, open_publisher, queue_request

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
# The length changes its form after 253 bytes.
values = st.binary(max_size=20) | st.sampled_from([252, 253, 254, 255, 70_000]).map(bytes)
words = st.integers(0, 2**32 - 1).map(lambda word: word & ~(7 << 24) | 3 << 24)


def pairs(highest_type):
    return st.lists(st.tuples(st.integers(1, highest_type), values), max_size=5)


def encoded(params, encode=wire.param):
    return b"".join(encode(kind, value) for kind, value in params)


def body_of(data):
    return wire.take_frame(bytearray(data), len(data)).body


@seeded
@given(st.lists(st.tuples(words, st.binary(), st.binary())), st.integers(1, 40))
def test_frames_survive_any_chunking(frames, step):
    stream = b"".join(wire.frame(*frame) for frame in frames)
    buffer, taken = bytearray(), []
    for at in range(0, len(stream), step):
        buffer += stream[at : at + step]
        while frame := wire.take_frame(buffer, len(stream)):
            taken.append(frame)
    assert taken == frames
    assert not buffer


@seeded
@given(pairs(31))
def test_header_parameters_round_trip(params):
    expected = [(kind, value, wire.param(kind, value)) for kind, value in params]
    assert list(wire.header_params(encoded(params))) == expected


@seeded
@given(pairs(63))
def test_flow_and_login_parameters_round_trip(params):
    assert list(wire.flow_params(body_of(wire.flow_frame(0, b"", encoded(params))))) == params
    login_frame = wire.login_frame(b"", encoded(params, wire.login_param))
    assert list(wire.login_params(body_of(login_frame))) == params


@seeded
@given(st.integers(0, 0xFFF), st.binary(max_size=200))
def test_extended_parameters_in_every_size_mode(kind, value):
    forms = {5: (len(value) + 3).to_bytes(1), 6: (len(value) + 4).to_bytes(2)}
    forms |= {mode: b"" for mode, size in enumerate((0, 1, 2, 4, 8)) if size == len(value)}
    data = b"".join((mode << 12 | kind).to_bytes(2) + size + value for mode, size in forms.items())
    assert list(wire.extended_params(data)) == [(0x1000 | kind, value)] * len(forms)


def known(kinds):
    kind = st.sampled_from([each for each in kinds if each < 64])
    value = st.binary(max_size=20) | st.sampled_from([b"q", b"\x02", bytes(8), b"\xff" * 200])
    return st.lists(st.tuples(kind, value), max_size=6).map(encoded)


any_frame = st.one_of(
    st.builds(wire.control_frame, st.sampled_from(Kind), st.binary(), st.binary()),
    st.builds(wire.flow_frame, st.sampled_from(Op), known(Header), known(Arg)),
    st.builds(wire.frame, st.just(0x030D0001 | GUARANTEED), known(Header), st.binary()),
    st.binary(),
)


@settings(seeded, max_examples=300)
@given(st.booleans(), st.lists(any_frame, max_size=4))
def test_any_frames_are_answered_or_drop_the_client(logged_in, frames):
    async def feed():
        router, transport = Router(Options(queues={"q": [">"]})), Mock()
        connection = Connection(router, set())
        connection.connection_made(transport)
        if logged_in:
            connection.data_received(login() + open_publisher() + queue_request(Op.BIND, b"q"))
        connection.data_received(b"".join(frames))
        connection.connection_lost(None)
        assert not router.clients
        assert not router.queues[b"q"].consumers

    asyncio.run(feed())
